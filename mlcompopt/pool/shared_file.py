"""An argument that stands for a file on the caller's machine."""

import os
from pathlib import Path

local_copies: dict[str, str] = {}
"""In a worker on a cluster: where this node keeps the files of the current call."""


class SharedFile:
    """A file that a worker may read during a call, wherever that worker runs.

    It may be nested anywhere in the arguments. On one machine it is only a path. On a cluster its
    bytes go to each node once, so give a changed file a new name, and keep the file until the call
    has finished. If it is missing, so is `path` in the worker.
    """

    __slots__ = ("origin",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.origin = os.path.abspath(path)

    @property
    def path(self) -> Path:
        """Where to read it on this machine. The file's name is the same everywhere."""
        return Path(local_copies.get(self.origin, self.origin))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedFile) and other.origin == self.origin

    def __hash__(self) -> int:
        return hash(self.origin)

    def __reduce__(self) -> tuple[type["SharedFile"], tuple[str]]:
        return SharedFile, (self.origin,)

    def __repr__(self) -> str:
        return f"SharedFile({self.origin!r})"
