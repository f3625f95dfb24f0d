"""Validates snapshots in a thread of its own, on the CPUs that the scheduler lends."""

import contextlib
import dataclasses
import enum
import logging
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import gin

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import Report
from mlcompopt.measure.scoring import Fitted, Scorer
from mlcompopt.measure.work import Executor, OnProgress
from mlcompopt.optimizers.search.choices import choices_of, difference, policy_of
from mlcompopt.pool import PoolError, WorkerPool
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.history import History
from mlcompopt.run.lending import LoanEndedError, Scheduler
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

_MAX_MENDS = 3

_log = logging.getLogger(__name__)


class _State(enum.Enum):
    DUE = "something was asked for that the thread has yet to look at"
    WORKING = "the thread is doing all that was asked for"
    IDLE = "it has done so, or has run into trouble"
    CLOSED = "the `with` block has ended"


@dataclasses.dataclass(frozen=True)
class _Submission:
    """A snapshot, or with no policy a request to score only those that are stored."""

    policy: Policy | None
    number: int = 0
    made: float = dataclasses.field(default_factory=time.monotonic)


@gin.configurable(allowlist=["cpu_share", "max_paused", "patience"])
class ValidationRunner:
    """Keeps validation.jsonl and best_policy/ in `root_dir`. Use it in a `with` block.

    `make_pool(None)` must give as many `Builder` workers as training has, on the same machines.
    Trouble with a snapshot is logged, and training goes on. Only `finish` raises it.
    `fitted` has an entry for each of `corpora`, if policies are made on those very programs.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        make_pool: Callable[[int | None], WorkerPool],
        toolchain: Toolchain,
        corpora: Sequence[Corpus],
        training_corpora: Sequence[Corpus],
        root_dir: Path,
        *,
        cpu_share: float = 0.1,
        max_paused: int | None = None,
        patience: int | None = None,
        fitted: Sequence[Fitted] = (),
        objective: Objective | None = None,
    ) -> None:
        _check_settings(cpu_share, max_paused, patience)
        self._scheduler, self._make_pool, self._toolchain = scheduler, make_pool, toolchain
        self._root_dir = root_dir.absolute()
        self._cpu_share, self._patience = cpu_share, patience
        self._max_paused = max_paused
        self._held_out = HeldOut(corpora, training_corpora)
        self._fitted, self._objective = fitted, objective or Objective()
        self._history = History(self._root_dir)
        self._executor = Executor(scheduler.run_on_loan, scheduler.run)
        self._stack = contextlib.ExitStack()
        self._unread: deque[Report] = deque()

        # The caller's to change, and then to announce by `_set_state`.
        self._threshold: int | None = None
        self._newest: _Submission | None = None
        # The thread's to change.
        self._stored: list[Policy] | None = None
        self._is_resuming = False
        self._last_taken = 0
        self._trouble: Exception | None = None

        self._changed = threading.Condition()
        # The baselines are work from the start, unless the caller may want to measure them.
        self._state = _State.IDLE if fitted else _State.DUE

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            cache = RunFolder(self._root_dir).validation_cache
            cache.mkdir(0o700, parents=True, exist_ok=True)
            for leftover in cache.glob("scratch-*"):
                shutil.rmtree(leftover)
            for partial in cache.glob(".*.partial"):
                partial.unlink()
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "scratch-", cache)))
            scorer = Scorer(
                self._executor,
                self._toolchain,
                self._held_out,
                self._objective,
                cache,
                scratch,
                self._fitted,
            )
            self._pool = self._make_pool(None)
            stack.callback(self._pool.close)
            thread = threading.Thread(
                target=self._serve, args=[scorer], name="validation", daemon=True
            )
            stack.callback(lambda: thread.join() if thread.ident else None)
            stack.enter_context(self._scheduler.lending(self._pool))
            stack.callback(self._set_state, _State.CLOSED)
            self._scheduler.set_limits(self._cpu_share, self._max_paused)
            thread.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def pool(self) -> WorkerPool:
        """The validation workers, for their stats."""
        return self._pool

    @property
    def best(self) -> Report | None:
        """The report of the policy in best_policy/. After a resume it follows a `submit`."""
        return self._history.best

    @property
    def should_stop(self) -> bool:
        """Whether `patience` reports in a row have failed to beat the best."""
        return self._patience is not None and self._history.since_best >= self._patience

    def set_threshold(self, threshold: int | None) -> None:
        """Names the `-inline-threshold` that later reports show beside the policy."""
        self._threshold = threshold
        self._set_state(_State.DUE)

    def submit(self, policy: Policy) -> None:
        """Submits a snapshot. It takes the place of any that is still waiting."""
        self._newest = _Submission(policy, self._newest.number + 1 if self._newest else 1)
        self._set_state(_State.DUE)

    def poll(self) -> list[Report]:
        """The reports that have arrived since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def finish(self, progress: OnProgress | None = None) -> None:
        """Returns once the last snapshot is validated. Training must have nothing running.

        Raises whatever kept that snapshot from getting a report.
        """
        self._executor.progress = progress
        self._scheduler.set_limits(self._cpu_share, sys.maxsize)  # Nothing will have to pause now.
        try:
            self._newest = self._newest or _Submission(None)
            self._set_state(_State.DUE)
            self._await_state(_State.IDLE)
            if self._trouble:
                raise self._trouble
        finally:
            self._executor.progress = None
            self._scheduler.set_limits(self._cpu_share, self._max_paused)

    def _set_state(self, state: _State, only_from: _State | None = None) -> bool:
        with self._changed:
            if self._state is _State.CLOSED or only_from not in (None, self._state):
                return False
            self._state = state
            self._changed.notify_all()
            return True

    def _await_state(self, state: _State) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._state in (state, _State.CLOSED))

    def _serve(self, scorer: Scorer) -> None:
        self._await_state(_State.DUE)
        while self._set_state(_State.WORKING):
            self._scheduler.set_behind(True)
            try:
                self._work(scorer)
                self._trouble = None
            except LoanEndedError:
                return
            except Exception as error:
                if str(error) != str(self._trouble):
                    foreseen = isinstance(error, UserError | PoolError | OSError)
                    _log.warning("Validation failed: %s", error, exc_info=not foreseen)
                self._trouble = error
            if self._set_state(_State.IDLE, only_from=_State.WORKING):
                self._scheduler.set_behind(False)
            self._await_state(_State.DUE)

    def _work(self, scorer: Scorer) -> None:
        """Whatever raises is left undone, and is tried again when the thread is next due."""
        baseline_key = scorer.prepare(self._threshold)
        if self._newest is None:  # The threshold may be yet to come.
            return
        if self._stored is None:
            self._stored = self._history.resume(baseline_key)
            if any(each.baseline for each in self._fitted):  # The search starts from these anyway.
                self._stored = []
            self._is_resuming = True
        if self._is_resuming:
            self._score_best_again(scorer)
            self._is_resuming = False
            if self._fitted and not self.best:  # The baseline is the one to beat.
                kind = self._fitted[0].evaluator.corpus.kind
                self._stored.insert(0, self._toolchain.empty_policy(kind))
        while self._stored:
            if not self._history.knows(self._stored[0], self._threshold):
                self._validate(scorer, self._stored[0], time.monotonic(), 0)
            del self._stored[0]
        newest = self._newest
        if newest.policy and newest.number > self._last_taken:
            if not self._history.knows(newest.policy, self._threshold):
                skipped = newest.number - self._last_taken - 1
                self._validate(scorer, newest.policy, newest.made, skipped)
            self._last_taken = newest.number
        self._history.flush()

    def _score_best_again(self, scorer: Scorer) -> None:
        """The check's script may have changed since a program passed it, and so may the guards."""
        if self.best and self.best.programs:
            policy = Policy.load(RunFolder(self._root_dir).best_policy)
            report = scorer.score(policy, self.best.threshold)
            if report.failed or report.corpora != self.best.corpora:
                self._history.depose()
                self._unread.append(self._history.add(report, policy))

    def _validate(self, scorer: Scorer, policy: Policy, submitted: float, skipped: int) -> None:
        may_repair = self._fitted and policy.layers and not policy.config.is_fitted
        for _ in range(_MAX_MENDS if may_repair and policy.config.build else 0):
            # A network is all or nothing, so answers overrule it where it breaks a guard.
            answers = {("answer", name): each for name, each in scorer.remedies(policy).items()}
            if not difference(choices := choices_of(policy), choices | answers):
                break
            policy = policy_of(choices | answers, policy, policy.step)
        report = scorer.score(policy, self._threshold)
        newest = (self._newest.policy if self._newest else None) or policy
        report = dataclasses.replace(
            report,
            lag_steps=max(newest.step - policy.step, 0),
            lag_seconds=time.monotonic() - submitted,
            skipped=skipped,
        )
        report = self._history.add(report, policy)
        try:
            self._history.flush()
        finally:
            self._unread.append(report)


def _check_settings(cpu_share: object, max_paused: object, patience: object) -> None:
    if not isinstance(cpu_share, int | float) or not 0 <= cpu_share < 1:
        raise UserError(
            f"ValidationRunner.cpu_share is {cpu_share!r}. Set it to at least 0 and less than 1."
        )
    for name, value in (("max_paused", max_paused), ("patience", patience)):
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(
                f"ValidationRunner.{name} is {value!r}. Set it to a whole number from 1, or None."
            )
