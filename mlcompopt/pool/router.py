"""Queues calls, hands them to free workers and settles each exactly once, for every back end."""

import collections
import copy
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mlcompopt.pool.base_worker import BaseWorker, Queue
from mlcompopt.pool.call import Call
from mlcompopt.pool.errors import PoolClosedError, PoolError, SerializationError
from mlcompopt.pool.job_control import now
from mlcompopt.pool.record import CallRecord, Ending
from mlcompopt.pool.stats import PoolStats, Tally

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Router:
    """`with router:` takes the lock. Futures that ended in the block settle after it."""

    def __init__(self) -> None:
        self.workers: list[BaseWorker] = []
        self.closed = False
        self.failure: PoolError | None = None  # Why no worker will ever take a call again.
        self.replaced_workers = 0
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._queue: Queue = collections.OrderedDict()
        self._idle: dict[BaseWorker, None] = {}
        self._stocked: dict[BaseWorker, None] = {}  # Those that may have calls to give back.
        self._ended: list[CallRecord] = []
        self._tallies: dict[str, Tally] = collections.defaultdict(Tally)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._owner

    def check_owner(self) -> None:
        """A forked copy shares the workers' sockets, but has no thread that reads them."""
        if os.getpid() != self._owner:
            raise PoolError(
                f"this pool belongs to process {self._owner}, and can't be used after a fork. "
                "Make a new pool in this process."
            )

    def __enter__(self) -> None:
        self.check_owner()
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        ended, self._ended = self._ended, []
        self._lock.release()
        escaped = None
        for record in ended:
            try:
                record.deliver()
            except BaseException as error:  # Future lets a callback's SystemExit and the like out.
                escaped = error
        if escaped is not None:
            if threading.current_thread() is threading.main_thread():
                raise escaped
            _log.error("A done-callback raised", exc_info=escaped)

    def submit(
        self,
        worker: BaseWorker | None,
        method: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        movable: bool = False,
        waited: float = 0.0,
    ) -> Call[T]:
        name = getattr(method, "__name__", "")
        if not name.isidentifier():
            raise TypeError("submit() takes a method of the worker's class, such as Hasher.digest")
        record = CallRecord(name, self, now())
        call = record.call
        try:
            record.pack(args, kwargs)
        except SerializationError as error:
            with self:
                self.end(record, Ending("serialization", error))
        else:
            record.submitted_at = now() - waited
            self.enqueue(record, worker, movable)
        return call

    def enqueue(self, record: CallRecord, worker: BaseWorker | None, movable: bool = False) -> None:
        with self:
            if self.closed:
                raise PoolClosedError("the pool is closed")
            record.pinned = worker is not None and not movable
            self._place(record, worker)

    def requeue(self, record: CallRecord, worker: BaseWorker) -> None:
        """Puts a call that `worker` couldn't run back at the head of its queue."""
        record.started_at = None
        self._place(record, worker if record.pinned else None, first=True)

    def _place(self, record: CallRecord, worker: BaseWorker | None, first: bool = False) -> None:
        if worker is not None and worker.failure is not None and not record.pinned:
            worker = None
        failure = self.failure if worker is None else worker.failure
        if failure is not None:
            self.refuse(record, failure)
            return
        record.place = queue = self._queue if worker is None else worker.queue
        queue[record] = None
        if first:
            queue.move_to_end(record, last=False)
        if worker is not None:
            self.feed(worker)
        self._feed_idle()

    def _feed_idle(self) -> None:
        while self._queue and self._idle:
            self.feed(next(iter(self._idle)))

    def feed(self, worker: BaseWorker) -> None:
        """Gives the worker its next call if it can take one. Call it whenever that may be so."""
        self._idle.pop(worker, None)
        if (worker.paused or worker.queue) and self._recall(worker):
            self._feed_idle()
        if worker.paused or not worker.is_up():
            return
        share = len(self._queue) // (2 * len(self.workers))  # So the last calls spread evenly.
        if share and not worker.queue and not self._idle:
            worker.send_ahead(self._queue, share)
            if worker.ahead:
                self._stocked[worker] = None
        if worker.record is not None:
            return
        relieved = []
        while self._stocked and not (worker.queue or self._queue):
            relieved.append(next(iter(self._stocked)))
            self._recall(relieved[-1])
        if queue := worker.queue or self._queue:
            record = queue.popitem(last=False)[0]
            worker.begin(record)
            worker.start(record)
        else:
            self._idle[worker] = None
        for other in relieved:
            self.feed(other)

    def take_back(self, worker: BaseWorker) -> None:
        """Lets any worker have the calls that were sent ahead to this one."""
        if self._recall(worker):
            self.feed(worker)
            self._feed_idle()

    def _recall(self, worker: BaseWorker) -> bool:
        self._stocked.pop(worker, None)
        records = worker.recall()
        for record in reversed(records):
            record.place, record.started_at, record.attempts = self._queue, None, 0
            self._queue[record] = None
            self._queue.move_to_end(record, last=False)
        return bool(records)

    def end(self, record: CallRecord, ending: Ending) -> None:
        """Decides the call's outcome, unless that has been done."""
        if record.ending is None:
            record.ending, record.place = ending, None
            record.call.timing = timing = record.timing(now())
            self._tallies[record.method].add(ending.outcome, timing)
            self._ended.append(record)

    def retire(self, worker: BaseWorker, failure: PoolError) -> None:
        """Moves or fails the calls that wait for this worker, now and later."""
        worker.failure = failure
        self._idle.pop(worker, None)
        while worker.queue:
            self._place(worker.queue.popitem(last=False)[0], worker)

    def fail(self, failure: PoolError) -> None:
        """Fails the calls that wait for any worker, now and until `failure` is cleared."""
        self.failure = failure
        while self._queue:
            self.refuse(self._queue.popitem(last=False)[0], failure)

    def refuse(self, record: CallRecord, failure: PoolError) -> None:
        error = copy.copy(failure)  # A shared exception would gather every caller's traceback.
        error.__cause__ = failure.__cause__
        self.end(record, Ending("unavailable", error))

    def cancel(self, record: CallRecord) -> bool:
        with self:
            holder = record.place
            recalled = isinstance(holder, BaseWorker) and self._recall(holder)
            self._cancel(record)
            if recalled:
                self.feed(holder)
                self._feed_idle()
            return record.ending is not None and record.ending.outcome == "cancelled"

    def _cancel(self, record: CallRecord) -> None:
        if record.ending is None:
            if isinstance(record.place, BaseWorker):
                record.place.abort(record)
            else:
                del record.place[record]
            self.end(record, Ending("cancelled"))

    def cancel_all(self, *, close: bool = False) -> None:
        with self:
            self.closed |= close
            relieved = [worker for worker in self.workers if self._recall(worker)]
            running = [record for worker in self.workers for record in worker.records()]
            waiting = [record for worker in self.workers for record in worker.queue]
            for record in (*running, *waiting, *self._queue):
                self._cancel(record)
            for worker in relieved:
                self.feed(worker)

    def stats(self) -> PoolStats:
        with self:
            total = Tally()
            for tally in self._tallies.values():
                total.merge(tally)
            workers = self.workers
            return PoolStats(
                workers=sum(worker.failure is None for worker in workers),
                paused_workers=sum(worker.paused for worker in workers),
                replaced_workers=self.replaced_workers,
                queued=len(self._queue)
                + sum(len(worker.queue) + len(worker.ahead) for worker in workers),
                running=sum(
                    worker.record is not None and worker.record.running() for worker in workers
                ),
                total=total.snapshot(),
                methods={name: tally.snapshot() for name, tally in self._tallies.items()},
            )
