"""Folders that only their owner can read: for scratch work, and for what is kept between runs."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

_SPECIAL_TO_TOOLS = re.compile(r"[,%=:]")
"""GCC splits `-wrapper` at commas, ld expands `%` in `-Map`, and a prefix map ends at `=`."""
_UNUSED_SECONDS = 7 * 24 * 3600


def temporary_root() -> str:
    """`TMPDIR`, unless a compiler or a linker would misread a path in it."""
    folder = os.path.realpath(tempfile.gettempdir())
    return "/tmp" if _SPECIAL_TO_TOOLS.search(folder) else folder


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mlcompopt-", dir=temporary_root()) as name:
        yield Path(name)


def cache_folder() -> Path:
    """The user's own folder for what can be made again. It may not exist yet."""
    given = os.environ.get("XDG_CACHE_HOME", "")
    return Path(given if os.path.isabs(given) else os.path.expanduser("~/.cache"), "mlcompopt")


def working_cache(name: str) -> Path:
    """Makes a folder in the cache, or among the temporary files if tools can't use the cache."""
    if not _SPECIAL_TO_TOOLS.search(str(folder := cache_folder() / name)):
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder
    folder = Path(temporary_root(), f"mlcompopt-{os.getuid()}-{name}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(0, "It belongs to another user", str(folder))
    return folder


@contextlib.contextmanager
def locked_tree(folder: str, announce: Callable[[str], object]) -> Iterator[list[int]]:
    """Waits until no other run builds in this folder, above it or below it. Writes no file.

    Yields the descriptors that hold the lock.
    """
    with contextlib.ExitStack() as stack:
        descriptors = []
        for each in (*reversed(Path(folder).parents), Path(folder)):
            mode = fcntl.LOCK_EX if each == Path(folder) else fcntl.LOCK_SH
            with contextlib.suppress(OSError):  # It can't be read, or its file system has no locks.
                descriptors.append(descriptor := os.open(each, os.O_RDONLY))
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                except BlockingIOError:
                    announce(f"Another run is building in {each}. Waiting for it.")
                    fcntl.flock(descriptor, mode)
        yield descriptors


@contextlib.contextmanager
def held_lock(name: str) -> Iterator[None]:
    """Waits until no other thread or run of this user holds that name. The empty one is free."""
    with contextlib.ExitStack() as stack:
        if name:
            fcntl.flock(
                stack.enter_context((working_cache("locks") / name).open("a")), fcntl.LOCK_EX
            )
        yield


def stored_by_content(parent: Path, files: Mapping[str, bytes]) -> str:
    """A folder in `parent` that holds just these. A new one clears out those long unused."""
    folder = parent / hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()[:24]
    try:
        os.utime(folder)
    except FileNotFoundError:
        partial = Path(tempfile.mkdtemp(dir=parent))
        for name, content in files.items():
            (partial / name).write_bytes(content)
        try:
            partial.rename(folder)
        except OSError:  # Another compile has just made it.
            shutil.rmtree(partial)
        for each in parent.glob(f"{folder.name[0]}*/"):
            with contextlib.suppress(OSError):
                if time.time() - each.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(each)
    return str(folder)
