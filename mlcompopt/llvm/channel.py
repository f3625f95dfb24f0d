"""The host's end of the ML inliner's interactive channel.

Clang writes to the FIFO `BASE.out`: a JSON header that lists the features, a context line, and
then for each call site a line `{"observation": N}`, the raw tensors and a newline. It reads one
native int64 from `BASE.in` in reply. There is no end marker, and clang may never connect.
"""

import contextlib
import json
import math
import os
import select
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from mlcompopt.llvm.process import Process, Spawner, ToolError, run_tool, spawn

DEFAULT_FEATURE = "inlining_default"
INCLUDE_DEFAULT = ("-mllvm", "-inliner-interactive-include-default")
"""Makes clang add `DEFAULT_FEATURE`, the heuristic's own answer, to each observation."""

REPLIES = (struct.pack("=q", 0), struct.pack("=q", 1))


class Header(NamedTuple):
    """The layout of an observation."""

    offsets: dict[str, int]
    """Where each feature starts, in bytes. Only single int64 values are listed."""
    size: int


Decide = Callable[[bytes], bool]
"""Given an observation's raw tensors, says whether to inline."""
Advisor = Callable[[Header], Decide]
"""Called once for each module that clang compiles, before its first question."""


def channel_flags(base: Path) -> list[str]:
    """The options, for the driver or `-cc1`, that put the inliner on the channel at `base`."""
    return [
        *("-mllvm", "-enable-ml-inliner=release"),
        *("-mllvm", f"-inliner-interactive-channel-base={base}"),
    ]


class Channel:
    """A pair of FIFOs in `folder`, for one clang process.

    Clang spins for ever once the channel is closed, so it must be dead by then.
    """

    def __init__(self, folder: Path) -> None:
        base = folder.absolute() / "channel"
        self.flags = channel_flags(base)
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
        decide: Decide | None = None
        while True:
            if asked not in poller.poll(wait_ms):
                if wait_ms is None or process.poll() is not None:
                    return
                continue
            pending += os.read(self._questions, 1 << 14)
            while start := pending.find(b"\n") + 1:
                if decide is not None and pending.startswith(b'{"observation"'):
                    # Tensors may hold newline bytes, so they are taken by length.
                    end = start + size
                    if len(pending) <= end:
                        break
                    os.write(self._replies, REPLIES[decide(pending[start:end])])
                    start = end + 1
                elif not pending.startswith(b'{"context"'):
                    header = _parse_header(pending[:start])
                    size, decide = header.size, advisor(header)
                pending = pending[start:]


def advised_compile(
    argv: Sequence[str], advisor: Advisor, folder: Path, spawner: Spawner = spawn
) -> None:
    """Runs the clang command `argv` in the scratch `folder`, with `advisor` as its inliner."""
    with Channel(folder) as channel:
        run_tool(
            [*argv, *channel.flags], folder, spawner, lambda clang: channel.serve(clang, advisor)
        )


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
            f"The compiler sent {line[:60]!r} on the inliner's channel, which is not its protocol."
        ) from error
    return Header(offsets, size)
