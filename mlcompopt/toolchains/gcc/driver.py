"""Asking GCC's driver what it is, and reading its commands."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Configuration, ForGcc
from mlcompopt.toolchains.gcc import catalogue
from mlcompopt.toolchains.invocation import Tool, arguments_of, program_of, tool_of

_ASKING_SECONDS = 60


def ask(*argv: str) -> str:
    """All that a compiler prints. It fails for an option that it lacks, which is an answer too."""
    try:
        done = subprocess.run(
            argv,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_ASKING_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"The build's compiler, {argv[0]}, can't be run: {error}") from error
    return os.fsdecode(done.stdout)


@functools.cache
def version_and_target(program: str) -> tuple[str, str]:
    banner = ask(program, "-v")
    version, target = re.search(r"gcc version (\S+)", banner), re.search(r"Target: (\S+)", banner)
    return f"gcc {version[1] if version else '?'}", target[1] if target else ""


def is_meant(gcc: ForGcc, argv: Sequence[str]) -> bool:
    """Whether the command is one of the GCC that a policy is for."""
    return tool_of(argv) is Tool.GCC and gcc.is_for(version_and_target(argv[0])[1])


def banner_of(*argv: str) -> str:
    """The first line of what GCC or clang says of its version."""
    return ask(*program_of(argv), "--version").partition("\n")[0]


def version_of(program: str) -> str:
    return version_and_target(program)[0]


def major_of(program: str) -> int:
    found = re.match(r"gcc (\d+)", version_of(program))
    return int(found[1]) if found else 0


def settings_in(argv: Sequence[str]) -> list[str]:
    """The words that decide which optimisations are on, with each param as one word."""
    words = ("=".join(each) if each[0] == "--param" else each[0] for each in arguments_of(argv))
    return [word for word in words if re.match(r"-O|-m|--param=|-f(?!plugin|dump|profile)", word)]


def names_in(commands: Iterable[Sequence[str]]) -> frozenset[str]:
    return frozenset(catalogue.name_of(word) for argv in commands for word in settings_in(argv))


def adapted(config: Configuration, made_with: str, program: str) -> tuple[Configuration, str]:
    """Less the options that this GCC lacks, with a warning if the policy was fitted to another."""
    if (version := version_of(program)) == made_with:
        return config, ""
    used = {*config.options, *(each for own in config.file_options.values() for each in own)}
    said = ask(program, *sorted(used), "-fsyntax-only", "-x", "c", os.devnull)
    errors = "\n".join(line.partition("; did you")[0] for line in said.splitlines())
    lacking = {each for each in used if re.search(f"error.*'{re.escape(each)}'", errors)}

    def kept(options: Sequence[str]) -> tuple[str, ...]:
        return tuple(option for option in options if option not in lacking)

    warning = f"The policy was made with {made_with}, and this is {version}. It may save less."
    warning += f" Left out: {' '.join(sorted(lacking))}." if lacking else ""
    own = {file: kept(options) for file, options in config.file_options.items()}
    # Passes are numbered anew in each version.
    return config._replace(
        options=kept(config.options), file_options=own, function_options={}
    ), warning if config.gcc and config.gcc.target else ""
