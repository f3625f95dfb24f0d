"""Feeds the training workers, and lends each CPU to validation whenever training leaves it idle.

    run(), trainer_busy() ─┐
    done-callbacks ────────┼─▶ events ─▶ one thread ─▶ Dispatcher ─▶ submit, pause, resume, pin
    the share's deadline ──┘                               │
                                                        Planner

One thread makes every change, so no lock is held across a signal, and a KeyboardInterrupt can't
leave a change half made. The thread ends whenever there is nothing to attend to.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from mlcompopt.pool import Call, CpuPlan, PoolError, WorkerPool
from mlcompopt.toolchains.faults import Task
from mlcompopt.validation.lending.dispatcher import Dispatcher, TaskBatch
from mlcompopt.validation.lending.pinning import process_pinned

_log = logging.getLogger(__name__)
T = TypeVar("T")

_LOOK_SECONDS = 1.0  # Nothing announces a machine that joins a cluster.


class Scheduler:
    """Owns the dispatch to `pool`. Without a `plan` it pins nothing. It needs no closing."""

    def __init__(self, pool: WorkerPool, plan: CpuPlan | None) -> None:
        self._trainer_cpus = plan.trainer if plan else ()
        self._dispatcher = Dispatcher(pool, plan, self._post)
        self._planner = self._dispatcher.planner
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.RLock()  # A generator may be finalised while this is held.
        self._serving = False
        self._owner = os.getpid()
        self._reservations: dict[object, Collection[int] | None] = {}
        self._ask(lambda: None)

    def run(self, tasks: Sequence[Task[T]]) -> Generator[tuple[int, Call[T]], None, None]:
        """Starts the tasks in order, and yields each one's index and call once that has settled.

        The pool retries a call whose machine is lost. Leaving early cancels the rest.
        """
        return self._run(TaskBatch("training", list(tasks)))

    def run_on_loan(self, tasks: Sequence[Task[T]]) -> Generator[tuple[int, Call[T]], None, None]:
        """Like `run`, on the workers given to `lending`. Raises `LoanEndedError` after that."""
        return self._run(TaskBatch("validation", list(tasks)))

    @contextlib.contextmanager
    def trainer_busy(self, cpus: Collection[int] | None = None) -> Iterator[None]:
        """Keeps validation off these CPUs.

        By default they are the trainer's, with the cores and caches that the plan keeps for it.
        Where the workers are pinned, this process is then pinned there too.
        """
        key, kept = object(), None if cpus is None else tuple(cpus)
        with contextlib.ExitStack() as stack:
            stack.callback(self._post, lambda: self._release(key))
            self._ask(lambda: self._reserve(key, kept))
            if cpus is None and self._dispatcher.pins_here:
                stack.enter_context(process_pinned(self._trainer_cpus))
            yield

    @contextlib.contextmanager
    def lending(self, pool: WorkerPool) -> Iterator[None]:
        """Lets the workers of `pool` borrow CPUs. Leaving cancels their calls."""
        try:
            self._ask(lambda: self._dispatcher.set_borrower(pool))
            yield
        finally:
            self._ask(lambda: self._dispatcher.set_borrower(None))

    def set_limits(self, cpu_share: float, max_paused: int | None) -> None:
        """`max_paused` is for each machine. None works it out from that machine's memory."""

        def change() -> None:
            self._planner.cpu_share, self._planner.max_paused = cpu_share, max_paused

        self._post(change)

    def set_behind(self, behind: bool) -> None:
        """Says whether validation has a snapshot to work on, and so earns its share."""
        self._post(lambda: self._planner.set_behind(behind))

    def timeline(self) -> dict[str, Any]:
        """Who had the CPUs, ready for JSON and of bounded size."""
        return self._ask(self._planner.timeline)

    def _reserve(self, key: object, cpus: Collection[int] | None) -> None:
        self._reservations[key] = cpus
        self._apply_reservations()

    def _release(self, key: object) -> None:
        self._reservations.pop(key, None)
        self._apply_reservations()

    def _apply_reservations(self) -> None:
        kept = map(self._dispatcher.slots, self._reservations.values())
        self._planner.reserve([slot for slots in kept for slot in slots])

    def _run(self, batch: TaskBatch) -> Generator[tuple[int, Call[Any]], None, None]:
        try:
            self._post(lambda: self._dispatcher.open(batch))
            for _ in batch.tasks:
                settled = batch.settled.get()
                if isinstance(settled, Exception):
                    raise settled
                yield settled
        finally:
            self._post(lambda: self._dispatcher.close(batch))

    def _ask(self, function: Callable[[], T]) -> T:
        """Returns once `function` has run in the thread, and its effects have been carried out."""
        answer: Future[T] = Future()

        def event() -> None:
            try:
                result = function()
                self._dispatcher.step()
                answer.set_result(result)
            except Exception as error:
                answer.set_exception(error)

        self._post(event)
        return answer.result()

    def _post(self, event: Callable[[], object]) -> None:
        if os.getpid() != self._owner:
            raise PoolError(
                "a scheduler can't be used after a fork. Make a new one, with its pool."
            )
        with self._lock:
            self._events.put(event)
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="scheduler", daemon=True).start()

    def _serve(self) -> None:
        while True:
            deadline = self._planner.deadline
            wait = _LOOK_SECONDS if deadline is None else deadline - time.monotonic()
            try:
                with contextlib.suppress(Empty):
                    self._events.get(timeout=min(max(wait, 0), _LOOK_SECONDS))()
                    while True:
                        self._events.get_nowait()()
                self._dispatcher.step()
            except Exception as error:
                _log.exception("The scheduler failed")
                self._dispatcher.fail(error)
            with self._lock:
                if self._dispatcher.at_rest and self._events.empty():
                    self._serving = False
                    return
