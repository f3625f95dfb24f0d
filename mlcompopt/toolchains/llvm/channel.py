"""The host's end of LLVM's interactive channel, for any advisor. It knows tensors and replies.

Clang writes to the FIFO `BASE.out`: a JSON header that lists the features, a context line, and
then for each question a line `{"observation": N}`, the raw tensors and a newline. It reads the
reply's raw tensor from `BASE.in`. There is no end marker, and clang may never connect.
"""

import contextlib
import json
import math
import os
import select
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from mlcompopt.toolchains.process import Process, Spawner, ToolError, run_tool, spawn


class Header(NamedTuple):
    """The layout of an observation."""

    offsets: dict[str, int]
    """Where each feature starts, in bytes. Only single int64 values are listed."""
    size: int


class Advisor(Protocol):
    """One of LLVM's advisors, together with whatever answers its questions."""

    def flags(self, base: Path) -> list[str]:
        """The options, for the driver, `-cc1` or lld, that put it on the channel at `base`."""
        ...

    def responder(self, header: Header) -> Callable[[bytes], bytes]:
        """Called for each module. What it returns turns an observation into a legal reply."""
        ...


class Channel:
    """A pair of FIFOs in `folder`, for one clang process.

    Clang spins for ever once the channel is closed, so it must be dead by then.
    """

    def __init__(self, folder: Path) -> None:
        self.base = base = folder.absolute() / "channel"
        with contextlib.ExitStack() as stack:
            self._questions = _open_fifo(f"{base}.out", stack)
            self._replies = _open_fifo(f"{base}.in", stack)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def serve(self, process: Process, advisor: Advisor) -> None:
        """Answers questions until `process` has ended."""
        poller = select.poll()
        poller.register(self._questions, select.POLLIN)
        wait_ms = None
        try:
            exited = os.pidfd_open(process.pid)
        except (AttributeError, OSError):  # Before Linux 5.3, or in a strict sandbox.
            wait_ms = 5
        else:
            self._cleanup.callback(os.close, exited)
            poller.register(exited, select.POLLIN)

        asked = (self._questions, select.POLLIN)
        pending, size = b"", 0
        reply: Callable[[bytes], bytes] | None = None
        while True:
            if asked not in poller.poll(wait_ms):
                if wait_ms is None or process.poll() is not None:
                    return
                continue
            pending += os.read(self._questions, 1 << 14)
            while start := pending.find(b"\n") + 1:
                if reply is not None and pending.startswith(b'{"observation"'):
                    # Tensors may hold newline bytes, so they are taken by length.
                    end = start + size
                    if len(pending) <= end:
                        break
                    os.write(self._replies, reply(pending[start:end]))
                    start = end + 1
                elif not pending.startswith(b'{"context"'):
                    header = _parse_header(pending[:start])
                    size, reply = header.size, advisor.responder(header)
                pending = pending[start:]


def advised_compile(
    argv: Sequence[str], advisor: Advisor, folder: Path, spawner: Spawner = spawn
) -> bytes:
    """Like `run_tool`, for a clang or lld command whose questions `advisor` answers."""
    with Channel(folder) as channel:
        argv = [*argv, *advisor.flags(channel.base)]
        return run_tool(argv, folder, spawner, lambda tool: channel.serve(tool, advisor))


def _open_fifo(path: str, stack: contextlib.ExitStack) -> int:
    os.mkfifo(path, 0o600)
    stack.callback(Path(path).unlink, missing_ok=True)
    # Opened for both reading and writing, a FIFO waits for no peer and never reads as ended.
    descriptor = os.open(path, os.O_RDWR)
    stack.callback(os.close, descriptor)
    return descriptor


def _parse_header(line: bytes) -> Header:
    offsets, size = {}, 0
    try:
        for feature in json.loads(line)["features"]:
            kind, count = feature["type"], math.prod(feature["shape"])
            if kind == "int64_t" and count == 1:
                offsets[feature["name"]] = size
            bits = {"float": 32, "double": 64}.get(kind) or int(kind.strip("uint_"))
            size += count * bits // 8
    except (ValueError, LookupError, TypeError) as error:
        raise ToolError(
            f"The compiler sent {line[:60]!r} on the advisor's channel, which is not its protocol."
        ) from error
    return Header(offsets, size)
