"""Objects and decisions on disk, so that memory doesn't grow with the held-out corpus.

A path's content never changes while it exists, since workers on other machines cache by path.
"""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically
from mlcompopt.measure.worker import Compiled, Decisions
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


@dataclass(frozen=True, slots=True)
class Stored:
    """An object file. Its name stands for its content."""

    path: Path
    size: int


class BaselineCache:
    """What plain clang and the linker gave. Whatever can't be read back is made again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for partial in folder.glob(".*.partial"):
            partial.unlink()

    def object(self, key: str) -> Stored | None:
        path = self._folder / f"{key}.o"
        with contextlib.suppress(OSError, UserError):
            return Stored(path, object_size(path.read_bytes()))
        return None

    def keep_object(self, key: str, compiled: Compiled) -> Stored:
        path = self._folder / f"{key}.o"
        write_atomically(path, compiled.object_file)
        return Stored(path, compiled.size)

    def linked_size(self, key: str) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int((self._folder / f"{key}.linked").read_bytes())
        return None

    def keep_linked_size(self, key: str, size: int) -> None:
        write_atomically(self._folder / f"{key}.linked", b"%d\n" % size)


@dataclass(frozen=True, slots=True)
class _Recording:
    stored: Stored
    features: tuple[str, ...]
    count: int
    rest: str
    """Stands for all of the policy but its network's weights."""


@functools.lru_cache(2)
def _rest(policy: Policy) -> str:
    return digest(policy.skips_c, bool(policy.layers), StoredTuning.of(policy.tuning))


class Recordings:
    """Each module's latest compile under a policy, with the decisions that led to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[Hashable, _Recording] = {}
        self._numbers = itertools.count()
        self._features: tuple[str, ...] = ()

    def replay(self, module: Hashable, policy: Policy) -> Stored | None:
        """The recorded object, if `policy` would repeat every decision, and so the object too."""
        recording = self._latest.get(module)
        if recording is None or recording.rest != _rest(policy):
            return None
        features = recording.features
        with recording.stored.path.with_suffix(".decisions").open("rb") as file:
            actions = np.frombuffer(file.read(recording.count), np.bool_)
            for start in range(0, recording.count, _REPLAY_ROWS):
                answers = actions[start : start + _REPLAY_ROWS]
                rows = np.frombuffer(file.read(len(answers) * len(features) * 8), np.int64)
                part = Decisions(features, rows.reshape(len(answers), -1), answers)
                if not part.repeated_by(policy):
                    return None
        return recording.stored

    def keep(self, module: Hashable, policy: Policy, compiled: Compiled) -> Stored:
        if old := self._latest.pop(module, None):
            self._delete(old.stored.path)
        decisions = compiled.decisions
        path = self._folder / f"{next(self._numbers)}.o"
        try:
            path.write_bytes(compiled.object_file)
            path.with_suffix(".decisions").write_bytes(
                decisions.actions.tobytes() + decisions.observations.tobytes()
            )
        except OSError as error:
            self._delete(path)
            raise OSError(error.errno, error.strerror, str(path)) from error
        if decisions.features != self._features:  # One copy of the names serves all modules.
            self._features = decisions.features
        stored = Stored(path, compiled.size)
        self._latest[module] = _Recording(stored, self._features, len(decisions), _rest(policy))
        return stored

    @staticmethod
    def _delete(path: Path) -> None:
        path.unlink(missing_ok=True)
        path.with_suffix(".decisions").unlink(missing_ok=True)
