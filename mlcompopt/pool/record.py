"""The pool's record of one call, from its arguments to its outcome."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from mlcompopt.pool import pickling
from mlcompopt.pool.call import Call, CallTiming
from mlcompopt.pool.errors import RemoteTraceback, SerializationError
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.pickling import Part, Pickled
from mlcompopt.pool.stats import Outcome

_NOTHING = Pickled((), (), 0.0)


class Ending(NamedTuple):
    """`value` is the result if the outcome is `ok`, and otherwise the exception."""

    outcome: Outcome
    value: Any = None


class Owner(Protocol):
    """The router, as a record needs it."""

    def cancel(self, record: "CallRecord") -> bool: ...

    def check_owner(self) -> None: ...


class CallRecord:
    """Mutable, under its router's lock. The first to give it an ending settles its call."""

    # Defaults on the class keep a queued record small and quick to make.
    ending: Ending | None = None
    request = _NOTHING
    argument_types: tuple[type, ...] = ()
    copies: Mapping[str, str] = {}
    relayed = False  # The reply goes on to another machine, so it is left pickled.
    pinned = False  # For one worker only.
    attempts = 0
    started_at: float | None = None
    running_seconds = paused_seconds = cpu_seconds = 0.0
    reply = Reply("interrupted")
    result_bytes = 0
    result_unpickle_seconds = 0.0

    def __init__(self, method: str, owner: Owner, now: float) -> None:
        self.method = method
        self.submitted_at = now
        self.call: Call[Any] = Call(self)
        self.place: Any = None  # The queue that it waits in, or the worker that runs it.
        self._owner = owner

    def cancel(self) -> bool:
        return self._owner.cancel(self)

    def check_owner(self) -> None:
        self._owner.check_owner()

    def running(self) -> bool:
        return self.started_at is not None and self.ending is None

    def pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.argument_types = (*map(type, args), *map(type, kwargs.values()))
        if pickling.ATOMS.issuperset(self.argument_types):
            self.request = pickling.dump_atoms((args, kwargs))
        else:
            what = f"the arguments of {self.method}() for a worker"
            self.request = pickling.dump((args, kwargs), what)

    def unpack(self, reply: Reply, parts: Sequence[Part]) -> Ending:
        """Runs the payload's own code, so call it without the lock."""
        self.reply, self.result_bytes = reply, pickling.size(parts)
        if self.relayed:
            return Ending("ok", (reply, parts))
        if reply.kind == "unreadable":
            types = ", ".join(map(pickling.type_name, self.argument_types))
            what = f"the arguments ({types}) of {self.method}() in the worker"
            return _unserializable(f"can't unpickle {what}: {reply.detail}", reply)
        if not parts:
            return _unserializable(reply.detail or f"{self.method}() was interrupted", reply)
        started = time.perf_counter()
        try:
            value = pickling.load(parts)
            if reply.kind == "exception":
                # Through the base class, since an exception may be a frozen dataclass.
                BaseException.__setattr__(value, "__cause__", _remote(reply))
        except BaseException as error:
            what = f"the {reply.kind} ({reply.detail}) of {self.method}() from the worker"
            return _unserializable(f"can't unpickle {what}: {pickling.describe(error)}", reply)
        finally:
            self.result_unpickle_seconds = time.perf_counter() - started
        return Ending("ok" if reply.kind == "result" else "error", value)

    def timing(self, now: float) -> CallTiming:
        return CallTiming(
            (now if self.started_at is None else self.started_at) - self.submitted_at,
            self.running_seconds,
            self.paused_seconds,
            self.cpu_seconds,
            pickling.size(self.request.parts),
            self.request.seconds,
            self.reply.unpickle_seconds,
            self.result_bytes,
            self.reply.pickle_seconds,
            self.result_unpickle_seconds,
        )

    def deliver(self) -> None:
        """Settles the future, which runs its callbacks, and lets go of the payloads."""
        assert self.ending is not None
        call, (outcome, value) = self.call, self.ending
        self.request, self.ending = _NOTHING, Ending(outcome)
        try:
            if outcome == "ok":
                call.set_result(value)
            elif outcome == "cancelled":
                call._settle_cancelled()
            else:
                call.set_exception(value)
        finally:
            call._ticket = None
            del self.call


def _remote(reply: Reply) -> RemoteTraceback | None:
    return RemoteTraceback(f"\n{reply.traceback.rstrip()}") if reply.traceback else None


def _unserializable(message: str, reply: Reply) -> Ending:
    error = SerializationError(message)
    error.__cause__ = _remote(reply)
    return Ending("serialization", error)
