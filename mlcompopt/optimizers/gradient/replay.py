"""The most recent flips, and what each is worth once the program is linked."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.measure.worker import Episode
from mlcompopt.optimizers.gradient.credit import assign_credit
from mlcompopt.optimizers.gradient.sharing import Sharing

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Flips:
    """Flips and their outcomes, as flat arrays in the order of the outcomes."""

    inputs: NDArray[np.float16]
    """For each flip, `arcsinh` of the compiler's features."""
    actions: NDArray[np.bool_]
    counts: NDArray[np.int32]
    """For each outcome, its number of flips and its number of changed functions."""
    symbols: NDArray[np.int64]
    """For each changed function, its key in the sharing table, or 0 if it can't be merged."""
    growth: NDArray[np.int32]

    @classmethod
    def between(cls, greedy: Episode, explored: Episode, corpus: int) -> Self:
        outcomes = assign_credit(greedy, explored)
        positions = [position for outcome in outcomes for position in outcome.flips]
        changes = [change for outcome in outcomes for change in outcome.growth.items()]
        mergeable = greedy.mergeable | explored.mergeable
        return cls(
            np.arcsinh(explored.decisions.observations[positions]).astype(np.float16),
            explored.decisions.actions[positions],
            np.array([(len(o.flips), len(o.growth)) for o in outcomes], np.int32).reshape(-1, 2),
            np.array([key ^ corpus if key in mergeable else 0 for key, _ in changes], np.int64),
            np.array([size for _, size in changes], np.int32),
        )

    @classmethod
    def join(cls, parts: Sequence["Flips"]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def newest(self, limit: int) -> "Flips":
        """The last whole outcomes that hold at most `limit` flips."""
        kept = np.searchsorted(np.cumsum(self.counts[::-1, 0]), limit, side="right")
        first = len(self.counts) - kept
        flip, change = self.counts[:first].sum(axis=0)
        return Flips(
            self.inputs[flip:],
            self.actions[flip:],
            self.counts[first:],
            self.symbols[change:],
            self.growth[change:],
        )

    def savings(self, sharing: Sharing, power: float) -> NDArray[np.float64]:
        """For each flip, the linked bytes that inlining there saved.

        A function that n modules define counts for 1 / n ** `power`.
        """
        outcome = np.repeat(np.arange(len(self.counts)), self.counts[:, 1])
        weights = self.growth / sharing.modules(self.symbols) ** power
        growth = np.bincount(outcome, weights, len(self.counts))
        share = np.repeat(growth / self.counts[:, 0], self.counts[:, 0])
        return np.where(self.actions, -share, share)


@dataclass(frozen=True)
class Comparison:
    """Two compiles of a module, of which the second overrules some answers of the first."""

    module: int
    corpus: int
    before: Episode
    after: Episode

    @functools.cached_property
    def flips(self) -> Flips:
        return Flips.between(self.before, self.after, self.corpus)


class Examples(Protocol):
    """What a network is fitted to."""

    def add(self, comparisons: Iterable[Comparison]) -> None: ...

    def examples(self) -> tuple[NDArray[np.float16], NDArray[np.float64]]:
        """Each decision's inputs, and the linked bytes that inlining there saved."""
        ...

    def state(self) -> Arrays: ...

    def restore(self, state: Arrays) -> None: ...


class ReplayBuffer:
    """`Examples`: a window of the latest flips."""

    def __init__(self, width: int, capacity: int, sharing: Sharing, power: float) -> None:
        self._capacity = capacity
        self._sharing, self._power = sharing, power
        self._flips = Flips(
            np.zeros((0, width), np.float16),
            np.zeros(0, np.bool_),
            np.zeros((0, 2), np.int32),
            np.zeros(0, np.int64),
            np.zeros(0, np.int32),
        )

    def add(self, comparisons: Iterable[Comparison]) -> None:
        new = (each.flips for each in comparisons)
        self._flips = Flips.join([self._flips, *new]).newest(self._capacity)

    def examples(self) -> tuple[NDArray[np.float16], NDArray[np.float64]]:
        return self._flips.inputs, self._flips.savings(self._sharing, self._power)

    def state(self) -> Arrays:
        return dict(vars(self._flips))

    def restore(self, state: Arrays) -> None:
        self._flips = Flips(*(state[field.name] for field in fields(Flips)))
