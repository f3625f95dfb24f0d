"""Messages over one worker's private socket, blocking in the worker and never in the pool.

A message is a header of plain values and a list of parts. Small parts travel inside the header's
frame. Large ones follow it, straight from the sender's memory into the receiver's.
"""

import collections
import contextlib
import marshal
import mmap
import socket
import struct
from collections.abc import Generator, Sequence
from typing import Any

from mlcompopt.pool.pickling import Part

Message = tuple[Any, list[Part]]

_LENGTH = struct.Struct("Q")
_INLINE_BYTES = 1 << 15
_HUGE_PAGE_BYTES = 1 << 21
_SOCKET_BUFFER_BYTES = 1 << 20
# One large transfer yields after this much, so that the pool attends to its other workers.
_TURN_BYTES = 1 << 22


def _allocate(size: int) -> bytearray | mmap.mmap:
    if size < _HUGE_PAGE_BYTES:
        return bytearray(size)
    # Page faults cost more than the copy, and a bytearray would also be zeroed first.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = connection
        self._outbox: collections.deque[Part] = collections.deque()
        self._reader = self._read_messages()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, header: Any, parts: Sequence[Part] = ()) -> bool:
        """Queues a message and flushes."""
        if len(parts) == 1 and type(parts[0]) is bytes and len(parts[0]) < _INLINE_BYTES:
            frame, parts = marshal.dumps((header, [parts[0]], ())), ()
        else:
            frame = marshal.dumps((header, [], [len(part) for part in parts]))
        self._outbox.append(_LENGTH.pack(len(frame)) + frame)
        self._outbox.extend(parts)
        return self.flush()

    def flush(self) -> bool:
        """Writes some of what is queued. True once nothing is left."""
        outbox = self._outbox
        while outbox:
            try:
                # Without the flag, a dead peer kills a program that has restored SIGPIPE.
                sent = self._socket.send(outbox[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            if sent < len(outbox[0]):
                outbox[0] = memoryview(outbox[0])[sent:]
                return False
            outbox.popleft()
        return True

    def receive(self) -> Message | None:
        """None if the message isn't whole yet. EOFError once the other end is gone."""
        try:
            return next(self._reader)
        except (StopIteration, ConnectionError):
            raise EOFError from None

    def has_input(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return True

    def hang_up(self) -> None:
        """Unlike closing, this works when a forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._outbox.clear()
        self._reader.close()
        self._socket.close()

    def _read_messages(self) -> Generator[Message | None, None, None]:
        while True:
            # No name holds the message, so that an idle channel keeps no payload alive.
            yield (yield from self._read_message())

    def _read_message(self) -> Generator[None, None, Message]:
        (length,) = _LENGTH.unpack((yield from self._read(_LENGTH.size)))
        header, parts, sizes = marshal.loads((yield from self._read(length)))
        for size in sizes:
            parts.append((yield from self._read(size)))
        return header, parts

    def _read(self, size: int) -> Generator[None, None, bytearray | mmap.mmap]:
        buffer = _allocate(size)
        filled = turn_began = 0
        while filled < size:
            if filled - turn_began > _TURN_BYTES:
                turn_began = filled
                yield
            try:
                count = self._socket.recv_into(memoryview(buffer)[filled:] if filled else buffer)
            except BlockingIOError:
                yield
                continue
            if not count:
                raise EOFError
            filled += count
        return buffer
