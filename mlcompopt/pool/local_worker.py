"""One worker of a local pool: its settings, its clock, and the life of its current process."""

import logging
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from mlcompopt.pool import job_control, messages
from mlcompopt.pool.base_worker import BaseWorker, Queue
from mlcompopt.pool.checks import check_cpus, check_nice
from mlcompopt.pool.errors import (
    CallTimeoutError,
    RemoteTraceback,
    WorkerCrashError,
    WorkerStartError,
)
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.pickling import Part, describe
from mlcompopt.pool.process import WorkerProcess
from mlcompopt.pool.record import CallRecord, Ending
from mlcompopt.pool.router import Router
from mlcompopt.pool.tree import ProcessTree

UNWIND_SECONDS = 3.0
START_SECONDS = 600.0
_REMINDER_SECONDS = 0.05
# A worker is given up after this many deaths in a row with no call to blame, soon after starting.
_MAX_IDLE_DEATHS = 10
_MAX_FACTORY_FAILURES = 3
_STABLE_SECONDS = 30.0
# After a call this quick, waiting for the next one would take much of the worker's time.
_QUICK_SECONDS = 0.001
_MAX_AHEAD = 32

_log = logging.getLogger(__name__)


class Supervision(Protocol):
    """What a worker needs of the pool's thread."""

    router: Router
    factory: Sequence[Part]
    timeout: float
    machine: Machine
    started: threading.Event

    def send(self, worker: "LocalWorker", header: Any, parts: Sequence[Part] = ()) -> bool: ...

    def watch(self, worker: "LocalWorker") -> None: ...

    def wake(self) -> None: ...

    def on_ready(self, worker: "LocalWorker") -> None: ...

    def on_retired(self, failure: WorkerStartError) -> None: ...


