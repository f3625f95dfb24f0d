"""Finds the command that links a program, and what it asks of the linker."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_text
from mlcompopt.base.words import expand_response_files, split_words
from mlcompopt.corpus.database import Invocation, parse_invocation
from mlcompopt.toolchains.driver import is_linker, is_lld, planned_jobs
from mlcompopt.toolchains.llvm.wheel import with_wheel

# These write other files, hide the symbols that sizes are read from, or are ours to set.
# fmt: off
_LEFT_OUT = frozenset({
    "s", "strip-all", "x", "discard-all", "M", "print-map", "cref", "t", "trace", "v", "verbose",
    "print-memory-usage", "print-gc-sections", "print-icf-sections", "fatal-warnings",
    "save-temps", "time-trace",
})
_LEFT_OUT_WITH_VALUE = frozenset({
    "o", "output", "Map", "dependency-file", "why-extract", "print-archive-stats", "reproduce",
    "out-implib", "oformat", "plugin", "threads", "thinlto-jobs", "thinlto-cache-dir",
    "lto-obj-path", "retain-symbols-file", "opt-remarks-filename", "opt-remarks-passes",
    "load-pass-plugin",
})
# fmt: on
_GCC_PLUGIN = ("-fresolution=", "-pass-through=", "/", "jobs=", "dwo_dir=", "opt-remarks-")
_ASK = "Give the link itself with --link_command, or have the build watched: --build_command."


@dataclass(frozen=True)
class LinkCommand:
    """A link of the user's build, as its linker gets it."""

    directory: str
    output: Path
    arguments: tuple[str, ...]
    uses_lld: bool

    @classmethod
    def parse(cls, command: str, directory: Path) -> "LinkCommand":
        try:
            invocation = parse_invocation(split_words(command), os.path.realpath(directory))
        except UserError as error:
            raise UserError(f"The link can't be replayed: {error}.") from error
        return _of(invocation)

    @classmethod
    def find(cls, program: Path, database_dir: Path) -> "LinkCommand":
        """Looks in the Ninja files or CMake's Makefiles of the build that made `program`."""
        wanted = os.path.realpath(program)
        for folder in dict.fromkeys([*Path(wanted).parents, database_dir.resolve()]):
            if not any((folder / name).is_file() for name in ("build.ninja", "CMakeCache.txt")):
                continue
            for directory, command in _commands(folder, os.path.basename(wanted)):
                if invocation := _linking(wanted, command, directory):
                    return _of(invocation)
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
                if os.path.realpath(output_of(found.flags, found.directory, "a.out")) == program:
                    return found
    return None


def output_of(flags: Sequence[str], directory: str, default: str) -> str:
    """The file that a compiler or a linker with these flags writes."""
    name = default
    for before, word in zip(("", *flags), flags, strict=False):
        if before in ("-o", "--output"):
            name = word
        elif word.startswith("-o") and "." in word and "=" not in word:
            name = word[2:]
    return os.path.normpath(os.path.join(directory, name))


def _of(invocation: Invocation) -> LinkCommand:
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
    uses_lld = is_lld(link[0]) or "-fuse-ld=lld" in arguments
    output = Path(output_of(arguments, directory, "a.out"))
    return LinkCommand(directory, output, tuple(_replayable(arguments)), uses_lld)


def _replayable(arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        name, joined, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            yield word
        elif word == "-mllvm":
            yield from (word, next(words, ""))
        elif name in _LEFT_OUT_WITH_VALUE:
            if not joined:
                next(words, None)
        elif name == "plugin-opt" and value.startswith(_GCC_PLUGIN):
            continue
        elif name not in _LEFT_OUT and not word.startswith(("-flto", "-fno-lto", "-fuse-ld")):
            yield word
