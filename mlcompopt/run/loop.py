"""The loop that runs every optimizer, with validation beside it."""

import contextlib
import time

from mlcompopt.measure.report import Report
from mlcompopt.optimizers.protocol import Optimizer, Round, Stop
from mlcompopt.run.context import RunContext
from mlcompopt.toolchains.policy import Policy

_LAST_REPAIRS = 5
"""How often a run that has stopped goes on, because validation objects to its last policy."""


def optimize(
    context: RunContext, optimizer: Optimizer, label: str, submit_seconds: float = 0
) -> None:
    """Returns once the optimizer has stopped, and its last policy has been validated.

    The run is saved, and its best policy goes to validation, after each round, but with up to
    `submit_seconds` in between.
    """
    keeper, repairs = _Keeper(context, optimizer, submit_seconds), 0
    with context.progress.bar(label, context.budget.seconds) as show:
        try:
            while True:
                keeper.save_and_submit()
                _review(optimizer, context.poll())
                asked = optimizer.ask()
                if not isinstance(asked, Stop) and context.is_out_of_patience:
                    asked = Stop("patience")
                if isinstance(asked, Stop):
                    keeper.save_and_submit(at_once=True)
                    context.describe(stop_reason=asked.reason)
                    objects = _review(optimizer, context.await_validation())
                    is_late = time.monotonic() >= context.budget.cutoff
                    if not objects or is_late or repairs == _LAST_REPAIRS:
                        return
                    repairs += 1
                    continue
                results = context.measure_batch(asked)
                with context.updating() if asked.updates else contextlib.nullcontext():
                    ended = optimizer.tell(results)
                if ended:
                    context.log_round(
                        ended
                    )  # First: a resumed run drops a line with no checkpoint.
                    keeper.has_news = True
                    show(min(context.budget.spent, context.budget.seconds), _note(ended))
        except KeyboardInterrupt:
            if policy := optimizer.best():  # A resumed run has it validated.
                policy.save(context.folder.latest_policy)
            raise


class _Keeper:
    def __init__(self, context: RunContext, optimizer: Optimizer, interval: float) -> None:
        self.has_news = False
        self._context, self._optimizer, self._interval = context, optimizer, interval
        self._submitted: Policy | None = None
        self._due = 0.0

    def save_and_submit(self, at_once: bool = False) -> None:
        context, optimizer = self._context, self._optimizer
        if not at_once and time.monotonic() < self._due:
            return
        if self.has_news:
            with context.profiler.phase("checkpoint"):
                optimizer.state().save(context.folder.root)
        policy = optimizer.best()
        if policy and (self.has_news or policy is not self._submitted):
            with context.profiler.phase("publish"):
                context.describe(**optimizer.facts())
                if policy is not self._submitted:
                    context.publish(policy)
            # Early results come sooner, since a run gains most at its start.
            self._due = time.monotonic() + min(self._interval, context.budget.spent / 2)
        self.has_news, self._submitted = False, policy


def _review(optimizer: Optimizer, reports: list[Report]) -> bool:
    """Whether any of them gives the optimizer more to do."""
    return any([optimizer.review(report) for report in reports])  # noqa: C419


def _note(ended: Round) -> str:
    size = ended.metrics.get("size")
    return f"round {ended.step}, " + (f"{size:,} bytes" if size else f"{ended.compiles:,} compiles")
