"""Reads process trees from /proc. Any process may vanish at any time, and then reads as absent.

psutil finds children by scanning every process of the machine, which takes milliseconds. Pausing
does this many times a second, so it follows the kernel's own lists of children instead.
"""

import functools
import os
from collections.abc import Iterable
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PF_FORKNOEXEC = 0x40


class Status(NamedTuple):
    """Of a process or one thread. `cpu_seconds` includes the children that it has reaped."""

    state: str
    parent: int
    group: int
    before_exec: bool
    cpu_seconds: float
    threads: int
    resident_bytes: int
    virtual_bytes: int


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = b""
            while chunk := os.read(descriptor, 4096):
                data += chunk
            return data
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def status(pid: int, thread: int | None = None) -> Status | None:
    text = _read(f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat")
    # The program's name comes first, and may itself hold spaces and brackets.
    fields = text.rpartition(b")")[2].split()
    if not fields:
        return None
    return Status(
        state=fields[0].decode(),
        parent=int(fields[1]),
        group=int(fields[2]),
        before_exec=bool(int(fields[6]) & _PF_FORKNOEXEC),
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS_PER_SECOND,
        threads=int(fields[17]),
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
        virtual_bytes=int(fields[20]),
    )


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


@functools.cache
def lists_children() -> bool:
    """Whether the kernel was built with CONFIG_PROC_CHILDREN, as those of distributions are."""
    return os.path.exists("/proc/thread-self/children")


def children(pid: int, of_threads: Iterable[int] | None = None) -> list[int]:
    """Pass the threads of the process if they are known: each has a list of its own."""
    if not lists_children():
        everyone = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [other for other in everyone if (found := status(other)) and found.parent == pid]
    return [
        int(child)
        for thread in (threads(pid) if of_threads is None else of_threads)
        for child in _read(f"/proc/{pid}/task/{thread}/children").split()
    ]


def family(roots: Iterable[int]) -> list[int]:
    """The roots and all their descendants, parents first."""
    members = list(roots)
    for pid in members:
        members += children(pid)
    return members


def cpu_seconds(pids: Iterable[int]) -> float:
    return sum(found.cpu_seconds for pid in pids if (found := status(pid)))
