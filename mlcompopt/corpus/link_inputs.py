"""Copies all that a link reads into a corpus, and finds the build's own objects among it."""

import contextlib
import hashlib
import os
import re
import subprocess
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest
from mlcompopt.base.words import response_file_bytes, split_words
from mlcompopt.corpus.database import Entry, invocation_of
from mlcompopt.corpus.link_command import LinkCommand, output_of
from mlcompopt.toolchains.archive import archive_of, is_archive, read_archive

Slot = tuple[str, int | None]

_UNKNOWN = re.compile(r"error: unknown argument '([^'\n]+)'")
_MISSING = re.compile(r"error: ((?:cannot open|unable to find library|cannot find linker) .*)")
_DAMAGED = re.compile(r"error: ([^\n:]+\.(?:o|obj|a|so[.\d]*)(?:\([^\n]+?\))?)(?::\d+)?: (.*)")
_RUN_PATH = ("-rpath", "--rpath", "-R")


@dataclass(frozen=True)
class LinkInputs:
    """Each input is stored under its absolute path, less the first slash."""

    arguments: tuple[str, ...]
    names: tuple[str, ...]
    slots: dict[Entry, Slot]
    dropped: tuple[str, ...]
    """The linker's flags that lld doesn't know."""


def collect(
    command: LinkCommand, linker: Sequence[str], entries: Sequence[Entry], folder: Path
) -> LinkInputs:
    """Fills `folder`. Of a static library, only the members that the link takes get a slot."""
    arguments, dropped = list(command.arguments), list[str]()
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
        while True:
            trace, errors = _reproduce(linker, arguments, command.directory, Path(scratch))
            if not (unknown := [word for word in arguments if word in _UNKNOWN.findall(errors)]):
                break
            dropped += unknown
            arguments = [word for word in arguments if word not in unknown]
        # Lld stops at such a file, and what it lists of the other inputs is incomplete.
        if damaged := _DAMAGED.search(errors):
            raise UserError(
                f"The linker can't read {damaged[1]}: {damaged[2][:200]}. Build it again."
            )
        if (missing := _MISSING.search(errors)) or not Path(scratch, "link.tar").exists():
            raise UserError(
                f"The link can't be replayed: {missing[1] if missing else errors[:500].strip()}. "
                "Build the program first, and check the link's command and its folder."
            )
        names, response = _unpack(Path(scratch, "link.tar"), folder)
    # Lld can't read GCC's objects for LTO, and so can't tell which members it would need.
    taken = None if "undefined symbol" in errors else _taken(trace, command.directory)
    slots = dict(_slots(entries, names, taken, folder))
    words = [*_with_run_paths(response, arguments), "-L", command.directory.lstrip("/")]
    return LinkInputs(tuple(words), tuple(names), slots, tuple(dropped))


def _reproduce(
    linker: Sequence[str], arguments: Sequence[str], directory: str, scratch: Path
) -> tuple[str, str]:
    """The link may fail, as it does for an image that is too large, and yet list its inputs."""
    (scratch / "arguments").write_bytes(response_file_bytes(arguments))
    own = [f"--reproduce={scratch}/link.tar", "--trace", "--error-limit=0", "-o", f"{scratch}/out"]
    argv = [*linker, f"@{scratch}/arguments", *own]
    done = subprocess.run(argv, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True)
    return os.fsdecode(done.stdout), os.fsdecode(done.stderr)


def _unpack(tar: Path, folder: Path) -> tuple[list[str], list[str]]:
    names, response = [], []
    with tarfile.open(tar) as archive:
        for member in archive:
            name = os.path.normpath(member.name.partition("/")[2])
            if (file := archive.extractfile(member)) is None or name == "version.txt":
                continue
            if name == "response.txt":
                response = split_words(os.fsdecode(file.read()), response_file=True)
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file.read())
            if is_archive(folder / name, thin=True):  # Its members may lie anywhere.
                (folder / name).write_bytes(archive_of(read_archive(Path("/", name))))
            names.append(name)
    return names, response


def _with_run_paths(response: Sequence[str], original: Sequence[str]) -> Iterator[str]:
    """Lld rewrites run paths as if they were inputs, but they are part of the program."""
    words = iter(response)
    for word in words:
        if word in (*_RUN_PATH, "-o", "--error-limit"):
            next(words)
        elif word != "--trace" and not word.startswith(("--error-limit=", "--rpath=", "-rpath=")):
            yield word
    for before, word in zip(("", *original), original, strict=False):
        if before in _RUN_PATH:
            yield f"--rpath={word}"
        elif word.startswith(("--rpath=", "-rpath=")):
            yield word


def _taken(trace: str, directory: str) -> set[tuple[str, str]]:
    """The library and the name of each member that the link took."""
    members = (re.fullmatch(r"(.+?)\((.+)\)", line) for line in trace.splitlines())
    return {(os.path.realpath(os.path.join(directory, m[1])), m[2]) for m in members if m}


def _slots(
    entries: Sequence[Entry], names: Sequence[str], taken: set[tuple[str, str]] | None, folder: Path
) -> Iterator[tuple[Entry, Slot]]:
    """An object goes by its path. A library's member goes by its name and its content."""
    by_path: dict[str, Entry] = {}
    for entry in entries:
        with contextlib.suppress(UserError):
            invocation = invocation_of(entry)
            output = output_of(invocation.flags, invocation.directory, f"{Path(entry.file).stem}.o")
            by_path[os.path.realpath(output)] = entry
    by_name = defaultdict(list)
    for path in by_path:
        by_name[os.path.basename(path)].append(path)

    in_libraries = set()
    for name in (name for name in names if is_archive(folder / name)):
        library = os.path.realpath(f"/{name}")
        for number, member in enumerate(read_archive(folder / name)):
            paths = by_name.get(os.path.basename(member.name), [])
            digest = hashlib.sha256(member.content).digest() if paths else b""
            same = [path for path in paths if _digest(path) == digest]
            # Make deletes an object that it took for a step on the way.
            if not same and len(paths) == 1 and not os.path.exists(paths[0]):
                same = paths
            if same and is_archive(Path(library), thin=True):
                in_libraries.add(same[0])
            if same and (taken is None or (library, member.name) in taken):
                yield by_path[same[0]], (name, number)
    for name in names:
        if (path := os.path.realpath(f"/{name}")) in by_path and path not in in_libraries:
            yield by_path[path], (name, None)


def _digest(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return file_digest(path)
    return None
