"""What the loop and an optimizer say to each other."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from mlcompopt.measure.report import Report
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.toolchains.policy import Policy

T = TypeVar("T")

_GRACE_SECONDS, _GRACE_SHARE = 5.0, 0.1


@dataclass(frozen=True)
class Budget:
    """The seconds that a command may take, from the `time.monotonic()` at which it began."""

    seconds: float
    started: float
    earlier_seconds: float = 0.0
    """What the run had taken before it was resumed."""

    @property
    def deadline(self) -> float:
        return self.started + self.seconds

    @property
    def cutoff(self) -> float:
        """When even the work that finishes a run, such as its last checks, is given up."""
        return self.deadline + max(_GRACE_SECONDS, _GRACE_SHARE * self.seconds)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    @property
    def elapsed_seconds(self) -> float:
        """Of the whole run."""
        return self.earlier_seconds + self.spent


@dataclass(frozen=True)
class Batch:
    """Trials to measure side by side."""

    trials: Sequence[Trial]
    phase: str
    """The name that their time goes by in the run's statistics."""
    deadline: float = math.inf
    """The `time.monotonic()` at which to give them up."""
    label: str = ""
    """If given, they get a progress bar of their own."""
    meanwhile: Callable[[], object] | None = None
    """Slow set-up, which the loop calls while the workers are busy."""
    updates: bool = False
    """Whether `tell` will need a CPU to itself, to update a network."""


@dataclass(frozen=True)
class Round:
    """A line of the run's log."""

    step: int
    compiles: int
    metrics: Mapping[str, float | None]


@dataclass(frozen=True)
class Stop:
    reason: str


class State(Protocol):
    def save(self, root_dir: Path) -> None: ...


class Optimizer(Protocol):
    """It knows nothing of how a trial is run. Its best policy changes only as a round ends."""

    def ask(self) -> Batch | Stop: ...

    def tell(self, results: Sequence[Measurement] | None) -> Round | None:
        """Takes those of the last batch, or None if its time ran out. That may end a round."""
        ...

    def best(self) -> Policy | None:
        """What validation should score. It is the same object until there is another."""
        ...

    def review(self, report: Report) -> bool:
        """Takes validation's verdict on a best policy. True if that gives it more to do."""
        ...

    def facts(self) -> Mapping[str, Any]:
        """What the run's description should say of it."""
        ...

    def state(self) -> State:
        """All that it needs to go on from the last round."""
        ...

    def restore(self, state: Any) -> None: ...


Steps = Generator[Batch, Sequence[Measurement], T]
"""Code that asks for a batch with `results = yield batch`, which may raise `OutOfTimeError`."""


class InRounds(abc.ABC):
    """Gives `ask` and `tell` to an optimizer that writes its round as straight code."""

    _steps: Steps[Round | Stop]
    _next: Batch | Stop | None = None

    @abc.abstractmethod
    def _round(self) -> Steps[Round | Stop]:
        """Asks for at least one batch, unless it stops. One that runs out of time is dropped."""

    def ask(self) -> Batch | Stop:
        if self._next is None:
            self._steps = self._round()
            self._advance(self._steps.__next__)
        asked = self._next
        assert asked is not None
        if isinstance(asked, Stop):
            self._next = None
        return asked

    def tell(self, results: Sequence[Measurement] | None) -> Round | None:
        if results is None:
            return self._advance(lambda: self._steps.throw(OutOfTimeError()))
        return self._advance(lambda: self._steps.send(results))

    def _advance(self, resume: Callable[[], Batch]) -> Round | None:
        self._next = None
        with contextlib.suppress(OutOfTimeError):
            try:
                self._next = resume()
            except StopIteration as end:
                if isinstance(end.value, Round):
                    return end.value
                self._next = end.value
        return None
