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


class MessageSocket:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = connection
        self._outbox: collections.deque[Part] = collections.deque()
        self._inbox = b""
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

    @property
    def buffered(self) -> bool:
        """Whether more has been read than `receive` has returned. Polling doesn't tell."""
        return bool(self._inbox)

    def has_input(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return bool(self._inbox)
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
        # One system call brings all of a small message.
        while len(self._inbox) < _LENGTH.size:
            try:
                data = self._socket.recv(_INLINE_BYTES)
            except BlockingIOError:
                yield
                continue
            if not data:
                raise EOFError
            self._inbox += data
        end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
        frame: Part
        if end <= len(self._inbox):
            frame, self._inbox = self._inbox[_LENGTH.size : end], self._inbox[end:]
        else:
            self._inbox = self._inbox[_LENGTH.size :]
            frame = yield from self._read(end - _LENGTH.size)
        header, parts, sizes = marshal.loads(frame)
        for size in sizes:
            parts.append((yield from self._read(size)))
        return header, parts

    def _read(self, size: int) -> Generator[None, None, bytearray | mmap.mmap]:
        buffer = _allocate(size)
        filled = turn_began = min(size, len(self._inbox))
        buffer[:filled], self._inbox = self._inbox[:filled], self._inbox[filled:]
        while filled < size:
            if filled - turn_began > _TURN_BYTES:
                turn_began = filled
                yield
            try:
                count = self._socket.recv_into(memoryview(buffer)[filled:])
            except BlockingIOError:
                yield
                continue
            if not count:
                raise EOFError
            filled += count
        return buffer
