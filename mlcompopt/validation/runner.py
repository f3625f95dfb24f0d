"""Validates snapshots in a thread of its own, whenever its workers get to run."""

import contextlib
import dataclasses
import enum
import logging
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import START, Report
from mlcompopt.measure.work import OnProgress
from mlcompopt.pool import PoolError
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.validation.cpus import Cpus
from mlcompopt.validation.folder import ValidationFolder
from mlcompopt.validation.history import History
from mlcompopt.validation.scoring import Fitted, Scorer
from mlcompopt.validation.settings import ValidationSettings

_MAX_REPAIRS = 3

_log = logging.getLogger(__name__)


class _State(enum.Enum):
    DUE = "something was asked for that the thread has yet to look at"
    WORKING = "the thread is doing all that was asked for"
    IDLE = "it has done so, or has run into trouble"
    CLOSED = "the `with` block has ended"


@dataclasses.dataclass(frozen=True)
class _Submission:
    """A snapshot, or with no policy a request to score only the rivals and what is stored."""

    policy: Policy | None
    number: int = 0
    made: float = dataclasses.field(default_factory=time.monotonic)


@dataclasses.dataclass(frozen=True)
class Fitting:
    """Says that policies are made on the very programs that are scored, so none is held out."""

    programs: Sequence[Fitted]
    with_answers: Callable[[Policy, Mapping[str, bool]], Policy | None]
    """The policy with these answers for callees. None if it has them all already."""

    @property
    def brings_starts(self) -> bool:
        """Whether it is for a search, which starts from the stored policies by itself."""
        return any(each.baseline for each in self.programs)


