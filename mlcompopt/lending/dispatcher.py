"""Carries out the planner's decisions on real workers. Only the scheduler's thread comes here."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from mlcompopt.lending.planner import Lend, Pause, Planner, Side
from mlcompopt.lending.timeline import Slot
from mlcompopt.pool import (
    Call,
    NodeLostError,
    PoolClosedError,
    Worker,
    WorkerPool,
    WorkerStartError,
)

_log = logging.getLogger(__name__)
T = TypeVar("T")
Task = Callable[[Worker], Call[T]]
"""Submits one call to the worker that it is given. It may be run again on another."""

REJOIN_SECONDS = 60.0


class LoanEndedError(Exception):
    """Validation has no CPUs to borrow any more."""


@dataclass(eq=False)
class Batch:
    """The tasks of one `run`, and where their calls go once settled."""

    side: Side
    tasks: Sequence[Task[Any]]
    settled: SimpleQueue[tuple[int, Call[Any]] | Exception] = field(default_factory=SimpleQueue)


@dataclass
class _Crew:
    """One side's workers, and the tasks that wait for them."""

    pool: WorkerPool | None = None
    seen: tuple[Worker, ...] = ()
    usable: set[Worker] = field(default_factory=set)
    waiting: deque[tuple[Batch, int]] = field(default_factory=deque)
    failure: Exception = field(default_factory=lambda: NodeLostError("no machine is left"))
    last_manned: float = field(default_factory=time.monotonic)


class Dispatcher:
    """`post` must have the scheduler's thread run a function, and then `step`."""

    def __init__(
        self, pool: WorkerPool, pin: bool, post: Callable[[Callable[[], object]], None]
    ) -> None:
        self.planner: Planner[Worker] = Planner(time.monotonic)
        self._pin, self._post = pin, post
        self._crews: dict[Side, _Crew] = {"training": _Crew(pool), "validation": _Crew()}
        self._batches: set[Batch] = set()
        self._running: dict[Worker, tuple[Batch, int, Call[Any]]] = {}
        self._to_deliver: list[tuple[Batch, int, Call[Any]]] = []
        self._pinned: dict[Worker, int] = {}
        self._paused: set[Worker] = set()
        self._warned: set[str] = set()

    @property
    def at_rest(self) -> bool:
        return not (self._batches or self._running or self._crews["validation"].pool)

    @property
    def slots(self) -> set[Slot]:
        return {Slot(worker.node, worker.home_cpu) for worker in self._crews["training"].usable}

    def open(self, batch: Batch) -> None:
        crew = self._crews[batch.side]
        if crew.pool is None:
            batch.settled.put(LoanEndedError())
            return
        self._batches.add(batch)
        crew.waiting.extend((batch, index) for index in range(len(batch.tasks)))
        crew.last_manned = time.monotonic()
        if batch.side == "training":
            self.planner.begin_batch()

    def close(self, batch: Batch) -> None:
        """Cancels whatever is left of it."""
        self._batches.discard(batch)
        crew = self._crews[batch.side]
        crew.waiting = deque(item for item in crew.waiting if item[0] is not batch)
        for owner, _, call in self._running.values():
            if owner is batch:
                call.cancel()

    def fail(self, error: Exception, side: Side | None = None) -> None:
        """Raises `error` in those who wait for batches."""
        for batch in list(self._batches):
            if side in (None, batch.side):
                batch.settled.put(error)
                self.close(batch)

    def set_borrower(self, pool: WorkerPool | None) -> None:
        self.fail(LoanEndedError(), "validation")
        for worker in list(self._crews["validation"].usable):
            self._dismiss(self._crews["validation"], worker)
        self._crews["validation"] = _Crew(pool)
        self.planner.set_behind(False)

    def step(self) -> None:
        for side, crew in self._crews.items():
            self._follow_pool(side, crew)
            self._fail_if_deserted(crew)
            self.planner.queued[side] = len(crew.waiting)
        for action in self.planner.decide():
            if isinstance(action, Pause):
                self._paused.add(action.worker)
                with self._tolerating("paused"):
                    action.worker.pause()
            elif isinstance(action, Lend):
                self._move(action.worker, action.cpu)
                if action.worker in self._paused:
                    self._paused.remove(action.worker)
                    with self._tolerating("resumed"):
                        action.worker.resume()
            else:
                self._start(action.worker, *self._crews[action.side].waiting.popleft())
        # Last, since whoever gets a result competes with this thread for the interpreter.
        for batch, index, call in self._to_deliver:
            batch.settled.put((index, call))
        self._to_deliver.clear()

    def _start(self, worker: Worker, batch: Batch, index: int) -> None:
        try:
            call = batch.tasks[index](worker)
        except Exception as error:
            call = _failed(error)
        self._running[worker] = batch, index, call
        call.add_done_callback(lambda _: self._post(lambda: self._settle(worker)))

    def _settle(self, worker: Worker) -> None:
        batch, index, call = self._running.pop(worker)
        crew = self._crews[batch.side]
        self.planner.finished(worker)
        error = None if call.cancelled() else call.exception()
        if isinstance(error, NodeLostError | WorkerStartError):
            crew.failure = error
            self._dismiss(crew, worker)
            if batch in self._batches:
                crew.waiting.appendleft((batch, index))
        else:
            self._to_deliver.append((batch, index, call))

    def _follow_pool(self, side: Side, crew: _Crew) -> None:
        workers = tuple(crew.pool.workers) if crew.pool else ()
        if workers == crew.seen:
            return
        before, crew.seen = set(crew.seen), workers
        for worker in before.difference(workers):
            self._dismiss(crew, worker)
        joined = [worker for worker in workers if worker not in before]
        crew.usable.update(joined)
        if side == "validation":
            self.planner.add_validation_workers({worker: worker.node for worker in joined})
            return
        self.planner.add_training_workers({w: Slot(w.node, w.home_cpu) for w in joined})
        for worker in joined if self._pin else ():
            self._move(worker, worker.home_cpu)

    def _dismiss(self, crew: _Crew, worker: Worker) -> None:
        crew.usable.discard(worker)
        self._paused.discard(worker)
        self._pinned.pop(worker, None)
        self.planner.remove(worker)

    def _fail_if_deserted(self, crew: _Crew) -> None:
        """A cluster gets some time for a machine to join. Workers that can't start get none."""
        training = self._crews["training"]
        if crew.usable and training.usable:
            crew.last_manned = time.monotonic()
            return
        failure = (training if crew.usable else crew).failure
        overdue = time.monotonic() - crew.last_manned > REJOIN_SECONDS
        if overdue or isinstance(failure, WorkerStartError):
            self._to_deliver += [(batch, index, _failed(failure)) for batch, index in crew.waiting]
            crew.waiting.clear()

    def _move(self, worker: Worker, cpu: int) -> None:
        if self._pinned.get(worker) != cpu:
            self._pinned[worker] = cpu
            with self._tolerating("pinned"):
                worker.set_affinity([cpu])

    @contextlib.contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        try:
            yield
        except (NodeLostError, PoolClosedError):
            pass  # The worker's call fails too, and that is where it is handled.
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                _log.warning("A worker can't be %s, which may slow the run down: %s", what, error)


def _failed(error: Exception) -> Call[Any]:
    call: Call[Any] = Call()
    call.set_exception(error)
    return call
