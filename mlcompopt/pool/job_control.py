"""Passes Ctrl-Z on to workers, which the terminal doesn't reach in their own process groups."""

import os
import signal
import threading
import time
from typing import Protocol


class Suspendable(Protocol):
    """Both are called from a signal handler, so they must not wait for the router's lock."""

    def suspend(self) -> None: ...

    def wake(self) -> None: ...


_members: dict[Suspendable, int] = {}  # Each with its process, since a fork copies them.
# The seconds spent suspended, and the clock's reading if it stands still. One tuple, so that
# other threads never see half a change.
_clock: tuple[float, float | None] = (0.0, None)


def now() -> float:
    """Monotonic seconds that don't count time under Ctrl-Z."""
    lost, held = _clock
    return time.monotonic() - lost if held is None else held


def suspended() -> bool:
    return _clock[1] is not None


def join(member: Suspendable) -> None:
    """Only the main thread can install the handler, and a program's own one is left alone."""
    _members[member] = os.getpid()
    if _on_main_thread() and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, _on_ctrl_z)


def leave(member: Suspendable) -> None:
    _members.pop(member, None)
    if not _members and _on_main_thread() and signal.getsignal(signal.SIGTSTP) is _on_ctrl_z:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_ctrl_z(*_: object) -> None:
    global _clock
    members = [member for member, pid in list(_members.items()) if pid == os.getpid()]
    held = now()
    _clock = (_clock[0], held)
    try:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        for member in members:
            member.suspend()
        signal.raise_signal(signal.SIGTSTP)  # Returns after `fg` or `bg`.
    finally:
        _clock = (time.monotonic() - held, None)
        signal.signal(signal.SIGTSTP, _on_ctrl_z)
        for member in members:
            member.wake()
