"""Validates snapshots in a thread of its own, on the CPUs that the scheduler lends."""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import gin
import psutil

from mlcompopt.corpus import Corpus
from mlcompopt.errors import UserError
from mlcompopt.lending import LoanEndedError, Scheduler
from mlcompopt.llvm import Toolchain
from mlcompopt.policy import Policy
from mlcompopt.pool import WorkerPool
from mlcompopt.validation.builder import Builder, OnProgress
from mlcompopt.validation.history import History
from mlcompopt.validation.overlap import HeldOut
from mlcompopt.validation.report import Report
from mlcompopt.validation.scoring import Scorer

_log = logging.getLogger(__name__)
_BYTES_PER_COMPILER = 512 << 20


@gin.configurable(allowlist=["cpu_share", "max_paused", "patience"])
class ValidationRunner:
    """Keeps validation.jsonl and best_policy/ in `root_dir`. Use it in a `with` block.

    `make_pool(None)` must give as many `Compiler` workers as training has, on the same machines.
    Trouble with a snapshot is logged, and training goes on. Only `finish` raises it.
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
    ) -> None:
        _check_settings(cpu_share, max_paused, patience)
        self._scheduler, self._make_pool, self._toolchain = scheduler, make_pool, toolchain
        self._root_dir = root_dir.absolute()
        self._cpu_share, self._patience = cpu_share, patience
        self._max_paused = max_paused or _affordable_compilers()
        self._held_out = HeldOut(corpora, training_corpora)
        self._history = History(self._root_dir)
        self._builder = Builder(scheduler.run_on_loan)
        self._stack = contextlib.ExitStack()
        self._resumed = False

        self._changed = threading.Condition()  # Guards all below.
        self._asked = True  # The baselines are work from the start.
        self._may_score = False  # Until the first snapshot, the threshold may be yet to come.
        self._busy = self._closing = False
        self._threshold: int | None = None
        self._waiting: tuple[Policy, float] | None = None
        self._newest: Policy | None = None
        self._skipped = 0
        self._unread: list[Report] = []
        self._trouble: Exception | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            cache = self._root_dir / "validation_cache"
            cache.mkdir(parents=True, exist_ok=True)
            for leftover in cache.glob("scratch-*"):
                shutil.rmtree(leftover)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "scratch-", cache)))
            scorer = Scorer(self._builder, self._toolchain, self._held_out, cache, scratch)
            self._pool = self._make_pool(None)
            stack.callback(self._pool.close)
            thread = threading.Thread(
                target=self._serve, args=[scorer], name="validation", daemon=True
            )
            stack.callback(lambda: thread.join() if thread.ident else None)
            stack.enter_context(self._scheduler.lending(self._pool))
            stack.callback(self._stop)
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
        with self._changed:
            self._threshold = threshold
            self._ask()

    def submit(self, policy: Policy) -> None:
        """Offers a snapshot. It takes the place of any that is still waiting."""
        with self._changed:
            self._skipped += self._waiting is not None
            self._waiting, self._newest = (policy, time.monotonic()), policy
            self._may_score = True
            self._ask()

    def poll(self) -> list[Report]:
        """The reports that have arrived since the last call."""
        with self._changed:
            reports, self._unread = self._unread, []
        return reports

    def finish(self, progress: OnProgress | None = None) -> None:
        """Returns once the last snapshot is validated. Training must have nothing running.

        Raises whatever kept that snapshot from getting a report.
        """
        self._builder.progress = progress
        self._scheduler.set_limits(self._cpu_share, None)  # Nothing will have to pause now.
        try:
            with self._changed:
                self._may_score = True
                self._ask()
                self._changed.wait_for(lambda: not (self._asked or self._busy))
                if self._trouble:
                    raise self._trouble
        finally:
            self._builder.progress = None
            self._scheduler.set_limits(self._cpu_share, self._max_paused)

    def _ask(self) -> None:
        self._asked = True
        self._changed.notify_all()

    def _stop(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def _serve(self, scorer: Scorer) -> None:
        while True:
            if not self._asked:
                self._scheduler.set_behind(False)
            with self._changed:
                self._changed.wait_for(lambda: self._asked or self._closing)
                if self._closing:
                    return
                self._asked, self._busy = False, True
            self._scheduler.set_behind(True)
            trouble = None
            try:
                self._work(scorer)
            except LoanEndedError:
                return
            except Exception as error:
                trouble = error
                if str(error) != str(self._trouble):
                    foreseen = isinstance(error, UserError | OSError)
                    _log.warning("Validation failed: %s", error, exc_info=not foreseen)
            with self._changed:
                self._trouble, self._busy = trouble, False
                self._changed.notify_all()

    def _work(self, scorer: Scorer) -> None:
        basis = scorer.baseline(self._threshold).basis
        if not self._may_score:
            return
        if not self._resumed:
            if stored := self._history.resume(basis):
                self._validate(scorer, stored, time.monotonic(), 0)
            self._resumed = True
        with self._changed:
            waiting, self._waiting = self._waiting, None
            skipped, self._skipped = self._skipped, 0
        try:
            if waiting and not self._history.knows(waiting[0], self._threshold):
                self._validate(scorer, *waiting, skipped)
        except Exception:
            with self._changed:  # If it stays the newest, `finish` tries it again.
                self._waiting = self._waiting or waiting
            raise
        self._history.flush()

    def _validate(self, scorer: Scorer, policy: Policy, submitted: float, skipped: int) -> None:
        report = dataclasses.replace(
            scorer.score(policy, self._threshold),
            lag_steps=max((self._newest or policy).step - policy.step, 0),
            lag_seconds=time.monotonic() - submitted,
            skipped=skipped,
        )
        report = self._history.add(report, policy)
        try:
            self._history.flush()
        finally:
            with self._changed:
                self._unread.append(report)


def _affordable_compilers() -> int:
    """As many as half of the free memory holds."""
    return max(psutil.virtual_memory().available // 2 // _BYTES_PER_COMPILER, 1)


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
