"""The demo's corpus: the C++ runtime libraries whose sources come in the ziglang wheel."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import cache_folder
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.extract import extract
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.reader import open_corpus
from mlcompopt.corpus.writer import write_subset
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.wheel import wheel_dir

_SOURCES = ("libcxx/src", "libcxxabi/src", "libunwind/src")
# For other systems, or other builds of these libraries.
_LEFT_OUT = ("support/", "pstl/", "Unwind-", "cxa_noexception")
# The wheel's own headers only, so the corpus is the same on every machine.
_HEADERS = (
    *("libcxx/include", "libcxxabi/include", "include", "libc/include/x86_64-linux-musl"),
    *("libc/include/generic-musl", "libc/include/x86-linux-any", "libc/include/any-linux-any"),
    *("libunwind/include", "libcxx/src", "libcxx/libc"),
)
# What libc++ would otherwise take from a generated __config_site.
_LIBCXX_SETTINGS = (
    *("ABI_VERSION=1", "ABI_NAMESPACE=__1", "HAS_THREADS", "HAS_MONOTONIC_CLOCK", "HAS_TERMINAL"),
    *("HAS_MUSL_LIBC", "HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0", "HAS_FILESYSTEM", "HAS_UNICODE"),
    *("HAS_RANDOM_DEVICE", "HAS_LOCALIZATION", "HAS_WIDE_CHARACTERS", "HAS_TIME_ZONE_DATABASE"),
    *("PSTL_BACKEND_SERIAL", "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE", "BUILDING_LIBRARY"),
    "ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
)
_FLAGS = (
    *("--target=x86_64-linux-musl", "-Oz", "-std=c++23", "-nostdinc", "-DNDEBUG"),
    *("-DLIBCXX_BUILDING_LIBCXXABI", "-D_LIBCXXABI_BUILDING_LIBRARY", "-DLIBC_NAMESPACE=__libc"),
    "-D_LIBUNWIND_IS_NATIVE_ONLY",
    *(f"-D_LIBCPP_{setting}" for setting in _LIBCXX_SETTINGS),
    *(f"-isystem{folder}" for folder in _HEADERS),
)


def demo_corpora(toolchain: Clang, progress: Progress | None = None) -> tuple[Path, Path]:
    """Returns a corpus to train on and one to hold out, and builds them unless they are cached."""
    entries = list(_entries(wheel_dir() / "lib"))
    recipe = repr((toolchain.identity, version("ziglang"), [entry.command for entry in entries]))
    folder = cache_folder() / f"demo-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    train, held_out = folder / "train", folder / "held-out"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("a")
    except OSError as error:
        raise UserError(
            f"Can't write to {folder.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder where the demo may keep its corpus."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel lets go of it if we are killed.
        if not (_is_whole(train) and _is_whole(held_out)):
            shutil.rmtree(folder, ignore_errors=True)
            result = extract(entries, folder / "all", toolchain, progress=progress)
            # An older compiler may reject a few sources. Any other failure, such as a full
            # disk, must not be cached as a smaller corpus.
            mishaps = [s for s in result.skipped if not re.search(r":\d+:\d+: ", s.reason)]
            if mishaps or len(result.skipped) > len(entries) // 4:
                first = (mishaps or result.skipped)[0]
                raise UserError(
                    f"{toolchain} can't compile the demo's sources: {first.file}: {first.reason}\n"
                    "Check that the disk has space, and use --clang_path=wheel."
                )
            whole = open_corpus(folder / "all")
            modules = sorted(whole.modules, key=lambda module: module.name)
            write_subset(whole, [m for n, m in enumerate(modules) if n % 4], train)
            write_subset(whole, modules[::4], held_out)
            shutil.rmtree(folder / "all")
    return train, held_out


def _entries(library: Path) -> Iterator[Entry]:
    for folder in _SOURCES:
        for path in sorted((library / folder).rglob("*.cpp")):
            name = str(path.relative_to(library))
            if not any(part in name for part in _LEFT_OUT):
                yield Entry(str(library), os.path.realpath(path), ("c++", *_FLAGS, name))


def _is_whole(path: Path) -> bool:
    """False too if a cache cleaner or a power cut has taken a file's content."""
    try:
        return all(f.stat().st_size for m in open_corpus(path).modules for f in m.files)
    except (UserError, OSError):
        return False
