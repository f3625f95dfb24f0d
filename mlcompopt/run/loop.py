"""The loop that runs every optimizer, with validation beside it."""

import contextlib
import time

from mlcompopt.measure.report import Report
from mlcompopt.optimizers.protocol import Optimizer, Round, Stop
from mlcompopt.run.frame import RunFrame
from mlcompopt.toolchains.policy import Policy

_LAST_REPAIRS = 5
"""How often a run that has stopped goes on, because validation objects to its last policy."""


def optimize(frame: RunFrame, optimizer: Optimizer, label: str, submit_seconds: float = 0) -> None:
    """Returns once the optimizer has stopped, and its last policy has been validated.

    The run is saved, and its best policy goes to validation, after each round, but with up to
    `submit_seconds` in between.
    """
    keeper, repairs = _Keeper(frame, optimizer, submit_seconds), 0
    with frame.progress.bar(label, frame.budget.seconds) as show:
        try:
            while True:
                keeper.save_and_submit()
                _review(optimizer, frame.poll())
                asked = optimizer.ask()
                if not isinstance(asked, Stop) and frame.is_out_of_patience:
                    asked = Stop("patience")
                if isinstance(asked, Stop):
                    keeper.save_and_submit(at_once=True)
                    frame.describe(stop_reason=asked.reason)
                    objects = _review(optimizer, frame.await_validation())
                    is_late = time.monotonic() >= frame.budget.cutoff
                    if not objects or is_late or repairs == _LAST_REPAIRS:
                        return
                    repairs += 1
                    continue
                results = frame.measure_batch(asked)
                with frame.updating() if asked.updates else contextlib.nullcontext():
                    ended = optimizer.tell(results)
                if ended:
                    frame.log_round(ended)  # First: a resumed run drops a line with no checkpoint.
                    keeper.has_news = True
                    show(min(frame.budget.spent, frame.budget.seconds), _note(ended))
        except KeyboardInterrupt:
            if policy := optimizer.best():  # A resumed run has it validated.
                policy.save(frame.folder.latest_policy)
            raise


class _Keeper:
    def __init__(self, frame: RunFrame, optimizer: Optimizer, interval: float) -> None:
        self.has_news = False
        self._frame, self._optimizer, self._interval = frame, optimizer, interval
        self._submitted: Policy | None = None
        self._due = 0.0

    def save_and_submit(self, at_once: bool = False) -> None:
        frame, optimizer = self._frame, self._optimizer
        if not at_once and time.monotonic() < self._due:
            return
        if self.has_news:
            with frame.profiler.phase("checkpoint"):
                optimizer.state().save(frame.folder.root)
        policy = optimizer.best()
        if policy and (self.has_news or policy is not self._submitted):
            with frame.profiler.phase("publish"):
                frame.describe(**optimizer.facts())
                if policy is not self._submitted:
                    frame.publish(policy)
            # Early results come sooner, since a run gains most at its start.
            self._due = time.monotonic() + min(self._interval, frame.budget.spent / 2)
        self.has_news, self._submitted = False, policy


def _review(optimizer: Optimizer, reports: list[Report]) -> bool:
    """Whether any of them gives the optimizer more to do."""
    return any([optimizer.review(report) for report in reports])  # noqa: C419


def _note(ended: Round) -> str:
    size = ended.metrics.get("size")
    return f"round {ended.step}, " + (f"{size:,} bytes" if size else f"{ended.compiles:,} compiles")
