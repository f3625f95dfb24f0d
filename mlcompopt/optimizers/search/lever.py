"""What the search and its levers pass to each other."""

import abc
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import OUTLINING, Change, Choices, changed
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.toolchains.configuration import PROMOTED, Kind, stem
from mlcompopt.toolchains.policy import Policy


@dataclass(frozen=True)
class SearchProblem:
    """The programs that are searched. If there are several, each build stands for them all."""

    corpora: Sequence[Path]
    objective: Objective
    baseline: Build
    start: Build
    """That of `empty`. It is the baseline, unless the search starts from rungs of the ladder."""
    empty: Policy
    """The policy that makes no choice."""
    pace: Pace
    delicate: Mapping[str, int | None] = field(default_factory=dict)
    """The functions that must stay as they are. With a number, only so many instructions must."""
    focus: frozenset[str] = frozenset()
    """If any, the only modules to make new choices for, since the others are tuned already."""

    @property
    def kind(self) -> Kind:
        return self.empty.config.build or Kind.NO_LTO

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        return frozenset(name for name, length in self.delicate.items() if length is None)

    @functools.cached_property
    def open_functions(self) -> frozenset[str]:
        """Those for which a new choice may be made."""
        units = self.empty.config.units
        names = self.focus or units.keys()
        return frozenset(f for name in names for f in units[name].functions) - self.frozen

    def is_open(self, symbol: str) -> bool:
        return PROMOTED not in symbol and not self.open_functions.isdisjoint((symbol, stem(symbol)))

    def spoiled(self, build: Build) -> frozenset[str]:
        """The functions by which a build breaks a guard."""
        violations = self.objective.violations(self.baseline, build)
        return frozenset(n for each in violations for s in each.functions for n in (s, stem(s)))


@dataclass(frozen=True)
class Solution:
    """Choices, and the build that they give."""

    choices: Choices
    build: Build

    @functools.cached_property
    def as_compiled(self) -> "Solution":
        """The same without the outliner."""
        if OUTLINING not in self.choices:
            return self
        return Solution(changed(self.choices, {OUTLINING: None}), self.build.as_compiled)


@dataclass(frozen=True)
class Proposal:
    """A change to the incumbent that is worth a build."""

    change: Change
    whole: bool = True
    """False if only its parts are of interest, so it is not to become the incumbent itself."""
    notes: Any = None
    """The lever's own."""
    is_rough: bool = False
    """Whether it changes only code generation, and a build that is a few bytes off will do."""


@dataclass(frozen=True)
class Candidate:
    """A change that is likely to gain so much, and has yet to be confirmed."""

    change: Change
    gain: float
    reach: frozenset[str] = frozenset()
    """The functions that it changes, if those are few."""


class Lever(abc.ABC):
    """One way to make a program smaller."""

    state_model: Any = None
    """The type of what `state` gives, by which a stored one is checked."""
    sees_outlining = False
    """Other levers are shown the incumbent as it was compiled, and their trials aren't outlined."""

    @abc.abstractmethod
    def expected_gain_per_second(self, best: Solution) -> float:
        """For each CPU second of its next proposals; 0 if it has none."""

    @abc.abstractmethod
    def propose(self, best: Solution) -> list[Proposal]: ...

    @abc.abstractmethod
    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        """Learns from a proposal's build, which is None if it failed or would tell nothing new."""

    @abc.abstractmethod
    def state(self) -> Any:
        """What a resumed run should know."""

    @abc.abstractmethod
    def restore(self, state: Any) -> None: ...


def twins_of(build: Build) -> dict[str, frozenset[str]]:
    """For each function, in a fixed order: those that the link has folded with it, and itself."""
    folded: defaultdict[int, set[str]] = defaultdict(set)
    for name, weight in build.weights.items():
        folded[weight.address].add(name)
    groups = {address: frozenset(names) for address, names in folded.items()}
    return {name: groups[weight.address] for name, weight in sorted(build.weights.items())}
