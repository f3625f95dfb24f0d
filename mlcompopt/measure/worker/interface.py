"""The `Builder` protocol, with its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mlcompopt.corpus.replay import Job, Replayed
from mlcompopt.measure.worker.checking import Check
from mlcompopt.measure.worker.counting import Counts
from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.policy import Policy


@dataclass(frozen=True, eq=False)
class Decisions:
    """The inliner's questions in one compile, in order, and the answers that it got."""

    features: tuple[str, ...]
    observations: NDArray[Any]
    """A row for each question and a column for each feature: int64, or with embeddings float64."""
    actions: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.actions)

    def repeated_by(self, policy: Policy) -> bool:
        """Whether `policy` gives all the same answers, and so would give the same object."""
        return not len(self) or bool(
            np.array_equal(policy.logits(self.observations, self.features) > 0, self.actions)
        )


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
    """The bytes of each function that is in the object, and in the program if there is one."""
    mergeable: frozenset[int]
    """The functions of which a link keeps one copy."""
    copies: Mapping[int, int] = field(default_factory=dict)
    """For a function that the link folded, how many share its bytes."""
    logits: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    """For each decision, the policy's."""


class Builder(Protocol):
    """What an evaluator asks of a worker. A failed tool raises `ToolError`.

    A `network` is a file with the content of `Policy.to_bytes()`. Workers cache it by its path, so
    each network needs a path of its own.
    """

    def replay(self, job: Job, network: SharedFile | None) -> tuple[Replayed, Decisions]:
        """Runs the steps as a real build under the policy does."""
        ...

    def demonstrate(self, job: Job, vocabulary: str = "") -> Decisions:
        """Records the answers of the inliner's heuristic, for a network to imitate."""
        ...

    def explore(
        self, job: Job, network: SharedFile, exploration: Exploration, link: Job | None
    ) -> Episode:
        """Runs the step in which the inliner decides, with some of the answers overruled.

        With `link`, a compile's functions count as they do in that program.
        """
        ...

    def estimate(self, objects: Sequence[SharedFile]) -> int:
        """The size of these objects when a link of ours takes them in this order."""
        ...

    def apportion(self, objects: Sequence[SharedFile]) -> list[float]:
        """Each object's bytes, where a template that n of them define counts for 1/n in each."""
        ...

    def grown_functions(self, before: SharedFile, after: SharedFile) -> list[tuple[str, int, int]]:
        """Each symbol that grew from one object to the other, with both sizes, the most first."""
        ...

    def check(self, check: Check, binary: SharedFile, name: str, limit: float | None) -> float:
        """The seconds that the check takes on the binary under that name, if it passes in time."""
        ...

    def count(self, workload: Check, image: SharedFile, name: str, limit: float | None) -> Counts:
        """The instructions that the program executes under the workload, if that passes in time."""
        ...
