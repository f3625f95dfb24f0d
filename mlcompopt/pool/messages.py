"""What a pool and its worker say to each other.

The pool sends START, then one CALL at a time. Each gets exactly one Reply, even when cancelled.
The only thing sent during a call is CANCEL, followed by a signal that makes the worker look.
A run of quick calls goes through the tray instead, and is answered in order on the channel. The
two ways are never in use at once.
"""

import signal
from typing import Literal, NamedTuple

START, CALL, CANCEL = range(3)

# Not SIGUSR1 or SIGALRM, which a worker's own code may want.
CANCEL_SIGNAL = getattr(signal, "SIGRTMIN", 34) + 5


class Reply(NamedTuple):
    """The header of a reply. Its parts hold the pickled result or exception."""

    kind: Literal["result", "exception", "unreadable", "unpicklable", "interrupted"]
    detail: str = ""  # The type of the value, or why there is none.
    traceback: str = ""
    unpickle_seconds: float = 0.0
    pickle_seconds: float = 0.0
    seconds: float = 0.0  # From taking the call to having its answer.
    cpu_seconds_so_far: float = 0.0
    survivors: tuple[int, ...] = ()  # Children that outlived the call: part of the worker's state.
