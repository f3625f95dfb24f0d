"""Whose fault a failure is, and what follows from that.

    the module's or the policy's ─▶ is tried once more, and then held against it
    the machine's ─▶ is retried for a while, and then ends the command with a `MachineError`
    our own ─▶ is raised at once

So whatever is learnt, scored or chosen from a call doesn't depend on the machine's passing faults.
"""

import contextlib
import enum
import errno
import logging
import re
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.pool import (
    Call,
    CallTimeoutError,
    NodeLostError,
    Worker,
    WorkerCrashError,
    WorkerStartError,
)
from mlcompopt.toolchains.process import ToolError

__all__ = ["Fault", "RunTasks", "blame", "read_each", "retry", "settle"]

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Task = Callable[[Worker], Call[T]]
"""Submits one call to the worker that it is given. If that is lost, the pool moves the call."""
RunTasks = Callable[[Sequence[Task[Any]]], Generator[tuple[int, Call[Any]], None, None]]
"""A scheduler's `run` or `run_on_loan`."""

RETRY_SECONDS = 20.0
"""How long the machine gets to recover."""
ABSENT_SECONDS = 3.0
"""How long an input that was never seen gets to turn up."""

_LEAST_TRIES = 3
_FROM_OUTSIDE = re.compile(r"\bSIG(KILL|TERM|INT|HUP|XFSZ|BUS)\b")
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP)
_TOO_LONG = (errno.E2BIG, errno.ENAMETOOLONG)

_log = logging.getLogger(__name__)


class Fault(enum.Enum):
    INPUT = "the module's or the policy's"
    MACHINE = "the machine's"
    OURS = "a bug, or a setting that no retry mends"


def blame(error: BaseException) -> Fault:
    """Whose fault it is that a call raised `error`."""
    if isinstance(error, MachineError | MemoryError | NodeLostError | WorkerStartError):
        return Fault.MACHINE
    if isinstance(error, WorkerCrashError):
        return Fault.MACHINE if _FROM_OUTSIDE.search(str(error)) else Fault.INPUT
    if isinstance(error, ToolError | CallTimeoutError):
        return Fault.INPUT
    if (number := _errno(error)) is not None:
        return Fault.INPUT if number in _TOO_LONG else Fault.MACHINE
    return Fault.OURS


def settle(run: RunTasks, tasks: Sequence[Task[T]]) -> Generator[tuple[int, Call[T]], None, None]:
    """Like `run(tasks)`, but a call that it yields can have failed only by `Fault.INPUT`."""
    pending = list(range(len(tasks)))
    failed_once: set[int] = set()
    backoff = _Backoff(RETRY_SECONDS)
    while pending:
        again, trouble = [], None
        with contextlib.closing(run([tasks[index] for index in pending])) as calls:
            for place, call in calls:
                index, error = pending[place], call.exception()
                fault = None if error is None else blame(error)
                if error and (fault is Fault.OURS or isinstance(error, WorkerStartError)):
                    raise error
                if isinstance(error, NodeLostError):  # The pool has used up its own attempts.
                    raise _gave_up(error) from error
                if fault is Fault.MACHINE:
                    again.append(index)
                    trouble = error
                elif error and index not in failed_once and not isinstance(error, CallTimeoutError):
                    # A crash can come from outside too. A module's own comes back.
                    again.append(index)
                    failed_once.add(index)
                else:
                    backoff.reset()
                    yield index, call
        if trouble and not backoff.wait(trouble):
            raise _gave_up(trouble) from trouble
        pending = sorted(again)


def retry(action: Callable[[], T]) -> T:
    """Calls `action`, which reads or writes files here, until the machine lets it succeed."""
    backoff = _Backoff(RETRY_SECONDS)
    while True:
        try:
            return action()
        except Exception as error:
            if blame(error) is not Fault.MACHINE:
                raise
            if not backoff.wait(error):
                raise _gave_up(error) from error


def read_each(inputs: Iterable[K], read: Callable[[K], T]) -> tuple[dict[K, T], dict[K, Exception]]:
    """Takes a first look at inputs. Returns what was read, in order, and why the rest wasn't.

    A file that stays away is its input's fault here, since nothing shows that it ever existed.
    """
    order = list(inputs)
    found: dict[K, T] = {}
    errors: dict[K, Exception] = {}
    pending, backoff = order, _Backoff(ABSENT_SECONDS, quiet=True)
    while pending:
        for key in pending:
            try:
                found[key] = read(key)
                errors.pop(key, None)
            except (UserError, OSError) as error:
                errors[key] = error
        pending = [key for key, error in errors.items() if blame(error) is Fault.MACHINE]
        if pending and not backoff.wait(errors[pending[0]]):
            break
    for key in pending:
        if _errno(errors[key]) not in _BAD_PATH:
            raise _gave_up(errors[key]) from errors[key]
    return {key: found[key] for key in order if key in found}, errors


class _Backoff:
    """Pauses of growing length, for as long as nothing succeeds."""

    def __init__(self, seconds: float, quiet: bool = False) -> None:
        self._seconds, self._quiet = seconds, quiet
        self._tries, self._since = 0, 0.0

    def reset(self) -> None:
        self._tries = 0

    def wait(self, error: BaseException) -> bool:
        """Pauses before another try, or returns False if time is up."""
        if not self._tries:
            self._since = time.monotonic()
        self._tries += 1
        if self._tries >= _LEAST_TRIES and time.monotonic() - self._since >= self._seconds:
            return False
        if self._tries == _LEAST_TRIES and not self._quiet:
            _log.warning("Waiting up to %.0f s for this to pass: %s", self._seconds, _cause(error))
        time.sleep(min(0.02 * 2 ** min(self._tries, 5), 0.5))
        return True


def _errno(error: BaseException) -> int | None:
    cause = error.__cause__ if isinstance(error, UserError) else error
    return (cause.errno or 0) if isinstance(cause, OSError) else None


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def _gave_up(error: BaseException) -> MachineError:
    return MachineError(
        f"{_cause(error)}\nNo module or policy is to blame. Free some space or memory, or bring "
        "back what is gone, then run the command again."
    )
