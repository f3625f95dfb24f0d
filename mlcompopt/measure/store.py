"""Objects and decisions on disk, so that memory doesn't grow with the held-out corpus.

A path's content never changes while it exists, since workers on other machines cache by path.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import PRIVATE, write_atomically
from mlcompopt.measure.trial import Object
from mlcompopt.measure.worker import Decisions
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.foreign import ForeignPolicy
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.survey import NO_SURVEY, Survey

# So few rows keep numpy's products on one thread, and most changed policies differ early.
_REPLAY_ROWS = 96


def digest(*parts: object) -> str:
    """A name for these strings, bytes and numbers."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else ascii(part).encode()
        state.update(len(data).to_bytes(8) + data)
    return state.hexdigest()[:32]


@functools.lru_cache(4)
def network_key(policy: Policy) -> str:
    """Empty if the policy has no network."""
    if isinstance(policy, ForeignPolicy):
        return digest(policy.vocabulary, policy.output, policy.content)
    weights = [array.tobytes() for layer in policy.layers for array in layer]
    about = policy.skips_c, *policy.use, *policy.features
    return digest(*about, *weights) if weights else ""


class ScratchFile(SharedFile):
    """A file that is deleted once nothing holds this, or by `delete`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.delete = weakref.finalize(self, path.unlink, missing_ok=True)


class Scratch:
    """Makes files with names of their own in a folder that others use too."""

    def __init__(self, folder: Path) -> None:
        self._stem, self._numbers = folder / os.urandom(4).hex(), itertools.count()
        self._networks = weakref.WeakValueDictionary[str, ScratchFile]()

    def store(self, content: bytes) -> ScratchFile:
        file = ScratchFile(Path(f"{self._stem}-{next(self._numbers)}"))
        faults.retry(lambda: file.path.write_bytes(content))
        return file

    def network(self, policy: Policy) -> ScratchFile | None:
        """Calls that share a network share its file, which a worker then parses once."""
        if not policy.has_network:
            return None
        if (file := self._networks.get(key := network_key(policy))) is None:
            alone = dataclasses.replace(policy, config=Configuration())
            self._networks[key] = file = self.store(alone.to_bytes())
        return file


class DiskCache:
    """What compiles and estimating links gave. Whatever can't be read back is made again."""

    def __init__(self, folder: Path, holds_choices: bool = False) -> None:
        self.holds_choices = holds_choices
        """Whether it also takes what a policy made, and not only the baselines."""
        self._folder, self._used = folder, set[str]()

    def object(self, key: str) -> Object | None:
        self._used.add(key)
        path, surveyed = self._folder / f"{key}.o", self._folder / f"{key}.survey"
        with contextlib.suppress(OSError, UserError, ValueError):
            survey = Survey.from_bytes(surveyed.read_bytes()) if surveyed.exists() else NO_SURVEY
            return Object(SharedFile(path), size_of(path.read_bytes()), key, survey)
        return None

    def keep_object(self, key: str, content: bytes, survey: Survey) -> SharedFile:
        if survey != NO_SURVEY:
            write_atomically(self._folder / f"{key}.survey", survey.to_bytes(), PRIVATE)
        write_atomically(path := self._folder / f"{key}.o", content, PRIVATE)
        return SharedFile(path)

    def linked_size(self, key: str) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int((self._folder / f"{key}.linked").read_bytes())
        return None

    def keep_linked_size(self, key: str, size: int) -> None:
        write_atomically(self._folder / f"{key}.linked", b"%d\n" % size)

    def remove_unused(self) -> None:
        for path in self._folder.iterdir():
            if path.stem not in self._used:
                path.unlink()


def size_of(content: bytes) -> int:
    """That of an object. Bitcode has none yet."""
    return 0 if content.startswith(b"BC\xc0\xde") else object_size(content)


@dataclass(frozen=True, slots=True)
class _Recording:
    made: Object
    decisions: ScratchFile
    features: tuple[str, ...]
    count: int
    dtype: np.dtype[Any]
    rest: str
    """Stands for all of the compile but the network's weights."""


class Recordings:
    """Each module's latest compile under a policy, with the decisions that led to it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._latest: dict[Hashable, _Recording] = {}
        self._features: tuple[str, ...] = ()

    def replay(self, module: Hashable, rest: str, policy: Policy) -> Object | None:
        """The recorded object, if `policy` would repeat every decision, and so the object too."""
        recording = self._latest.get(module)
        # Someone else's function or model runs in workers alone.
        if recording is None or recording.rest != rest or isinstance(policy, ForeignPolicy):
            return None
        features = recording.features
        with recording.decisions.path.open("rb") as file:
            actions = np.frombuffer(file.read(recording.count), np.bool_)
            for start in range(0, recording.count, _REPLAY_ROWS):
                answers = actions[start : start + _REPLAY_ROWS]
                rows = np.frombuffer(file.read(len(answers) * len(features) * 8), recording.dtype)
                part = Decisions(features, rows.reshape(len(answers), -1), answers)
                if not part.repeated_by(policy):
                    return None
        return recording.made

    def keep(self, module: Hashable, rest: str, made: Object, asked: Decisions) -> None:
        file = self._scratch.store(asked.actions.tobytes() + asked.observations.tobytes())
        if asked.features != self._features:  # One copy of the names serves all modules.
            self._features = asked.features
        shape = self._features, len(asked), asked.observations.dtype
        self._latest[module] = _Recording(made, file, *shape, rest)
