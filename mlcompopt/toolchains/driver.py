"""Asks a compiler's driver, clang's or GCC's, what it would run for a link."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import split_words
from mlcompopt.toolchains.invocation import program_of

_LINKER = re.compile(r"(.+-)?(ld|ld\.\w+|lld|mold|collect2)(-[\d.]+)?")


def is_linker(program: str) -> bool:
    return _LINKER.fullmatch(os.path.basename(program)) is not None


def is_lld(program: str) -> bool:
    return any("lld" in os.path.basename(path) for path in (program, os.path.realpath(program)))


def planned_jobs(
    argv: Sequence[str], directory: str = ".", environment: Mapping[str, str] | None = None
) -> list[list[str]]:
    """The commands that `argv` stands for. A linker's own command stands for itself."""
    if is_linker(program_of(argv)[-1]):
        return [list(argv)]
    try:
        done = subprocess.run(
            [*argv, "-###"],
            cwd=directory,
            env={**os.environ, **(environment or {}), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise UserError(f"{argv[0]} can't be run in {directory}: {error.strerror}") from error
    lines = os.fsdecode(done.stderr).splitlines()
    if errors := [line for line in lines if "error: " in line and not line.startswith(" ")]:
        raise UserError(errors[0][:500])
    jobs = (line for line in lines if line.startswith(" ") and not line.startswith(" ("))
    return [words for line in jobs if (words := split_words(line))]
