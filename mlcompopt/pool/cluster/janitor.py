"""Cleans up after a process that may end by SIGKILL."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable

_SCRIPT = """
import contextlib, os, shutil, signal, sys
os.read(0, 1)
for handle in map(int, sys.argv[2:]):
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(handle, signal.SIGKILL)
if sys.argv[1]:
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class Janitor:
    """Kills `pids` and removes `folder` when this process ends, or at `finish`."""

    def __init__(self, folder: str = "", pids: Iterable[int] = ()) -> None:
        handles = []
        try:
            for pid in pids:
                with contextlib.suppress(OSError, AttributeError):  # Gone, or an old kernel.
                    handles.append(os.pidfd_open(pid))  # An id could pass to another process.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SCRIPT, folder, *map(str, handles)],
                stdin=subprocess.PIPE,
                pass_fds=handles,
                start_new_session=True,
            )
        finally:
            for handle in handles:
                os.close(handle)

    def finish(self) -> None:
        self._process.communicate(b".")  # A forked copy may hold the pipe open.
