"""Running one of LLVM's programs to its end, and saying why it failed."""

import contextlib
import errno
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from mlcompopt.base.errors import MachineError, UserError

Process = subprocess.Popen[bytes]
Spawner = Callable[..., AbstractContextManager[Process]]
"""Takes `Popen`'s arguments. The process must be dead once the block is left."""

_SHOWN_BYTES = 1500
_LEAST_ROOM = 1 << 16
# Signals that no tool brings on itself. SIGBUS is a full disk under the linker's mapped output.
_OUTSIDE = (
    *(signal.SIGKILL, signal.SIGTERM, signal.SIGINT),
    *(signal.SIGHUP, signal.SIGXFSZ, signal.SIGBUS),
)
_SHORTAGES = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE),
    *(errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE),
)


class ToolError(UserError):
    """The compiler or the linker failed, or wrote something that can't be read."""

    def __init__(self, message: str = "", output: str = "") -> None:
        super().__init__(message)
        self.output = output
        """The start of all that the tool said, of which the message has the gist."""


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

    `attend` is given the running process, and returns when it has ended. A failure raises
    `MachineError` if it shows signs of being the machine's, and else `ToolError`.
    """
    name = os.path.basename(argv[0])
    with _open_log(folder) as log, contextlib.ExitStack() as stack:
        try:
            process = stack.enter_context(
                spawner(list(argv), cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
        except OSError as error:
            kind = MachineError if error.errno in (*_SHORTAGES, errno.ENOENT) else ToolError
            raise kind(f"{argv[0]} can't be run: {error.strerror}") from error
        attend(process)
        status = process.wait()
        log.seek(0)
        output = log.read(1 << 16)
    if status:
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        message = f"{name} {how}: {_gist(output)}"
        if shortage := _lack_of_room(folder):
            raise MachineError(f"{folder.parent}: {shortage}. {message}")
        if -status in _OUTSIDE or _blames_machine(output):
            raise MachineError(f"{message} (in {folder.parent})")
        raise ToolError(message, os.fsdecode(output))
    return output


def _open_log(folder: Path) -> IO[bytes]:
    """A file, which can't block as a pipe does. In memory, it can still tell of a full disk."""
    try:
        return open(os.memfd_create("output"), "w+b")
    except (AttributeError, OSError):
        import tempfile  # Here, since the launcher imports this module on every compile.

        return tempfile.TemporaryFile(dir=folder)


def _lack_of_room(folder: Path) -> str | None:
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_LEAST_ROOM))
    except OSError as error:
        return error.strerror if error.errno in (*_SHORTAGES, errno.ENOENT) else None
    return None


def _blames_machine(output: bytes) -> bool:
    """Whether a tool tells of a shortage, of a child that was killed, or of a vanished input."""
    signs = [os.strerror(number) for number in _SHORTAGES]
    signs += [f"unable to execute command: {signal.strsignal(number)}" for number in _OUTSIDE]
    signs += ["out of memory", "bad_alloc"]
    for line in output.decode(errors="replace").lower().splitlines():
        if "error" not in line and "what():" not in line:
            continue
        if any(sign.lower() in line for sign in signs):
            return True
        # Any other file that is missing is one that the module's own command names.
        if "no such file" in line and any(end in line for end in (".bc'", ".bc:", ".o:")):
            return True
    return False


def _gist(output: bytes) -> str:
    lines = output.splitlines()
    errors = [line for line in lines if b"error" in line.lower()]
    return b"\n".join((errors or lines)[:3])[:_SHOWN_BYTES].decode(errors="replace") or "no message"
