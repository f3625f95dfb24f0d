"""The future of one call, and where its time went."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class CallTiming:
    """Queued, running and paused seconds don't overlap. CPU seconds include child processes."""

    queued_seconds: float = 0.0
    running_seconds: float = 0.0
    paused_seconds: float = 0.0
    cpu_seconds: float = 0.0
    argument_bytes: int = 0
    argument_pickle_seconds: float = 0.0
    argument_unpickle_seconds: float = 0.0
    result_bytes: int = 0
    result_pickle_seconds: float = 0.0
    result_unpickle_seconds: float = 0.0


class Ticket(Protocol):
    """The pool's side of a call that has not settled."""

    def cancel(self) -> bool: ...

    def running(self) -> bool: ...

    def check_owner(self) -> None: ...


class Call(Future[T]):
    """A future that can be cancelled while it runs.

    `timing` is filled in before the future settles, whatever the outcome. Done-callbacks run on
    one of the pool's threads, or on the one that cancelled. They may call the pool, but must not
    wait for another of its calls.
    """

    timing = CallTiming()

    def __init__(self, ticket: Ticket | None = None) -> None:
        # The base class stays "pending" until the end, since it won't cancel what is "running".
        super().__init__()
        self._ticket = ticket

    def cancel(self) -> bool:
        """Drops a queued call, or interrupts a running one and kills the processes it started."""
        ticket = self._ticket
        return super().cancel() if ticket is None else ticket.cancel()

    def running(self) -> bool:
        ticket = self._ticket
        return ticket is not None and ticket.running()

    def result(self, timeout: float | None = None) -> T:
        if (ticket := self._ticket) is not None:
            ticket.check_owner()  # In a forked copy it would never settle.
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (ticket := self._ticket) is not None:
            ticket.check_owner()
        return super().exception(timeout)

    def add_done_callback(self, fn: "Callable[[Call[T]], object]") -> None:
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def _settle_cancelled(self) -> None:
        try:
            super().cancel()
        finally:
            self.set_running_or_notify_cancel()  # Only this wakes wait() and as_completed().
