"""Which of two results is better. Nothing else decides that."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlcompopt.measure.trial import Build
from mlcompopt.measure.worker.checking import Check

SIZE = "size"

Costs = Sequence[tuple[float, float]]
"""For each corpus, its cost without a policy and with one."""


class Metric(Protocol):
    def cost(self, build: Build) -> int:
        """What the binary costs. Lower is better."""
        ...


class Goal(Metric, Protocol):
    """A metric that a search can lower, one function at a time."""

    def by_function(self, build: Build) -> Mapping[str, float]: ...


class Bytes:
    """A program's text and data, or the estimate for modules that have no link of their own."""

    name = SIZE

    def cost(self, build: Build) -> int:
        return build.size

    def by_function(self, build: Build) -> Mapping[str, float]:
        return {name: weight.size / weight.copies for name, weight in build.weights.items()}


def name_of(metric: Metric) -> str:
    """What reports call it: its `name` if it has one, or else that of its class."""
    return str(getattr(metric, "name", type(metric).__name__))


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

    metric: Goal = field(default_factory=Bytes)
    guards: Sequence[Guard] = ()
    """These compare a candidate with its start: the baseline, with the policy's rungs."""
    check: Check | None = None
    """The user's own test. Validation runs it on each candidate for the best."""
    settings: tuple[object, ...] = ()
    """What the user chose of these. A score made under other settings is made again."""
    workload: Check | None = None
    """What speed is measured on. A build is compared only once its trial has had it."""
    others: Mapping[str, Metric] = field(default_factory=dict)
    """The metrics that reports give beside the size, by name."""
    limits: Sequence[Guard] = ()
    """These compare it with the baseline itself."""
    toll: Callable[[Build, Build, Iterable[str] | None], float] = lambda *_: 0.0
    """What a change to some functions, or to all, must gain to be worth its use of the limits."""
    spares_each: bool = True
    """Of several programs, whether none may grow for the others' sake."""

    @property
    def is_for_speed(self) -> bool:
        return not isinstance(self.metric, Bytes)

    def savings(self, before: Build, after: Build) -> dict[str, float]:
        """What each function has gained, for those that changed, in a fixed order."""
        old, new = (self.metric.by_function(each.as_compiled) for each in (before, after))
        pairs = ((name, old.get(name, 0) - new.get(name, 0)) for name in old.keys() | new.keys())
        return dict(sorted((name, saved) for name, saved in pairs if name and saved))

    def gain(self, before: Build, after: Build) -> int:
        """Padding is left out. It hides the bytes that are saved until a whole step of it goes."""
        hidden = before.padding - after.padding if isinstance(self.metric, Bytes) else 0
        return self.metric.cost(before) - self.metric.cost(after) - hidden

    def violations(self, baseline: Build, candidate: Build) -> list[Violation]:
        found: list[Violation] = []
        for own, build in zip(baseline.each, candidate.each, strict=True):
            if build.program:
                start = build.start or build
                found += [each for guard in self.guards for each in guard.violations(start, build)]
                found += [each for limit in self.limits for each in limit.violations(own, build)]
        return found

    def improves(self, baseline: Build, incumbent: Build, candidate: Build | None) -> bool:
        """Whether the candidate, which is None if it failed, should replace the incumbent."""
        if candidate is None:
            return False
        base, old, new = (
            [*map(self.metric.cost, b.each)] for b in (baseline, incumbent, candidate)
        )
        costs = [*zip(base, new, strict=True)]
        is_better = prefers(costs, [*zip(base, old, strict=True)])
        is_better |= old == new and self.gain(incumbent, candidate) > 0
        is_better &= not (candidate.parts and self.spares_each and grows(costs))
        return is_better and not self.violations(baseline, candidate)


def reduction(before: float, after: float) -> float:
    """The fraction saved: 0.05 is 5% less."""
    return (before - after) / before if before else 0.0


def total_reduction(costs: Costs) -> float:
    """A fraction of the total, never a mean over corpora."""
    return reduction(sum(before for before, _ in costs), sum(after for _, after in costs))


def grows(costs: Costs) -> bool:
    return any(after > before for before, after in costs)


def merit(costs: Costs) -> float:
    """What policies are ranked by: the total's reduction, less the worst corpus's growth."""
    if len(costs) == 1:  # Its growth is the total's, and counts once.
        return total_reduction(costs)
    return total_reduction(costs) + min(0, *(reduction(*each) for each in costs))


def prefers(candidate: Costs, incumbent: Costs | None) -> bool:
    return incumbent is None or merit(candidate) > merit(incumbent)
