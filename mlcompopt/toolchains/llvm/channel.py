"""The host's end of LLVM's interactive channel, for any advisor. It knows tensors and replies.

Clang writes to the FIFO `BASE.out`: a JSON header that lists the features, a context line for the
module or for each function, and then for each question a line `{"observation": N}`, the raw tensors
and a newline. It reads the reply's raw tensor from `BASE.in`. There is no end marker, and clang may
never connect.
"""

import contextlib
import json
import math
import os
import select
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.process import Process, Spawner, ToolError, run_tool, spawn

_CODES = {"int64_t": "q", "float": "f"}


class Header(NamedTuple):
    """The layout of an observation."""

    offsets: dict[str, int]
    """Where each feature starts, in bytes. It lists single int64 values, and the elements of
    the embeddings."""
    size: int
    tensors: Mapping[str, struct.Struct] = {}
    """How to read each int64 or float feature, of any shape, from a whole observation."""

    def reader(self, feature: str) -> Callable[[bytes], tuple[Any, ...]]:
        if feature not in self.tensors:
            raise ToolError(f"The policy needs the feature {feature}, which this compiler lacks.")
        return self.tensors[feature].unpack_from


class Advisor(Protocol):
    """One of LLVM's advisors, together with whatever answers its questions."""

    def flags(self, base: Path) -> list[str]:
        """The options, for the driver, `-cc1` or lld, that put it on the channel at `base`."""
        ...

    def responder(self, header: Header, function: str) -> Callable[[bytes], bytes]:
        """Called for each function, or with "" for each module if it doesn't go by functions.

        What it returns turns an observation into a legal reply.
        """
        ...


class Channels:
    """A pair of FIFOs in `folder` for each advisor of one clang process.

    Clang spins for ever once a channel is closed, so it must be dead by then.
    """

    def __init__(self, folder: Path, advisors: Sequence[Advisor]) -> None:
        self.flags: list[str] = []
        self._channels: dict[int, _Channel] = {}
        with contextlib.ExitStack() as stack:
            for number, advisor in enumerate(advisors):
                base = folder.absolute() / f"channel{number or ''}"
                self.flags += advisor.flags(base)
                questions = _open_fifo(f"{base}.out", stack)
                self._channels[questions] = _Channel(advisor, _open_fifo(f"{base}.in", stack))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def serve(self, process: Process) -> None:
        """Answers questions until `process` has ended."""
        poller, channels = select.poll(), self._channels
        for questions in channels:
            poller.register(questions, select.POLLIN)
        wait_ms = None
        try:
            exited = os.pidfd_open(process.pid)
        except (AttributeError, OSError):  # Before Linux 5.3, or in a strict sandbox.
            wait_ms = 5
        else:
            self._cleanup.callback(os.close, exited)
            poller.register(exited, select.POLLIN)

        while True:
            asked = [each for each, _ in poller.poll(wait_ms) if each in channels]
            for questions in asked:
                channels[questions].take(os.read(questions, 1 << 14))
            if not asked and (wait_ms is None or process.poll() is not None):
                return


class _Channel:
    def __init__(self, advisor: Advisor, replies: int) -> None:
        self._advisor, self._replies = advisor, replies
        self._pending, self._header = b"", Header({}, 0)
        self._reply: Callable[[bytes], bytes] | None = None

    def take(self, more: bytes) -> None:
        pending = self._pending + more
        while start := pending.find(b"\n") + 1:
            if self._reply is not None and pending.startswith(b'{"observation"'):
                # Tensors may hold newline bytes, so they are taken by length.
                end = start + self._header.size
                if len(pending) <= end:
                    break
                os.write(self._replies, self._reply(pending[start:end]))
                start = end + 1
            elif pending.startswith(b'{"context"'):
                function = json.loads(pending[:start])["context"]
                self._reply = self._advisor.responder(self._header, function)
            else:
                self._header, self._reply = _parse_header(pending[:start]), None
            pending = pending[start:]
        self._pending = pending


def advised_compile(
    argv: Sequence[str], advisors: Sequence[Advisor], folder: Path, spawner: Spawner = spawn
) -> bytes:
    """Like `run_tool`, for a clang or lld command whose questions `advisors` answer."""
    with Channels(folder, advisors) as channels:
        return run_tool([*argv, *channels.flags], folder, spawner, channels.serve)


def _open_fifo(path: str, stack: contextlib.ExitStack) -> int:
    os.mkfifo(path, 0o600)
    stack.callback(Path(path).unlink, missing_ok=True)
    # Opened for both reading and writing, a FIFO waits for no peer and never reads as ended.
    descriptor = os.open(path, os.O_RDWR)
    stack.callback(os.close, descriptor)
    return descriptor


def _parse_header(line: bytes) -> Header:
    offsets, tensors, size = {}, {}, 0
    try:
        for feature in json.loads(line)["features"]:
            kind, count = feature["type"], math.prod(feature["shape"])
            if kind == "int64_t" and count == 1:
                offsets[feature["name"]] = size
            if feature["name"] in embeddings.VECTORS:
                names = embeddings.elements_of(feature["name"], count)
                offsets |= {name: size + 4 * index for index, name in enumerate(names)}
            if kind in _CODES:
                tensors[feature["name"]] = struct.Struct(f"={size}x{count}{_CODES[kind]}")
            bits = {"float": 32, "double": 64}.get(kind) or int(kind.strip("uint_"))
            size += count * bits // 8
    except (ValueError, LookupError, TypeError) as error:
        raise ToolError(
            f"The compiler sent {line[:60]!r} on the advisor's channel, which is not its protocol."
        ) from error
    return Header(offsets, size, tensors)
