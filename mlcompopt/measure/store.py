"""Objects and decisions on disk, so that memory doesn't grow with the held-out corpus.

A path's content never changes while it exists, since workers on other machines cache by path.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically
from mlcompopt.measure.trial import Object
from mlcompopt.measure.worker import Compiled, Decisions
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import StoredTuning

# So few rows keep numpy's products on one thread, and most changed policies differ early.
_REPLAY_ROWS = 96


def digest(*parts: object) -> str:
    """A name for these strings, bytes and numbers."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else ascii(part).encode()
        state.update(len(data).to_bytes(8) + data)
    return state.hexdigest()[:32]


class ScratchFile(SharedFile):
    """A file that is deleted once nothing holds this, or by `delete`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.delete = weakref.finalize(self, path.unlink, missing_ok=True)


class Scratch:
    """Makes files with names of their own in a folder that others use too."""

    def __init__(self, folder: Path) -> None:
        self._stem, self._numbers = folder / os.urandom(4).hex(), itertools.count()
        self._policies = weakref.WeakValueDictionary[Policy, ScratchFile]()

    def store(self, content: bytes) -> ScratchFile:
        file = ScratchFile(Path(f"{self._stem}-{next(self._numbers)}"))
        faults.retry(lambda: file.path.write_bytes(content))
        return file

    def policy(self, policy: Policy) -> ScratchFile:
        """Calls that share a policy share its file, which a worker then parses once."""
        if (file := self._policies.get(policy)) is None:
            self._policies[policy] = file = self.store(policy.to_bytes())
        return file


class BaselineCache:
    """What the heuristic and the linker gave. Whatever can't be read back is made again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def object(self, key: str) -> Object | None:
        path = self._folder / f"{key}.o"
        with contextlib.suppress(OSError, UserError):
            return Object(SharedFile(path), object_size(path.read_bytes()))
        return None

    def keep_object(self, key: str, compiled: Compiled) -> Object:
        path = self._folder / f"{key}.o"
        write_atomically(path, compiled.object_file)
        return Object(SharedFile(path), compiled.size)

    def linked_size(self, key: str) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int((self._folder / f"{key}.linked").read_bytes())
        return None

    def keep_linked_size(self, key: str, size: int) -> None:
        write_atomically(self._folder / f"{key}.linked", b"%d\n" % size)


@dataclass(frozen=True, slots=True)
class _Recording:
    made: Object
    decisions: ScratchFile
    features: tuple[str, ...]
    count: int
    rest: str
    """Stands for all of the policy but its network's weights."""


@functools.lru_cache(2)
def _rest(policy: Policy) -> str:
    tuning = StoredTuning.of(policy.tuning)
    return digest(policy.skips_c, policy.cautious, bool(policy.layers), tuning)


class Recordings:
    """Each module's latest compile under a policy, with the decisions that led to it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._latest: dict[Hashable, _Recording] = {}
        self._features: tuple[str, ...] = ()

    def replay(self, module: Hashable, policy: Policy) -> Object | None:
        """The recorded object, if `policy` would repeat every decision, and so the object too."""
        recording = self._latest.get(module)
        if recording is None or recording.rest != _rest(policy):
            return None
        features = recording.features
        with recording.decisions.path.open("rb") as file:
            actions = np.frombuffer(file.read(recording.count), np.bool_)
            for start in range(0, recording.count, _REPLAY_ROWS):
                answers = actions[start : start + _REPLAY_ROWS]
                rows = np.frombuffer(file.read(len(answers) * len(features) * 8), np.int64)
                part = Decisions(features, rows.reshape(len(answers), -1), answers)
                if not part.repeated_by(policy):
                    return None
        return recording.made

    def keep(self, module: Hashable, policy: Policy, compiled: Compiled) -> Object:
        asked = compiled.decisions
        made = Object(self._scratch.store(compiled.object_file), compiled.size)
        file = self._scratch.store(asked.actions.tobytes() + asked.observations.tobytes())
        if asked.features != self._features:  # One copy of the names serves all modules.
            self._features = asked.features
        self._latest[module] = _Recording(made, file, self._features, len(asked), _rest(policy))
        return made
