"""Carries out the planner's decisions on real workers. Only the scheduler's thread comes here."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, cast

from mlcompopt.pool import (
    Call,
    CpuPlan,
    NodeLostError,
    PoolClosedError,
    Worker,
    WorkerPool,
    movable,
)
from mlcompopt.toolchains.faults import Task
from mlcompopt.validation.lending.pinning import kept_for_trainer, should_pin
from mlcompopt.validation.lending.planner import Lend, Pause, Planner, Side
from mlcompopt.validation.lending.timeline import Slot

_log = logging.getLogger(__name__)
_BYTES_PER_PAUSED_TASK = 512 << 20  # They may take half of a machine's free memory.


class LoanEndedError(Exception):
    """Validation has no CPUs to borrow any more."""


@dataclass(eq=False)
class TaskBatch:
    """The tasks of one `run`, and where their calls go once settled."""

    side: Side
    tasks: Sequence[Task[Any]]
    settled: SimpleQueue[tuple[int, Call[Any]] | Exception] = field(default_factory=SimpleQueue)
    opened: float = field(default_factory=time.monotonic)


@dataclass
class _SideState:
    """One side's workers, and the tasks that wait for them."""

    pool: WorkerPool | None = None
    workers: tuple[Worker, ...] = ()
    waiting: deque[tuple[TaskBatch, int]] = field(default_factory=deque)


class Dispatcher:
    """`post` must have the scheduler's thread run a function, and then `step`."""

    def __init__(
        self, pool: WorkerPool, plan: CpuPlan | None, post: Callable[[Callable[[], object]], None]
    ) -> None:
        self.planner: Planner[Worker] = Planner(time.monotonic)
        self._plan, self._post = plan, post
        self._training = _SideState(pool)
        self._sides: dict[Side, _SideState] = {
            "training": self._training,
            "validation": _SideState(),
        }
        self._batches: set[TaskBatch] = set()
        self._running: dict[Worker, tuple[TaskBatch, int, Call[Any]]] = {}
        self._to_deliver: list[tuple[TaskBatch, int, Call[Any]]] = []
        self._pinned_nodes: set[str] = set()
        self._local_nodes: set[str] = set()
        self._pinned: dict[Worker, int] = {}
        self._paused: set[Worker] = set()
        self._warned: set[str] = set()

    @property
    def at_rest(self) -> bool:
        return not (self._batches or self._running or self._sides["validation"].pool)

    @property
    def pins_here(self) -> bool:
        """Whether workers are pinned on the trainer's machine."""
        return not self._pinned_nodes.isdisjoint(self._local_nodes)

    def slots(self, cpus: Collection[int] | None) -> list[Slot]:
        """These CPUs of every machine, or else those that the trainer keeps on its own."""
        slots = [Slot(worker.node, worker.home_cpu) for worker in self._training.workers]
        if cpus is None:
            cpus = kept_for_trainer(self._plan, self.pins_here) if self._plan else ()
            slots = [slot for slot in slots if slot.node in self._local_nodes]
        return [slot for slot in slots if slot.cpu in cpus]

    def open(self, batch: TaskBatch) -> None:
        state = self._sides[batch.side]
        if state.pool is None:
            batch.settled.put(LoanEndedError())
            return
        self._batches.add(batch)
        state.waiting.extend((batch, index) for index in range(len(batch.tasks)))
        if batch.side == "training":
            self.planner.begin_batch()

    def close(self, batch: TaskBatch) -> None:
        """Cancels whatever is left of it."""
        self._batches.discard(batch)
        state = self._sides[batch.side]
        state.waiting = deque(item for item in state.waiting if item[0] is not batch)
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
        for worker in self._sides["validation"].workers:
            self._dismiss(worker)
        self._sides["validation"] = _SideState(pool)
        self.planner.set_behind(False)

    def step(self) -> None:
        for side, state in self._sides.items():
            self._follow_pool(state)
            if state.waiting and not (state.workers and self._training.workers):
                self._leave_to_pool(state)
            self.planner.queued[side] = len(state.waiting)
        for action in self.planner.decide():
            if isinstance(action, Pause):
                self._paused.add(action.worker)
                with self._tolerating("paused"):
                    action.worker.pause()
            elif isinstance(action, Lend):
                self._pin(action.worker, action.cpu)
                self._resume(action.worker)
            else:
                self._start(action.worker, *self._sides[action.side].waiting.popleft())
        # Last, since whoever gets a result competes with this thread for the interpreter.
        for batch, index, call in self._to_deliver:
            batch.settled.put((index, call))
        self._to_deliver.clear()

    def _start(self, worker: Worker, batch: TaskBatch, index: int) -> None:
        try:
            call = batch.tasks[index](movable(worker, time.monotonic() - batch.opened))
        except Exception as error:
            call = Call()
            call.set_exception(error)
        self._running[worker] = batch, index, call
        call.add_done_callback(lambda _: self._post(lambda: self._settle(worker)))

    def _leave_to_pool(self, state: _SideState) -> None:
        """With no CPU to plan for, the pool gets one task at a time, to hold for a node or fail."""
        anyone = cast(Worker, state.pool)
        if anyone not in self._running:
            self._start(anyone, *state.waiting.popleft())

    def _settle(self, worker: Worker) -> None:
        self._to_deliver.append(self._running.pop(worker))
        self.planner.finished(worker)
        self._resume(worker)  # Or a call from a lost node might find no worker that runs.

    def _follow_pool(self, state: _SideState) -> None:
        workers = tuple(state.pool.workers) if state.pool else ()
        if workers == state.workers:
            return
        before, state.workers = set(state.workers), workers
        for worker in before.difference(workers):
            self._dismiss(worker)
        joined = [worker for worker in workers if worker not in before]
        if state is self._training:
            self.planner.add_training_workers({w: Slot(w.node, w.home_cpu) for w in joined})
            for node in {worker.node for worker in joined} if self._plan else ():
                self._lay_out(node, [worker for worker in workers if worker.node == node])
            return
        self.planner.add_validation_workers({worker: worker.node for worker in joined})
        for worker in joined:
            affordable = worker.machine.free_memory // 2 // _BYTES_PER_PAUSED_TASK
            self.planner.affordable[worker.node] = max(1, affordable)

    def _lay_out(self, node: str, workers: Sequence[Worker]) -> None:
        if workers[0].machine.is_here:
            self._local_nodes.add(node)
        if should_pin(self._plan, workers):
            self._pinned_nodes.add(node)
        for worker in workers:
            self._pin(worker, worker.home_cpu)

    def _dismiss(self, worker: Worker) -> None:
        self._paused.discard(worker)
        self._pinned.pop(worker, None)
        self.planner.remove(worker)

    def _pin(self, worker: Worker, cpu: int) -> None:
        if worker.node in self._pinned_nodes and self._pinned.get(worker) != cpu:
            self._pinned[worker] = cpu
            with self._tolerating("pinned"):
                worker.set_affinity([cpu])

    def _resume(self, worker: Worker) -> None:
        if worker in self._paused:
            self._paused.remove(worker)
            with self._tolerating("resumed"):
                worker.resume()

    @contextlib.contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        try:
            yield
        except (NodeLostError, PoolClosedError):
            pass  # The pool sees to the worker's call.
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                _log.warning("A worker can't be %s, which may slow the run down: %s", what, error)
