"""When validation's workers run: on CPUs that training's pool leaves idle, or between pauses."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from mlcompopt.base.errors import UserError
from mlcompopt.measure.work import Executor
from mlcompopt.pool import WorkerPool
from mlcompopt.validation.lending import Scheduler
from mlcompopt.validation.settings import ValidationSettings

_LEAST_WAIT = 0.02
"""A shorter turn isn't worth its signals."""
_STARVED_SECONDS, _STARVED_SHARE = 60.0, 0.01

_log = logging.getLogger(__name__)


class Cpus(Protocol):
    @property
    def pool(self) -> WorkerPool:
        """The `Builder` workers, while this is open."""
        ...

    def open(self) -> AbstractContextManager[Executor]:
        """Starts the workers. Once the block has ended, the executor raises."""
        ...

    def set_behind(self, behind: bool) -> None:
        """Says whether validation has work, and so earns its share."""
        ...

    def paused(self) -> AbstractContextManager[None]:
        """Keeps the workers off the CPUs that the trainer needs."""
        ...

    def all_of_them(self) -> AbstractContextManager[None]:
        """For the time that training only waits for validation."""
        ...


class BorrowedCpus:
    """Those of the scheduler's pool. `make_pool` must give as many workers, on its machines."""

    def __init__(
        self,
        scheduler: Scheduler,
        make_pool: Callable[[], WorkerPool],
        settings: ValidationSettings,
    ) -> None:
        self._scheduler, self._make_pool, self._settings = scheduler, make_pool, settings

    @contextlib.contextmanager
    def open(self) -> Iterator[Executor]:
        self.pool = self._make_pool()
        with contextlib.closing(self.pool), self._scheduler.lending(self.pool):
            self._scheduler.set_limits(self._settings.cpu_share, self._settings.max_paused)
            yield Executor(self._scheduler.run_on_loan, self._scheduler.run)

    def set_behind(self, behind: bool) -> None:
        self._scheduler.set_behind(behind)

    def paused(self) -> AbstractContextManager[None]:
        return self._scheduler.trainer_busy()

    @contextlib.contextmanager
    def all_of_them(self) -> Iterator[None]:
        share = self._settings.cpu_share
        self._scheduler.set_limits(share, sys.maxsize)  # Nothing will have to pause now.
        try:
            yield
        finally:
            self._scheduler.set_limits(share, self._settings.max_paused)


class OwnCpus:
    """All of the pool's, except within `paused`. Those blocks may nest, and overlap in threads."""

    def __init__(self, make_pool: Callable[[], WorkerPool], settings: ValidationSettings) -> None:
        self._make_pool, self._share = make_pool, settings.cpu_share
        self._changed = threading.Condition()
        self._pausers: list[int] = []
        """A thread's identity for each block that it is in."""
        self._is_behind = self._is_closed = self._has_warned = False
        self._since = time.monotonic()
        # Since validation last caught up.
        self._paused_seconds = self._running_seconds = 0.0

    @contextlib.contextmanager
    def open(self) -> Iterator[Executor]:
        self.pool = self._make_pool()
        try:
            yield Executor(Scheduler(self.pool, None).run, wait_for_turn=self._wait_for_turn)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            self.pool.close()

    def set_behind(self, behind: bool) -> None:
        with self._changed:
            self._account()
            self._is_behind = behind
            if not behind:
                self._paused_seconds = self._running_seconds = 0.0
                self._changed.notify_all()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._changed:
            if not self._pausers:
                self._give_share()
            self._account()
            self._pausers.append(threading.get_ident())
        try:
            # Under the lock, or another thread's `resume` might come after it.
            with self._changed:
                self.pool.pause()
            yield
        finally:
            with self._changed:
                self._account()
                self._pausers.remove(threading.get_ident())
                if not self._pausers:
                    self.pool.resume()
                    self._changed.notify_all()

    @contextlib.contextmanager
    def all_of_them(self) -> Iterator[None]:
        if threading.get_ident() in self._pausers:
            raise UserError(
                "`finish` would wait for ever inside `paused`. Call it after the block."
            )
        yield

    def _wait_for_turn(self) -> None:
        """Validation's thread pauses too, since it shares the interpreter with the trainer."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or not self._pausers)

    def _give_share(self) -> None:
        self._account()
        paused, running = self._paused_seconds, self._running_seconds
        owed = paused * self._share / (1 - self._share) - running
        if owed >= _LEAST_WAIT:
            self._changed.wait_for(lambda: not self._is_behind, owed)
        is_starved = paused > _STARVED_SECONDS and running < _STARVED_SHARE * paused
        if is_starved and not (self._share or self._has_warned):
            self._has_warned = True
            _log.warning(
                "Validation has been paused nearly all the time, so its reports won't come before "
                "`finish`. Give it cpu_share=0.1, or leave `paused` wherever your loop waits."
            )

    def _account(self) -> None:
        now = time.monotonic()
        if self._is_behind and self._pausers:
            self._paused_seconds += now - self._since
        elif self._is_behind:
            self._running_seconds += now - self._since
        self._since = now
