"""The worker's side of cancellation."""

import contextlib
import subprocess
import threading
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

from mlcompopt.pool.tree import kill_families


class CallInterrupted(BaseException):
    """Raised inside a call that was cancelled or timed out. Let it pass: clean up in `finally`."""


class CancellationManager:
    """Owns the child processes of a call, and decides when the call may be interrupted.

    Using it is optional: the pool also pauses, pins and kills children that `subprocess` started.
    Outside a worker nothing ever interrupts it, so the same code runs there.
    """

    def __init__(self) -> None:
        self._cancelled = False
        self._armed = False
        self._shields = 0

    @staticmethod
    def current() -> "CancellationManager":
        """The manager of this process."""
        return _CURRENT

    @property
    def cancelled(self) -> bool:
        """Whether the current call was cancelled or timed out, for its other threads to poll."""
        return self._cancelled

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        """Puts off an interruption until the end of a short block, to keep state consistent."""
        if threading.current_thread() is not threading.main_thread():
            yield  # Only the main thread is ever interrupted.
            return
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
            self._raise_if_due()

    @contextlib.contextmanager
    def popen(
        self, argv: Sequence[str | PathLike[str]], **popen_kwargs: Any
    ) -> Iterator["subprocess.Popen[Any]"]:
        """Starts a process. However the block ends, it is dead and reaped, its pipes closed."""
        process = None
        try:
            with self.shield():
                process = subprocess.Popen(argv, **popen_kwargs)
            yield process
        finally:
            if process is not None:
                with self.shield():
                    _dispose(process)

    def _begin_call(self) -> None:
        self._cancelled, self._shields, self._armed = False, 0, True

    def _interrupt(self) -> None:
        if self._armed:
            self._cancelled = True
            self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._cancelled and self._armed and not self._shields:
            self._armed = False  # Once only, so that the call's own clean-up can finish.
            raise CallInterrupted


def _dispose(process: "subprocess.Popen[Any]") -> None:
    if process.poll() is None:
        kill_families([process.pid])
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe is not None:
            with contextlib.suppress(OSError):
                pipe.close()
    process.wait()


_CURRENT = CancellationManager()
