"""A scratch folder and a process group that go away, even if their owner is killed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mlcompopt.toolchains.process import Process, Spawner, spawn

# It leads the group, and wakes when its owner's end of the pipe closes or the time is up.
_WATCHDOG = """
import os, select, sys
if select.select([0], [], [], float(sys.argv[2]))[0]:
    import shutil
    for _ in range(3):  # The compiler may be adding a file.
        shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, 9)
"""


@contextlib.contextmanager
def watched_scratch(seconds: float) -> Iterator[tuple[Path, Spawner]]:
    """Yields a folder, and a spawner whose programs are killed after `seconds` in all.

    It is for use outside a worker pool. Clang never ends by itself once its channel's host is gone.
    """
    folder = Path(tempfile.gettempdir(), f"mlcompopt-{os.urandom(8).hex()}")
    argv = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(folder), str(seconds)]
    streams: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, process_group=0, **streams) as watchdog:

        def in_group(argv: Sequence[str], **options: Any) -> AbstractContextManager[Process]:
            return spawn(argv, process_group=watchdog.pid, **options)

        try:
            folder.mkdir(0o700)
            yield folder, in_group
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)