class ValidationRunner:
    """Keeps validation.jsonl, snapshots/ and best_policy/ in `root_dir`. Use it in a `with` block.

    `rivals` compete with the snapshots, each under its role. If none is the start, the first
    snapshot is. Trouble with a snapshot is logged, and training goes on. Only `finish` raises it.
    """

    def __init__(
        self,
        cpus: Cpus,
        toolchain: Toolchain,
        held_out: HeldOut,
        root_dir: Path,
        settings: ValidationSettings,
        objective: Objective,
        rivals: Mapping[str, Policy],
        fitting: Fitting | None = None,
        on_report: Callable[[Report], object] = lambda _: None,
    ) -> None:
        self.cpus, self.settings = cpus, settings
        self._toolchain, self._held_out, self._objective = toolchain, held_out, objective
        self._folder = ValidationFolder(root_dir.absolute())
        self._rivals, self._fitting, self._on_report = rivals, fitting, on_report
        # A fitted figure is exact, so any gain in it is real.
        self.min_gain = 0.0 if fitting else settings.min_gain
        self._history = History(self._folder, self.min_gain)
        self._stack = contextlib.ExitStack()
        self._unread: deque[Report] = deque()

        # The caller's to change, and then to announce by `_set_state`.
        self._threshold: int | None = None
        self._first: _Submission | None = None
        self._newest: _Submission | None = None
        # The thread's to change.
        self._waiting: list[tuple[str, Policy]] | None = None
        """The rivals and the stored policies that are yet to be scored, each with its role."""
        self._is_resuming = False
        self._needs_start = START not in rivals and not self._history.has_snapshots
        self._needs_start &= not (fitting and fitting.brings_starts)
        self._last_taken = 0
        self._trouble: Exception | None = None

        self._changed = threading.Condition()
        # The baselines are work from the start, unless the caller may want to measure them.
        self._state = _State.IDLE if fitting else _State.DUE

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            cache = self._folder.validation_cache
            cache.mkdir(0o700, parents=True, exist_ok=True)
            for leftover in cache.glob("scratch-*"):
                shutil.rmtree(leftover)
            for partial in cache.glob(".*.partial"):
                partial.unlink()
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "scratch-", cache)))
            thread = threading.Thread(target=self._serve, name="validation", daemon=True)
            stack.callback(lambda: thread.join() if thread.ident else None)
            self._executor = stack.enter_context(self.cpus.open())
            stack.callback(self._set_state, _State.CLOSED)
            fitted = self._fitting.programs if self._fitting else ()
            about = self._toolchain, self._held_out, self._objective
            self._scorer = Scorer(self._executor, *about, cache, scratch, fitted)
            thread.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def best(self) -> Report | None:
        """The report of the best policy. After a resume it follows a `submit`."""
        return self._history.best

    @property
    def best_policy(self) -> Policy | None:
        """That policy, unless it is a function from before a resume."""
        return self._history.best_policy

    @property
    def should_stop(self) -> bool:
        """Whether `patience` snapshots in a row have gained less than `min_gain`."""
        patience = self.settings.patience
        return patience is not None and self._history.since_gain >= patience

    def set_threshold(self, threshold: int | None) -> None:
        """Names the `-inline-threshold` that later reports show beside the policy."""
        if threshold != self._threshold:
            self._threshold = threshold
            self._set_state(_State.DUE)

    def submit(self, policy: Policy) -> None:
        """It takes the place of any snapshot that is still waiting, but for the start."""
        submission = _Submission(policy, self._newest.number + 1 if self._newest else 1)
        self._first = self._first or submission
        self._newest = submission
        self._set_state(_State.DUE)

    def poll(self) -> list[Report]:
        """The snapshots' reports that have arrived since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def finish(self, progress: OnProgress | None = None) -> None:
        """Returns once the last snapshot is validated. Training must have nothing running.

        Raises whatever kept that snapshot from getting a report.
        """
        with self.cpus.all_of_them():
            self._executor.progress = progress
            try:
                self._newest = self._newest or _Submission(None)
                self._set_state(_State.DUE)
                self._await_state(_State.IDLE)
            finally:
                self._executor.progress = None
        if self._trouble:
            raise self._trouble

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

    def _serve(self) -> None:
        self._await_state(_State.DUE)
        while self._set_state(_State.WORKING):
            self.cpus.set_behind(True)
            try:
                self._work()
                self._trouble = None
            except Exception as error:
                if self._state is _State.CLOSED:  # Its workers have been taken away.
                    return
                if str(error) != str(self._trouble):
                    foreseen = isinstance(error, UserError | PoolError | OSError)
                    _log.warning("Validation failed: %s", error, exc_info=not foreseen)
                self._trouble = error
            if self._set_state(_State.IDLE, only_from=_State.WORKING):
                self.cpus.set_behind(False)
            self._await_state(_State.DUE)

    def _work(self) -> None:
        """Whatever raises is left undone, and is tried again when the thread is next due."""
        has_request = self._newest is not None  # Until then, the threshold may be yet to come.
        basis = self._scorer.prepare(self._threshold)
        if not has_request:
            return
        if self._waiting is None:
            stored = self._history.resume(basis)
            if self._fitting and self._fitting.brings_starts:
                stored = []
            self._waiting = [*self._rivals.items()]
            given = {policy.to_bytes() for policy in self._rivals.values()}
            for role, policy in (each for each in stored if each[1].to_bytes() not in given):
                self._waiting.append(("" if role in self._rivals else role, policy))
            self._is_resuming = True
        if self._is_resuming:
            self._score_best_again()
            self._is_resuming = False
        while self._waiting:
            role, policy = self._waiting[0]
            if not self._history.knows(policy, self._threshold, role):
                self._validate(_Submission(policy), role)
            del self._waiting[0]
        if self._needs_start and self._first:
            self._take(self._first)
        assert self._newest is not None
        self._take(self._newest)
        self._history.flush()

    def _take(self, submission: _Submission) -> None:
        if submission.policy and submission.number > self._last_taken:
            if not self._history.knows(submission.policy, self._threshold):
                self._validate(submission, "")
            self._last_taken = submission.number

    def _score_best_again(self) -> None:
        """The check's script may have changed since a program passed it, and so may the guards."""
        best, policy = self.best, self.best_policy
        if best and best.programs and policy:
            self._scorer.start_clock_for(policy)
            report = self._scorer.score(policy, best.threshold)
            if report.failed or report.corpora != best.corpora:
                self._history.depose()
                self._record(dataclasses.replace(report, role=best.role), policy)

    def _validate(self, submission: _Submission, role: str) -> None:
        assert submission.policy is not None
        self._scorer.start_clock_for(submission.policy)
        policy = self._repaired(submission.policy)
        report = self._scorer.score(policy, self._threshold)
        if not role:
            newest = (self._newest.policy if self._newest else None) or policy
            report = dataclasses.replace(
                report,
                lag_steps=max(newest.step - policy.step, 0),
                lag_seconds=time.monotonic() - submission.made,
                skipped=max(submission.number - self._last_taken - 1, 0),
            )
        if self._needs_start and not role:
            role = START
        self._record(dataclasses.replace(report, role=role), policy)

    def _repaired(self, policy: Policy) -> Policy:
        """A network is all or nothing, so answers overrule it where it breaks a guard.

        That would learn from held-out code, so there it is left to fail.
        """
        if self._fitting and policy.layers and policy.config.build and not policy.config.is_fitted:
            for _ in range(_MAX_REPAIRS):
                repaired = self._fitting.with_answers(policy, self._scorer.remedies(policy))
                if repaired is None:
                    break
                policy = repaired
        return policy

    def _record(self, report: Report, policy: Policy) -> None:
        report = self._history.add(report, policy)
        self._needs_start &= report.role != START
        try:
            self._history.flush()
        finally:
            self._on_report(report)
            if report.role not in self._rivals:
                self._unread.append(report)
