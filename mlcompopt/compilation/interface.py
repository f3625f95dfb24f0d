"""The `Compiler` protocol, with its arguments and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.compilation.exploration import Exploration
from mlcompopt.corpus import Command, Module
from mlcompopt.policy import Policy
from mlcompopt.pool import SharedFile


@dataclass(frozen=True)
class Job:
    """A module in the form that a worker on any machine can compile."""

    bitcode: SharedFile
    thinlto_index: SharedFile | None
    command: Command

    @classmethod
    def of(cls, module: Module) -> Self:
        """Raises `UserError` if the module's command can't be read."""
        index = module.thinlto_index
        return cls(
            SharedFile(module.bitcode.absolute()),
            SharedFile(index.absolute()) if index else None,
            module.command(),
        )


@dataclass(frozen=True, eq=False)
class Decisions:
    """The inliner's questions in one compile, in order, and the answers that it got."""

    features: tuple[str, ...]
    observations: NDArray[np.int64]
    """A row for each question and a column for each feature."""
    actions: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.actions)

    def repeated_by(self, policy: Policy) -> bool:
        """Whether `policy` gives all the same answers, and so would give the same object."""
        return not len(self) or bool(
            np.array_equal(policy.logits(self.observations, self.features) > 0, self.actions)
        )


@dataclass(frozen=True, eq=False)
class Compiled:
    """An object file, its size, and the decisions behind it (none under plain clang)."""

    size: int
    object_file: bytes
    decisions: Decisions


@dataclass(frozen=True, eq=False)
class Episode:
    """A training compile, traced closely enough to tell what each decision did to the size.

    Functions go by 64-bit hashes of their symbols.
    """

    size: int
    decisions: Decisions
    flipped: NDArray[np.bool_]
    """For each decision, whether exploration overruled the policy."""
    sites: NDArray[np.int64]
    """For each decision, the caller and the callee; zeros where clang didn't name them."""
    inlined: NDArray[np.int64]
    """The caller and the callee of each inlining, forced ones included."""
    functions: dict[int, int]
    """The bytes of each function that is in the object."""
    mergeable: frozenset[int]
    """The functions of which a link keeps one copy."""


class Compiler(Protocol):
    """What training and validation ask of a worker. A failed tool raises `ToolError`.

    A `policy` is a file with the content of `Policy.to_bytes()`. Workers cache it by its path, so
    each policy needs a path of its own.
    """

    def compile_plain(self, job: Job, threshold: int | None = None) -> Compiled:
        """Compiles with clang's own heuristic, at its default threshold or the given one."""
        ...

    def compile(self, job: Job, policy: SharedFile) -> Compiled:
        """Compiles with the policy's greedy answers, as a deployed policy does."""
        ...

    def demonstrate(self, job: Job, threshold: int | None = None) -> Decisions:
        """Records the heuristic's answers, for a policy to imitate."""
        ...

    def explore(self, job: Job, policy: SharedFile, exploration: Exploration) -> Episode:
        """Compiles with the policy's answers, some of them overruled."""
        ...

    def link(self, objects: Sequence[SharedFile]) -> int:
        """The size of these objects when linked in this order."""
        ...
