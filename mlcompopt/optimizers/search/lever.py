"""What the search and its levers pass to each other."""

from dataclasses import dataclass
from typing import Any, Protocol

from mlcompopt.measure.programs import ProgramBuild
from mlcompopt.optimizers.search.choices import Change, Choices


@dataclass(frozen=True)
class Candidate:
    choices: Choices
    build: ProgramBuild


@dataclass(frozen=True)
class Trial:
    """A change to the incumbent that is worth a build."""

    change: Change
    whole: bool = True
    """False if only its parts are of interest, so it is not to become the incumbent itself."""
    notes: Any = None
    """The lever's own."""


@dataclass(frozen=True)
class Find:
    """A change that is likely to save so many bytes."""

    change: Change
    gain: float
    reach: frozenset[str] = frozenset()
    """The functions that it changes, if those are few."""


class Lever(Protocol):
    """One way to make a program smaller."""

    def promise(self, best: Candidate) -> float:
        """The bytes per CPU second that its next trials are expected to find; 0 if it has none."""
        ...

    def propose(self, best: Candidate) -> list[Trial]: ...

    def judge(
        self, trial: Trial, before: Candidate, after: ProgramBuild | None, seconds: float
    ) -> list[Find]:
        """Learns from a trial's build, which is None if it failed."""
        ...

    def state(self) -> Any:
        """What a resumed run should know, ready for JSON."""
        ...

    def restore(self, state: Any) -> None: ...


def savings(before: ProgramBuild, after: ProgramBuild) -> dict[str, float]:
    """The bytes that each function has lost, for those that changed."""
    names = before.weights.keys() | after.weights.keys()
    return {
        name: saved for name in names if (saved := before.bytes_of(name) - after.bytes_of(name))
    }
