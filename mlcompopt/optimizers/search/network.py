"""The lever of a trained network. Each proposal trains it some more, beside the other choices."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.measure.trial import Build
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.optimizer import PolicyGradient
from mlcompopt.optimizers.protocol import Steps
from mlcompopt.optimizers.search.choices import NETWORK, PIPELINE, Change, changed, policy_of
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, Solution, Subject
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.toolchains.tuning import Tuning

_PRIOR_GAIN = 0.005
"""The share of a C++ program that a network is expected to save beyond the other levers."""
_WARM_START_BUILDS = 8
_LOADING_SECONDS = 10
_ROUNDS = 4
"""Of training, between two proposals."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class NetworkLever(Lever):
    state_model = float | None

    subject: Subject
    pace: Pace
    workers: int
    cxx_share: float
    root_dir: Path
    make_trainer: Callable[[], PolicyGradient]

    def __post_init__(self) -> None:
        loading = _LOADING_SECONDS * self.workers
        self._first_cost = _WARM_START_BUILDS * self.subject.build_seconds + loading
        self._prior_gain = _PRIOR_GAIN * max(self.cxx_share, 0.1)
        self._rate: float | None = None
        self._trainer: PolicyGradient | None = None
        self._spent = 0.0
        self._last_gain: int | None = None

    def expected_gain_per_second(self, best: Solution) -> float:
        left = self.pace.budget.left * self.workers
        if self._spent or (self._trainer is None and left < 3 * self._first_cost):
            return 0.0
        if self._rate is None:
            return self._prior_gain * best.build.size / (2 * self._first_cost)
        return self._rate

    def prepare(self, best: Solution) -> Steps[None]:
        started = time.monotonic()
        try:
            if (trainer := self._trainer) is None:
                trainer = self.make_trainer()
                if checkpoint := Checkpoint.load(self.root_dir):
                    trainer.restore(checkpoint)
                else:
                    yield from trainer.train()
            self._trainer = trainer
            trainer.tuning = policy_of(
                changed(best.choices, self._change()), self.subject.empty
            ).tuning
            with contextlib.suppress(OutOfTimeError):
                for _ in range(_ROUNDS):
                    yield from trainer.train()
        except MachineError:
            raise
        except UserError as error:
            _log.warning("The search goes on without training a network: %s", error)
            self._rate = 0.0
            return
        trainer.state().save(self.root_dir)
        measured = (time.monotonic() - started) * self.workers
        self._spent = measured if self.pace.rounds is None else self._first_cost

    def propose(self, best: Solution) -> list[Proposal]:
        return [Proposal(self._change())] if self._spent else []

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        gain = self.subject.objective.gain(before.build, after) if after else -before.build.size
        # A network that still loses may be catching up.
        progress = 0 if self._last_gain is None else (gain - self._last_gain) / 2
        rate = max(gain, progress if gain + 6 * progress > 0 else 0, 0) / (self._spent + seconds)
        expected = self._prior_gain * before.build.size / (4 * self._first_cost)
        self._rate = (rate + (expected if self._rate is None else self._rate / 2)) / 2
        self._last_gain, self._spent = min(gain, 0), 0.0
        return [Candidate(proposal.change, gain)] if gain > 0 else []

    def state(self) -> float | None:
        return self._rate

    def restore(self, state: float | None) -> None:
        self._rate = state

    def _change(self) -> Change:
        """A network decides only in the passes that it is trained in."""
        network = self._trainer.best() if self._trainer else None
        assert network is not None
        passes = self.subject.kind.network_pipeline or None
        return {PIPELINE: passes, NETWORK: dataclasses.replace(network, tuning=Tuning())}
