"""The driver's record of the shared files that one node holds."""

import collections
import itertools
import os
from collections.abc import Iterable

from mlcompopt.pool.cluster.messages import DropFile, Order, StoreFile

_BLOCK_BYTES = 8192  # What a small file and its folder take on disk.
_Version = tuple[str, int, int, int]


class FileCache:
    """Drops the least recently used beyond `limit` bytes, but none that a running call has."""

    def __init__(self, limit: int) -> None:
        self.files_sent = self.bytes_sent = 0
        self._limit = limit
        self._size = 0
        self._names: collections.OrderedDict[_Version, str] = collections.OrderedDict()
        self._in_use: dict[int, set[_Version]] = {}
        self._serial = itertools.count()

    def provide(self, worker: int, paths: Iterable[str], orders: list[Order]) -> dict[str, str]:
        """Adds the orders that must precede this worker's next call. Returns the copies' names."""
        names, used = {}, set()
        for path in paths:
            names[path] = f"missing/{os.path.basename(path)}"
            try:
                found = os.stat(path)
                version = (path, found.st_ino, found.st_mtime_ns, found.st_size)
                if version not in self._names:
                    orders.append(self._admit(version))
            except OSError:
                continue  # The worker finds it missing, as it would on this machine.
            self._names.move_to_end(version)
            names[path] = self._names[version]
            used.add(version)
        self._in_use[worker] = used
        if self._size > self._limit:
            self._evict(orders)
        return names

    def forget(self, worker: int) -> list[Order]:
        """The node failed to store a file of this worker's call, so they must be sent anew."""
        failed = self._in_use.pop(worker, set()).difference(*self._in_use.values())
        return [self._drop(version) for version in failed]

    def _admit(self, version: _Version) -> Order:
        with open(version[0], "rb") as file:
            content = file.read()
        self._names[version] = name = f"{next(self._serial)}/{os.path.basename(version[0])}"
        self._size += version[3] + _BLOCK_BYTES
        self.files_sent += 1
        self.bytes_sent += len(content)
        return StoreFile(name, content)

    def _evict(self, orders: list[Order]) -> None:
        busy = set().union(*self._in_use.values())
        while self._size > self._limit:
            oldest = next((version for version in self._names if version not in busy), None)
            if oldest is None:
                return
            orders.append(self._drop(oldest))

    def _drop(self, version: _Version) -> Order:
        self._size -= version[3] + _BLOCK_BYTES
        return DropFile(self._names.pop(version))
