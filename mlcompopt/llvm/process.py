"""Running one of LLVM's programs to its end, and saying why it failed."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mlcompopt.errors import UserError

Process = subprocess.Popen[bytes]
Spawner = Callable[..., AbstractContextManager[Process]]
"""Takes `Popen`'s arguments. The process must be dead once the block is left."""

_SHOWN_BYTES = 1500


class ToolError(UserError):
    """The compiler or the linker failed, or wrote something that can't be read."""


@contextlib.contextmanager
def spawn(argv: Sequence[str], **options: Any) -> Iterator[Process]:
    """The `Spawner` for use outside a worker pool."""
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_tool(
    argv: Sequence[str],
    folder: Path,
    spawner: Spawner = spawn,
    attend: Callable[[Process], object] = Process.wait,
) -> bytes:
    """Runs `argv` in `folder` and returns the start of its output.

    `attend` is given the running process, and returns when it has ended.
    """
    import tempfile  # Here, since the launcher imports this module on every compile.

    name = os.path.basename(argv[0])
    # Output goes to a file, where a talkative compiler can't fill a pipe and block.
    with tempfile.TemporaryFile(dir=folder) as log, contextlib.ExitStack() as stack:
        try:
            process = stack.enter_context(
                spawner(list(argv), cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
        except OSError as error:
            raise ToolError(f"{argv[0]} can't be run: {error.strerror}") from error
        attend(process)
        status = process.wait()
        log.seek(0)
        output = log.read(1 << 16)
    if status:
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        raise ToolError(f"{name} {how}: {_gist(output)}")
    return output


def _gist(output: bytes) -> str:
    lines = output.splitlines()
    errors = [line for line in lines if b"error" in line.lower()]
    return b"\n".join((errors or lines)[:3])[:_SHOWN_BYTES].decode(errors="replace") or "no message"
