"""Small calls that wait beside a worker, where the pool can still take them back.

Each is one packet in a socket that both sides read. The kernel gives a packet to one reader only,
so no lock is shared, and taking back needs nothing of a worker that is paused, stuck or dead.
"""

import marshal
import socket

from mlcompopt.pool.record import CallRecord

_PACKET_BYTES = 1024


def take(outlet: socket.socket) -> tuple[int, str, bytes] | None:
    """The record's id, method and arguments of the first call, if there is one."""
    try:
        packet = outlet.recv(_PACKET_BYTES, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    if not packet:
        raise EOFError
    return marshal.loads(packet)  # type: ignore[no-any-return]


class Tray:
    """The pool's side. The worker gets a copy of `outlet`."""

    def __init__(self) -> None:
        self._inlet, self.outlet = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._inlet.setblocking(False)
        self.outlet.setblocking(False)

    def put(self, record: CallRecord) -> bool:
        """False if it is too large, or there is no room."""
        parts = record.request.parts
        if len(parts) > 1 or len(parts[0]) > _PACKET_BYTES:
            return False
        packet = marshal.dumps((id(record), record.method, parts[0]))
        try:
            return len(packet) <= _PACKET_BYTES and self._inlet.send(packet) > 0
        except OSError:
            return False

    def empty(self) -> set[int]:
        """The ids of the records that the worker hadn't taken."""
        return {packet[0] for packet in iter(lambda: take(self.outlet), None)}

    def close(self) -> None:
        self._inlet.close()
        self.outlet.close()
