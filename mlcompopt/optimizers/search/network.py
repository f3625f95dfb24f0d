"""The lever of a trained network. Each trial trains it a little more, beside the other choices."""

import dataclasses
import logging
import time
from typing import Any

from mlcompopt.base.config import configured
from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.measure.programs import ProgramBuild
from mlcompopt.optimizers.gradient import Run
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.learner import Learner
from mlcompopt.optimizers.gradient.settings import WarmStart
from mlcompopt.optimizers.gradient.trainer import Trainer
from mlcompopt.optimizers.search.choices import NETWORK, PIPELINE, Key, changed, policy_of
from mlcompopt.optimizers.search.lever import Candidate, Find, Trial
from mlcompopt.optimizers.search.settings import Shrinking
from mlcompopt.run.frame import RunFrame
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Tuning

_FIRST_HOPE = 0.005
"""The share of a C++ program that a network is expected to save beyond the other levers."""
_WARM_START_BUILDS = 8
_LOADING_SECONDS = 10
_ROUNDS = 4
"""Of training, between two trials."""

_log = logging.getLogger(__name__)


class NetworkLever:
    def __init__(self, request: Shrinking, frame: RunFrame, plain: Policy, deadline: float) -> None:
        self._request, self._frame, self._plain, self._deadline = request, frame, plain, deadline
        builder = frame.programs[0].builder
        in_cxx = sum(builder.costs[name] for name, job in builder.jobs.items() if not job.in_c)
        self._workers = len(frame.pool.workers)
        self._first_cost = _WARM_START_BUILDS * builder.seconds + _LOADING_SECONDS * self._workers
        self._first_hope = _FIRST_HOPE * max(in_cxx / sum(builder.costs.values()), 0.1)
        self._rate: float | None = None
        self._trainer: Trainer | None = None
        self._spent = 0.0
        self._last_gain: int | None = None

    def promise(self, best: Candidate) -> float:
        left = (self._deadline - time.monotonic()) * self._workers
        if self._spent or (self._trainer is None and left < 3 * self._first_cost):
            return 0.0
        if self._rate is None:
            return self._first_hope * best.build.size / (2 * self._first_cost)
        return self._rate

    def propose(self, best: Candidate) -> list[Trial]:
        started = time.monotonic()
        kind = self._request.corpus.kind
        # A network decides only in the passes that it is trained in.
        passes: dict[Key, Any] = {PIPELINE: kind.network_pipeline or None}
        try:
            trainer = self._trainer = self._trainer or self._start()
            change = passes | {NETWORK: trainer.policy()}
            trainer.tuning = policy_of(changed(best.choices, change), self._plain).tuning
            for _ in range(_ROUNDS):
                if trainer.train_round(self._deadline) is None:
                    break
        except MachineError:
            raise
        except UserError as error:
            _log.warning("The search goes on without training a network: %s", error)
            self._rate = 0.0
            return []
        trainer.checkpoint(self._frame.elapsed_seconds).save(self._frame.folder.checkpoint)
        self._spent = (time.monotonic() - started) * self._workers
        return [Trial(passes | {NETWORK: dataclasses.replace(trainer.policy(), tuning=Tuning())})]

    def judge(
        self, trial: Trial, before: Candidate, after: ProgramBuild | None, seconds: float
    ) -> list[Find]:
        gain = before.build.size - after.size if after else -before.build.size
        # A network that still loses may be catching up.
        progress = 0 if self._last_gain is None else (gain - self._last_gain) / 2
        rate = max(gain, progress if gain + 6 * progress > 0 else 0, 0) / (self._spent + seconds)
        expected = self._first_hope * before.build.size / (4 * self._first_cost)
        self._rate = (rate + (expected if self._rate is None else self._rate / 2)) / 2
        self._last_gain, self._spent = min(gain, 0), 0.0
        return [Find(trial.change, gain)] if gain > 0 else []

    def state(self) -> Any:
        return self._rate

    def restore(self, state: Any) -> None:
        self._rate = None if state is None else float(state)

    def _start(self) -> Trainer:
        request = self._request
        run = Run(
            request.root_dir,
            request.toolchain,
            [request.corpus],
            [],
            [],
            0,
            request.seed,
            request.cpus,
            dataclasses.replace(configured(WarmStart), builtin=request.builtin),
        )
        learner = Learner(run.learning, run.toolchain, run.seed)
        trainer = Trainer(run, learner, self._frame)
        if checkpoint := Checkpoint.load(self._frame.folder.checkpoint):
            checkpoint.check_fits(list(learner.features), list(run.learning.hidden_layers))
            trainer.restore(checkpoint)
        else:
            trainer.warm_start()
        return trainer