class LocalWorker(BaseWorker):
    """Meets the Worker protocol. The other methods are the supervisor's, under the lock."""

    router: Router

    def __init__(self, supervisor: Supervision, node: str, home_cpu: int) -> None:
        super().__init__(supervisor.router)
        self.node, self.home_cpu, self.pid = node, home_cpu, 0
        self.process: WorkerProcess | None = None
        self.tree: ProcessTree | None = None
        self.ready = False
        self._supervisor = supervisor
        self.machine = supervisor.machine
        self._cpus = frozenset(self.machine.cpus)
        self._nice: int | None = None
        self._spawned_at = 0.0  # These two are readings of clock().
        self._deadline = math.inf
        self._latest = Reply("result")
        self._quick = False  # Whether calls may be sent ahead.
        self._from_tray = False  # Whether the current one was.
        self._start_failure: WorkerStartError | None = None
        self._idle_deaths = self._factory_failures = 0

    def __repr__(self) -> str:
        state = "paused" if self.paused else "busy" if self.record else "idle"
        return f"<LocalWorker pid={self.pid} {state if self.process else 'ended'}>"

    def pause(self) -> None:
        with self.router:
            self.set_paused(True)
        self.wait_until_stopped()

    def resume(self) -> None:
        with self.router:
            self.set_paused(False)

    def set_affinity(self, cpus: Iterable[int]) -> None:
        chosen = check_cpus(cpus, self.machine.cpus)
        with self.router:
            self._cpus, tree = chosen, self.tree
        if tree is not None:
            with tree.lock:  # Of two threads, the later one applies the later value.
                tree.set_affinity(self._cpus)

    def set_nice(self, nice: int) -> None:
        check_nice(nice)
        with self.router:
            if self.tree is not None:
                self.tree.set_nice(nice)
            self._nice = nice

    def apply_pause(self) -> None:
        if self.tree is not None:
            if self.paused or job_control.suspended():
                self.tree.stop()
            else:
                self.tree.resume()

    def wait_until_stopped(self) -> None:
        if (tree := self.tree) is not None:
            tree.wait_until_stopped()

    def is_up(self) -> bool:
        return self.ready

    def begin(self, record: CallRecord) -> None:
        super().begin(record)
        self._deadline = self.began + self._supervisor.timeout

    def send_ahead(self, queue: Queue, limit: int) -> None:
        if not self._quick or self.process is None or not (self._from_tray or self.record is None):
            return
        try:
            for _ in range(min(limit, _MAX_AHEAD) - len(self.ahead)):
                if not self.process.tray.put(record := next(iter(queue))):
                    break
                del queue[record]
                record.place, self._from_tray = self, True
                if self.record is None:
                    self.begin(record)
                else:
                    self.ahead.append(record)
        except BaseException:
            self.kill()  # After a KeyboardInterrupt here, nobody knows what was sent.
            raise

    def recall(self) -> list[CallRecord]:
        if not self._from_tray or self.process is None:
            return []
        self._quick = False
        try:
            records, untaken = self.records(), self.process.tray.empty()
            self.ahead.clear()
            self.ahead.extend(record for record in records if id(record) not in untaken)
            if not self.ahead:
                self.record, self._from_tray, self._deadline = None, False, math.inf
            elif (first := self.ahead.popleft()) is not self.record:
                self.begin(first)  # It overtook one that we took back just then.
            return [record for record in records if id(record) in untaken]
        except BaseException:
            self.kill()
            raise

    def start(self, record: CallRecord) -> None:
        header = (messages.CALL, record.method, record.copies)
        if not self._supervisor.send(self, header, record.request.parts) and record.attempts == 1:
            self.record = None  # It was dead already, so this call is not to blame.
            self.router.requeue(record, self)

    def abort(self, record: CallRecord) -> None:
        self._quick = False
        if self.ahead:
            return  # It has either been answered, or is aborted when the replies before it are in.
        assert self.tree is not None
        self._account(record, self.tree.cpu_seconds())
        self._deadline = self.clock() + UNWIND_SECONDS
        self._supervisor.send(self, (messages.CANCEL,))
        # The signal goes first, or the call could take its child's death for a result.
        self.tree.signal_worker(messages.CANCEL_SIGNAL)
        self.tree.kill_offspring(spare=self._latest.survivors)
        self._supervisor.wake()

    def _account(self, record: CallRecord, cpu_seconds_so_far: float) -> None:
        self.note_times(record)
        record.cpu_seconds = max(0.0, cpu_seconds_so_far - self._latest.cpu_seconds_so_far)

    def check_deadline(self, overslept: float) -> float:
        """Acts if it has passed. Returns the seconds until the next look is due."""
        self._deadline += overslept
        remaining, record = self._deadline - self.clock(), self.record
        if self.paused:
            return max(remaining, _REMINDER_SECONDS)
        if record is not None and record.ending is None and remaining <= 0:
            self.abort(record)
            message = f"{record.method}() timed out after {self._supervisor.timeout:g} s"
            self.router.end(record, Ending("timeout", CallTimeoutError(message)))
        elif remaining <= 0:
            self.kill()
        elif record is not None and record.ending is not None and self.tree is not None:
            # Python misses a signal that comes just before it enters a blocking system call.
            self.tree.signal_worker(messages.CANCEL_SIGNAL)
        else:
            return remaining
        return _REMINDER_SECONDS

    def kill(self) -> None:
        self.ready, self._deadline = False, math.inf
        if self.process is not None:
            self.process.kill()

    def expect_exit(self) -> None:
        """The channel has ended. A process that is exiting gets the time to leave its own code."""
        self.ready = False
        self._deadline = self.clock() + UNWIND_SECONDS

    def spawn(self) -> None:
        self._start_failure, self._spawned_at = None, self.clock()
        self._deadline = self._spawned_at + START_SECONDS
        try:
            self.process = WorkerProcess()
        except OSError as error:
            self._give_up(WorkerStartError(f"can't start a worker: {describe(error)}"))
        else:
            self._supervisor.watch(self)

    def on_pid(self, tree: ProcessTree) -> None:
        self.tree = tree
        try:
            # Even if never set: the thread that spawned it may have been pinned since.
            tree.set_affinity(self._cpus)
            if self._nice is not None:
                tree.set_nice(self._nice)
        except (OSError, ValueError) as error:
            _log.warning("A new worker can't take its CPUs or priority: %s", error)
        self.apply_pause()
        self.wait_until_stopped()
        self.pid = tree.pid
        self._supervisor.send(self, (messages.START,), self._supervisor.factory)

    def on_reply(self, reply: Reply, parts: list[Part]) -> None:
        """Takes the lock itself, after unpickling."""
        with self.router:  # Another thread may be halfway through the tray.
            record = self.record
        ending = (
            record.unpack(reply, parts) if record is not None and record.ending is None else None
        )
        with self.router:
            if record is None and reply.kind != "result":
                self._start_failure = WorkerStartError(f"the factory raised {reply.detail}")
                self._start_failure.__cause__ = RemoteTraceback(f"\n{reply.traceback.rstrip()}")
                self.kill()
                return
            if record is None:
                self.ready, self._factory_failures = True, 0
                self._supervisor.on_ready(self)
            else:
                self._idle_deaths = 0
                if ending is not None:
                    self._account(record, reply.cpu_seconds_so_far)
                    if self._from_tray:  # It may have run before its clock was started here.
                        record.running_seconds = max(0.0, reply.seconds - record.paused_seconds)
            self._latest = reply
            # After an abort the next call must take the channel, behind the CANCEL.
            undisturbed = record is not None and record.ending is None
            self._advance(quick=undisturbed and reply.seconds < _QUICK_SECONDS)
            self.router.feed(self)  # First, so that the worker doesn't wait for the counters.
            if record is not None and ending is not None:
                self.router.end(record, ending)

    def _advance(self, quick: bool) -> None:
        """Moves on from a call that has been answered."""
        if not self.ahead:
            self.record, self._deadline = None, math.inf
            self._from_tray, self._quick = False, quick
            return
        self._quick &= quick
        self.begin(record := self.ahead.popleft())
        if record.ending is not None:
            self.abort(record)

    def on_exit(self) -> None:
        assert self.process is not None
        self.ready = False
        self.router.take_back(self)
        process, records = self.process, self.records()
        self.ahead.clear()
        self._from_tray = self._quick = False
        self.process, self.tree, self.record, self.ready = None, None, None, False
        self._deadline = math.inf
        fate = process.release()
        for record in records:
            self._account(record, process.final_cpu_seconds)
            error = WorkerCrashError(f"worker {self.pid} {fate} during {record.method}()")
            self.router.end(record, Ending("crash", error))
        if self.router.closed:
            return
        blameless = not records and self.clock() - self._spawned_at < _STABLE_SECONDS
        self._idle_deaths = self._idle_deaths + 1 if blameless else 0
        self._factory_failures += self._start_failure is not None
        if not self._supervisor.started.is_set():
            self._give_up(self._start_failure or WorkerStartError(f"a new worker {fate}"))
        elif self._start_failure and self._factory_failures >= _MAX_FACTORY_FAILURES:
            self._give_up(self._start_failure)
        elif self._idle_deaths >= _MAX_IDLE_DEATHS:
            self._give_up(WorkerStartError(f"workers keep dying; the last one {fate}"))
        else:
            self.router.replaced_workers += 1
            self.spawn()

    def _give_up(self, failure: WorkerStartError) -> None:
        self._deadline = math.inf
        self.router.retire(self, failure)
        self._supervisor.on_retired(failure)
