"""What a system call does to files, and where a path really leads."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from mlcompopt.tracing.ptrace import SystemCall

# For each call, the arguments that hold a path and the folder that it starts from.
_OPENS = {"open": (0, None), "creat": (0, None), "openat": (1, 0), "openat2": (1, 0)}
_COPIES = {
    **dict.fromkeys(("rename", "link"), ((0, None), (1, None))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((1, 0), (3, 2))),
}
_CHANGES = {"truncate": (0, None)}
REMOVALS = {"unlink": (0, None), "unlinkat": (1, 0)}
_OTHER_CHANGES = {
    **dict.fromkeys(("mkdir", "rmdir", "chmod"), (0, None)),
    **dict.fromkeys(("mkdirat", "fchmodat", "utimensat"), (1, 0)),
    "symlink": (1, None),
    "symlinkat": (2, 1),
    **REMOVALS,
}
LOOKS = {
    **dict.fromkeys(("stat", "lstat", "access"), (0, None)),
    **dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2"), (1, 0)),
}
SYMLINKS = ("symlink", "symlinkat")
CALLS = (*_OPENS, *_COPIES, *_CHANGES)
CHANGING_CALLS = (*CALLS, *_OTHER_CHANGES)
KERNELS = ("/proc/", "/sys/", "/dev/")
_MAX_LINKS = 40


class Access(NamedTuple):
    path: str
    reads: bool
    writes: bool
    argument: int


class Route(NamedTuple):
    """A real path, and what must exist for another path to lead there."""

    path: str
    folders: tuple[str, ...] = ()
    """Those that are entered and left again by `..`."""
    links: tuple[tuple[str, str], ...] = ()
    """Each symbolic link on the way, and where it really leads."""


def accesses_of(call: SystemCall) -> Iterator[Access]:
    """Nothing for a call whose path isn't readable memory, since that call fails."""
    try:
        if place := _OPENS.get(call.name):
            flags = call.arguments[place[0] + 1]
            if call.name == "creat":
                flags = os.O_WRONLY | os.O_TRUNC
            elif call.name == "openat2":
                flags = call.integer_at(flags)
            if not flags & (os.O_DIRECTORY | os.O_PATH):
                writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
                yield Access(call.path(*place), not flags & os.O_TRUNC, writes, place[0])
        elif places := _COPIES.get(call.name):
            yield Access(call.path(*places[0]), True, False, places[0][0])
            yield Access(call.path(*places[1]), False, True, places[1][0])
        elif place := _CHANGES.get(call.name):
            yield Access(call.path(*place), True, True, place[0])
    except OSError:
        return


def changes_of(call: SystemCall) -> Iterator[Access]:
    """As `accesses_of`, but a path also counts as written if it goes or gets another mode."""
    for access in accesses_of(call):
        yield access._replace(writes=access.writes or call.name.startswith("rename"))
    if (place := _OTHER_CHANGES.get(call.name)) and call.arguments[place[0]]:
        with contextlib.suppress(OSError):
            yield Access(call.path(*place), True, True, place[0])


def entry_of(path: str) -> str:
    """The real path of a folder's entry. If that is a symbolic link, it isn't followed."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


class PathResolver:
    """Remembers the routes to folders. Call `forget` whenever a link may have been made."""

    def __init__(self) -> None:
        self._folders = {"/": Route("/")}

    def forget(self) -> None:
        self._folders = {"/": Route("/")}

    def route(self, path: str, depth: int = 0) -> Route:
        folder, name = os.path.split(path)
        folder = folder if folder.strip("/") else "/"
        if (known := self._folders.get(folder)) is None:
            known = self._folders[folder] = self.route(folder, depth)
        if name in ("", "."):
            return known
        if name == "..":
            return Route(os.path.dirname(known.path), (*known.folders, known.path), known.links)
        real = os.path.join(known.path, name)
        if depth > _MAX_LINKS or real.startswith("/proc/") or not os.path.islink(real):
            return Route(real, known.folders, known.links)
        beyond = self.route(os.path.join(known.path, os.readlink(real)), depth + 1)
        return Route(beyond.path, known.folders, (*known.links, (real, beyond.path)))
