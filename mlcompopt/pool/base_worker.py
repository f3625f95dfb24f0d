"""What the workers of every back end have in common: a queue, a current call and a clock."""

import abc
import collections
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from mlcompopt.pool.call import Call
from mlcompopt.pool.errors import PoolError
from mlcompopt.pool.job_control import now
from mlcompopt.pool.record import CallRecord

P = ParamSpec("P")
T = TypeVar("T")

# Ordered, and a cancelled call leaves from the middle in constant time.
Queue = collections.OrderedDict[CallRecord, None]


class Routing(Protocol):
    """The router, as every worker needs it."""

    def submit(
        self,
        worker: "BaseWorker",
        method: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        movable: bool = False,
        waited: float = 0.0,
    ) -> Call[T]: ...

    def feed(self, worker: "BaseWorker") -> None: ...


class BaseWorker(abc.ABC):
    """A worker as the router sees it. Its state belongs to the router's lock."""

    def __init__(self, router: Routing) -> None:
        self.router = router
        self.queue: Queue = collections.OrderedDict()
        # It stays, after a cancellation, until the worker has unwound.
        self.record: CallRecord | None = None
        self.ahead: collections.deque[CallRecord] = collections.deque()  # Sent, to follow it.
        self.paused = False
        self.failure: PoolError | None = None  # Why it will never take a call again.
        self.began = 0.0  # What clock() read when the call started.
        self._paused_at = self._paused_seconds = self._paused_before = 0.0

    def submit(
        self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        return self.router.submit(self, method, args, kwargs)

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
            self.router.feed(self)

    def _paused_in_all(self) -> float:
        return self._paused_seconds + (now() - self._paused_at if self.paused else 0.0)

    def records(self) -> list[CallRecord]:
        return [] if self.record is None else [self.record, *self.ahead]

    def begin(self, record: CallRecord) -> None:
        """Starts the call's clock."""
        self.record, record.place, record.started_at = record, self, now()
        self.began, self._paused_before = self.clock(), self._paused_seconds
        record.attempts += 1

    def send_ahead(self, queue: Queue, limit: int) -> None:
        """May take up to `limit` calls off the queue, in a way that `recall` can undo."""
        return

    def recall(self) -> list[CallRecord]:
        """Gives up the calls that were sent ahead and haven't started."""
        return []

    def note_times(self, record: CallRecord) -> None:
        record.running_seconds = self.clock() - self.began
        record.paused_seconds = self._paused_in_all() - self._paused_before

    @abc.abstractmethod
    def apply_pause(self) -> None:
        """Stops or continues the processes as `paused` says, without blocking."""

    @abc.abstractmethod
    def is_up(self) -> bool:
        """Whether a process is there to take calls."""

    @abc.abstractmethod
    def start(self, record: CallRecord) -> None:
        """Sends the call on its way, without blocking."""

    @abc.abstractmethod
    def abort(self, record: CallRecord) -> None:
        """Interrupts the call, without blocking, and notes its time so far."""
