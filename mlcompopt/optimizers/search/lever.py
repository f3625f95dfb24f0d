"""What the search and its levers pass to each other."""

import abc
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.protocol import Steps
from mlcompopt.optimizers.search.choices import Change, Choices
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Kind


@dataclass(frozen=True)
class Subject:
    """The program that is searched."""

    corpus: Path
    kind: Kind
    objective: Objective
    baseline: Build
    start: Build
    """That of `empty`. It is the baseline, unless the search starts from rungs of the ladder."""
    empty: Policy
    """The policy that makes no choice."""
    costs: Mapping[str, int]
    """For each module, a guess at what its compile costs."""
    build_seconds: float
    """The CPU time of a whole build."""
    frozen: frozenset[str] = frozenset()
    """The functions that must stay as they are."""


@dataclass(frozen=True)
class Solution:
    """Choices, and the build that they give."""

    choices: Choices
    build: Build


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

    @abc.abstractmethod
    def expected_gain_per_second(self, best: Solution) -> float:
        """For each CPU second of its next proposals; 0 if it has none."""

    def prepare(self, best: Solution) -> Steps[None]:
        """Measures whatever it needs to know before it can propose."""
        yield from ()

    @abc.abstractmethod
    def propose(self, best: Solution) -> list[Proposal]: ...

    @abc.abstractmethod
    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        """Learns from a proposal's build, which is None if it failed."""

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
