"""Finds the command that links a program."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_text
from mlcompopt.base.words import expand_response_files, split_words
from mlcompopt.corpus.database import Invocation, parse_invocation
from mlcompopt.toolchains.driver import is_linker, planned_jobs
from mlcompopt.toolchains.invocation import arguments_of, output_in
from mlcompopt.toolchains.llvm.wheel import with_wheel
from mlcompopt.tracing.commands import Listed

_ASK = "Give the link itself with --link_command, or have the build watched: --build_command."


def given_link(command: str, directory: Path) -> Listed:
    try:
        invocation = parse_invocation(split_words(command), os.path.realpath(directory))
    except UserError as error:
        raise UserError(f"The link can't be replayed: {error}.") from error
    return _checked(invocation)


def link_of(program: Path, database_dir: Path) -> Listed:
    """Looks in the Ninja files or CMake's Makefiles of the build that made `program`."""
    wanted = os.path.realpath(program)
    for folder in dict.fromkeys([*Path(wanted).parents, database_dir.resolve()]):
        if not any((folder / name).is_file() for name in ("build.ninja", "CMakeCache.txt")):
            continue
        for directory, command in _commands(folder, os.path.basename(wanted)):
            if invocation := _linking(wanted, command, directory):
                return _checked(invocation)
        raise UserError(f"Nothing in the build in {folder} links {program}. {_ASK}")
    raise UserError(f"{program} is not in a CMake or Meson build folder. {_ASK}")


def _commands(build: Path, name: str) -> Iterator[tuple[str, str]]:
    """The build's commands that mention `name`, each with the folder that it runs in."""
    if not (build / "build.ninja").is_file():
        for script in sorted(build.rglob("CMakeFiles/*.dir/link.txt")):
            lines = read_text(script).splitlines()
            yield from ((str(script.parents[2]), line) for line in lines if name in line)
        return
    if not (ninja := shutil.which("ninja") or shutil.which("ninja-build")):
        raise UserError(f"Reading {build / 'build.ninja'} takes ninja. Install it. {_ASK}")
    # Ninja Multi-Config has a file for each configuration.
    for file in ("build.ninja", *sorted(path.name for path in build.glob("build-*.ninja"))):
        # With -x, the content of a response file stands in its place: Ninja deletes those.
        argv = [ninja, "-f", file, "-t", "compdb", "-x"]
        done = subprocess.run(argv, cwd=build, capture_output=True)
        if done.returncode:
            raise UserError(f"Ninja can't read {build}: {os.fsdecode(done.stderr).strip()}. {_ASK}")
        for edge in json.loads(os.fsdecode(done.stdout), strict=False):
            if name in edge["output"]:
                yield str(build), edge["command"]


def _linking(program: str, command: str, directory: str) -> Invocation | None:
    """The link may be any of several commands that `&&` joins."""
    with contextlib.suppress(UserError):
        groups = itertools.groupby(split_words(command), "&&".__eq__)
        for words in (list(group) for is_joint, group in groups if not is_joint):
            if words[0] == "cd":
                directory = os.path.normpath(os.path.join(directory, words[-1]))
                continue
            with contextlib.suppress(UserError):
                found = parse_invocation(words, directory)
                if output_of(found, "a.out") == program:
                    return found
    return None


def output_of(invocation: Invocation, default: str) -> str:
    """The real path of the file that a compiler or a linker writes."""
    named = [*filter(None, map(output_in, arguments_of(invocation.flags)))]
    return os.path.realpath(os.path.join(invocation.directory, named[-1] if named else default))


def _checked(invocation: Invocation) -> Listed:
    directory = invocation.directory
    try:
        argv = with_wheel([invocation.compiler, *invocation.flags])
        *others, link = planned_jobs(argv, directory, invocation.environment) or [[""]]
        arguments = expand_response_files(link[1:], directory)
    except UserError as error:
        raise UserError(
            f"The link can't be replayed: {error}. Build the program first, and check the link's "
            "command and its folder."
        ) from error
    if others or not is_linker(link[0]) or {"-r", "--relocatable"}.intersection(arguments):
        raise UserError(
            f"The link can't be replayed: {invocation.compiler} "
            + ("would compile as well" if others else "would not link a program")
            + ". Give a command that links object files into an executable or a shared library, "
            "or have the build watched: --build_command."
        )
    return Listed((*argv,), directory, output_of(invocation, "a.out"), dict(invocation.environment))
