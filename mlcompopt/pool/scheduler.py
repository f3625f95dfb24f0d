"""Queues calls, hands them to free workers and settles each exactly once, for every back end."""

import abc
import collections
import copy
import logging
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from mlcompopt.pool.call import Call
from mlcompopt.pool.errors import PoolClosedError, PoolError, SerializationError
from mlcompopt.pool.job import Ending, Job
from mlcompopt.pool.job_control import now
from mlcompopt.pool.stats import PoolStats, Tally

P = ParamSpec("P")
T = TypeVar("T")

# Ordered, and a cancelled job leaves from the middle in constant time.
Queue = collections.OrderedDict[Job, None]

_log = logging.getLogger(__name__)


class Slot(abc.ABC):
    """A worker as the scheduler sees it. Its state belongs to the scheduler's lock."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler = scheduler
        self.queue: Queue = collections.OrderedDict()
        self.job: Job | None = None  # Stays, after a cancellation, until the worker has unwound.
        self.paused = False
        self.failure: PoolError | None = None  # Why it will never take a call again.
        self.began = 0.0  # What clock() read when the job started.
        self._paused_at = self._paused_seconds = self._paused_before = 0.0

    def submit(
        self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        return self.scheduler.submit(self, method, args, kwargs)

    def clock(self) -> float:
        """Seconds that stand still while the worker is paused."""
        return (self._paused_at if self.paused else now()) - self._paused_seconds

    def set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            if paused:
                self._paused_at = now()
            else:
                self._paused_seconds += now() - self._paused_at
            self.paused = paused
            self.apply_pause()
            self.scheduler.feed(self)

    def _paused_in_all(self) -> float:
        return self._paused_seconds + (now() - self._paused_at if self.paused else 0.0)

    def assign(self, job: Job) -> None:
        self.job, job.place, job.started_at = job, self, now()
        self.began, self._paused_before = self.clock(), self._paused_seconds
        job.attempts += 1
        self.start(job)

    def note_times(self, job: Job) -> None:
        job.running_seconds = self.clock() - self.began
        job.paused_seconds = self._paused_in_all() - self._paused_before

    @abc.abstractmethod
    def apply_pause(self) -> None:
        """Stops or continues the processes as `paused` says, without blocking."""

    @abc.abstractmethod
    def is_up(self) -> bool:
        """Whether a process is there to take calls."""

    @abc.abstractmethod
    def start(self, job: Job) -> None:
        """Sends the call on its way, without blocking."""

    @abc.abstractmethod
    def abort(self, job: Job) -> None:
        """Interrupts the call, without blocking, and notes its time so far."""


class Scheduler:
    """`with scheduler:` takes the lock. Futures that ended in the block settle after it."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.closed = False
        self.failure: PoolError | None = None  # Why no worker will ever take a call again.
        self.replaced_workers = 0
        self._lock = threading.RLock()
        self._queue: Queue = collections.OrderedDict()
        self._idle: dict[Slot, None] = {}
        self._ended: list[Job] = []
        self._tallies: dict[str, Tally] = collections.defaultdict(Tally)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        ended, self._ended = self._ended, []
        self._lock.release()
        escaped = None
        for job in ended:
            try:
                job.deliver()
            except BaseException as error:  # Future lets a callback's SystemExit and the like out.
                escaped = error
        if escaped is not None:
            if threading.current_thread() is threading.main_thread():
                raise escaped
            _log.error("A done-callback raised", exc_info=escaped)

    def submit(
        self,
        slot: Slot | None,
        method: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call[T]:
        name = getattr(method, "__name__", "")
        if not name.isidentifier():
            raise TypeError("submit() takes a method of the worker's class, such as Hasher.digest")
        job = Job(name, self.cancel, now())
        call = job.call
        try:
            job.pack(args, kwargs)
        except SerializationError as error:
            with self:
                self.end(job, Ending("serialization", error))
        else:
            job.submitted_at = now()
            self.enqueue(job, slot)
        return call

    def enqueue(self, job: Job, slot: Slot | None) -> None:
        with self:
            if self.closed:
                raise PoolClosedError("the pool is closed")
            job.pinned = slot is not None
            self._place(job, slot)

    def requeue(self, job: Job, slot: Slot) -> None:
        """Puts a job that `slot` couldn't run back at the head of its queue."""
        job.started_at = None
        self._place(job, slot if job.pinned else None, first=True)

    def _place(self, job: Job, slot: Slot | None, first: bool = False) -> None:
        failure = self.failure if slot is None else slot.failure
        if failure is not None:
            self.refuse(job, failure)
            return
        job.place = queue = self._queue if slot is None else slot.queue
        queue[job] = None
        if first:
            queue.move_to_end(job, last=False)
        if slot is not None:
            self.feed(slot)
        while self._queue and self._idle:
            self.feed(next(iter(self._idle)))

    def feed(self, slot: Slot) -> None:
        """Gives the slot its next job if it can take one. Call it whenever that may be so."""
        self._idle.pop(slot, None)
        if slot.job is not None or slot.paused or not slot.is_up():
            return
        queue = slot.queue or self._queue
        if queue:
            slot.assign(queue.popitem(last=False)[0])
        else:
            self._idle[slot] = None

    def end(self, job: Job, ending: Ending) -> None:
        """Decides the job's outcome, unless that has been done."""
        if job.ending is None:
            job.ending, job.place = ending, None
            job.call.timing = timing = job.timing(now())
            self._tallies[job.method].add(ending.outcome, timing)
            self._ended.append(job)

    def retire(self, slot: Slot, failure: PoolError) -> None:
        """Fails the calls that wait for this slot, now and later."""
        slot.failure = failure
        self._idle.pop(slot, None)
        while slot.queue:
            self.refuse(slot.queue.popitem(last=False)[0], failure)

    def fail(self, failure: PoolError) -> None:
        """Fails the calls that wait for any worker, now and until `failure` is cleared."""
        self.failure = failure
        while self._queue:
            self.refuse(self._queue.popitem(last=False)[0], failure)

    def refuse(self, job: Job, failure: PoolError) -> None:
        error = copy.copy(failure)  # A shared exception would gather every caller's traceback.
        error.__cause__ = failure.__cause__
        self.end(job, Ending("unavailable", error))

    def cancel(self, job: Job) -> bool:
        with self:
            self._cancel(job)
            return job.ending is not None and job.ending.outcome == "cancelled"

    def _cancel(self, job: Job) -> None:
        if job.ending is None:
            if isinstance(job.place, Slot):
                job.place.abort(job)
            else:
                del job.place[job]
            self.end(job, Ending("cancelled"))

    def cancel_all(self, *, close: bool = False) -> None:
        with self:
            self.closed |= close
            running = [slot.job for slot in self.slots if slot.job is not None]
            waiting = [job for slot in self.slots for job in slot.queue]
            for job in (*running, *waiting, *self._queue):
                self._cancel(job)

    def stats(self) -> PoolStats:
        with self:
            total = Tally()
            for tally in self._tallies.values():
                total.merge(tally)
            slots = self.slots
            return PoolStats(
                workers=sum(slot.failure is None for slot in slots),
                paused_workers=sum(slot.paused for slot in slots),
                replaced_workers=self.replaced_workers,
                queued=len(self._queue) + sum(len(slot.queue) for slot in slots),
                running=sum(slot.job is not None and slot.job.running() for slot in slots),
                total=total.snapshot(),
                methods={name: tally.snapshot() for name, tally in self._tallies.items()},
            )
