"""Which of two results is better. Nothing else decides that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlcompopt.measure.trial import Build
from mlcompopt.measure.worker.checking import Check

Costs = Sequence[tuple[int, int]]
"""For each corpus, its cost without a policy and with one."""


class Metric(Protocol):
    def cost(self, build: Build) -> int:
        """What the binary costs. Lower is better."""
        ...


class Bytes:
    """A program's text and data, or the estimate for modules that have no link of their own."""

    def cost(self, build: Build) -> int:
        return build.size


@dataclass(frozen=True)
class Violation:
    guard: str
    message: str
    functions: frozenset[str] = frozenset()
    """The symbols concerned, where the guard can tell."""


class Guard(Protocol):
    def violations(self, baseline: Build, candidate: Build) -> Iterable[Violation]:
        """Why this build of a program can't win, whatever it costs."""
        ...


@dataclass(frozen=True)
class Objective:
    """The metric to lower, and what a program must satisfy to count at all."""

    metric: Metric = field(default_factory=Bytes)
    guards: Sequence[Guard] = ()
    check: Check | None = None
    """The user's own test. Validation runs it on each candidate for the best."""
    settings: tuple[object, ...] = ()
    """What the user chose of these. A score made under other settings is made again."""
    workload: Check | None = None
    """What speed is measured on. A build is compared only once its trial has had it."""
    others: Mapping[str, Metric] = field(default_factory=dict)
    """The metrics that reports give beside the size, by name."""

    def gain(self, before: Build, after: Build) -> int:
        return self.metric.cost(before) - self.metric.cost(after)

    def violations(self, baseline: Build, candidate: Build) -> list[Violation]:
        return [each for guard in self.guards for each in guard.violations(baseline, candidate)]

    def improves(self, baseline: Build, incumbent: Build, candidate: Build | None) -> bool:
        """Whether the candidate, which is None if it failed, should replace the incumbent."""
        if candidate is None:
            return False
        base, old, new = map(self.metric.cost, (baseline, incumbent, candidate))
        return prefers([(base, new)], [(base, old)]) and not self.violations(baseline, candidate)


def reduction(before: int, after: int) -> float:
    """The fraction saved: 0.05 is 5% less."""
    return (before - after) / before if before else 0.0


def total_reduction(costs: Costs) -> float:
    """A fraction of the total, never a mean over corpora."""
    return reduction(sum(before for before, _ in costs), sum(after for _, after in costs))


def grows(costs: Costs) -> bool:
    return any(after > before for before, after in costs)


def prefers(candidate: Costs, incumbent: Costs | None) -> bool:
    """Ranks by the reduction of the total, less the growth of the corpus that grew most."""

    def merit(costs: Costs) -> float:
        return total_reduction(costs) + min(0, *(reduction(*each) for each in costs))

    return incumbent is None or merit(candidate) > merit(incumbent)
