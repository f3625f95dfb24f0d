"""The fingerprint of a clang's compile, and the mark by which its bitcode tells the link of
that.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mlcompopt.toolchains import invocation, scripts

_MAIN = 'make_scratch; fingerprint_of "$@" && printf %s "$fingerprint"'


def fingerprint(
    argv: Sequence[str], source: str, directory: str, environment: Mapping[str, str] | None = None
) -> str:
    """Of one of the command's sources. Empty if that can't be preprocessed."""
    program = os.fsdecode(scripts.script("clang_fingerprint.sh")) + _MAIN
    words = invocation.expanded(argv, directory)
    done = subprocess.run(
        ["/bin/sh", "-c", program, "sh", source, *words],
        cwd=directory,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return "" if done.returncode else done.stdout.decode()


def add_mark(path: str, digest: str) -> None:
    """It is a block of a sort that LLVM skips. The exports' script writes the same."""
    with open(path, "r+b") as file:
        if file.read(4) == b"BC\xc0\xde":
            file.seek(0, os.SEEK_END)
            file.write(b"\x91\x09\0\0\x10\0\0\0" + f"{scripts.MARK}{digest}".encode().ljust(64))


def marks_in(paths: Iterable[str]) -> set[str]:
    """The fingerprints that these objects and libraries carry."""
    contents = (Path(path).read_bytes() for path in paths if os.path.isfile(path))
    pattern = re.compile(rf"{scripts.MARK}(\d+-\d+)".encode())
    return {found.decode() for content in contents for found in pattern.findall(content)}
