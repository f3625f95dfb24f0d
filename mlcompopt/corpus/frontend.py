"""Turns one compile of a user's build into bitcode and the command that finishes it.

The `-cc1` line that the build's flags mean is run once, with the optimiser off. What is left of it
without the preprocessor's flags is the module's command.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import PRIVATE, write_atomically
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.command import FlagEdits, Option, action_for
from mlcompopt.corpus.database import Entry, Invocation, invocation_of
from mlcompopt.corpus.planning import Translator, words_of
from mlcompopt.corpus.runner import Runner
from mlcompopt.toolchains.configuration import Kind, kind_of
from mlcompopt.toolchains.faults import retry
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.process import Spawner

_NO_EDITS = FlagEdits()
_FRONT_END_ONLY = re.compile(
    r"-([DUIFW]|include|imacros|isys|iquote|idirafter|iframework|ivfsoverlay|internal-|c-isystem"
    r"|cxx-isystem|resource-dir|fmodule-(file|map-file)|fprebuilt-module-path)"
)
# The back end reads these files, and will run in another folder.
_PATH_VALUED = (
    *("-fprofile-instrument-use-path", "-fprofile-sample-use", "-fprofile-remapping-file"),
    *("-fmemory-profile-use", "-fprofile-list", "-fsanitize-ignorelist", "-fpass-plugin"),
)


@dataclass(frozen=True)
class Extracted:
    """A module's `-cc1` line, and what became of the build's flags that this clang refuses."""

    command: tuple[str, ...]
    dropped_flags: tuple[str, ...]
    translated_flags: tuple[tuple[str, str], ...]
    """Each as the build has it, and as clang got it."""
    sources: tuple[str, ...]
    """The absolute paths of the source and of the headers that it read, less the system's."""


class FrontEnd:
    """Compiles entries to bitcode with one clang.

    `edits` apply to the build's driver flags, and `level` replaces its `-O` flag.
    """

    def __init__(self, toolchain: Clang, level: str | None, edits: FlagEdits = _NO_EDITS) -> None:
        self._toolchain = toolchain
        self._planner = Translator(toolchain, level, edits)

    def write(self, entry: Entry, stem: Path, spawn: Spawner) -> Extracted:
        """Writes a module's two files, or neither. It raises as `compile` does."""
        bitcode = Path(f"{stem}.bc")
        try:
            extracted = self.compile(entry, bitcode, spawn)
        except UserError:
            bitcode.unlink(missing_ok=True)
            raise
        bitcode.chmod(PRIVATE)
        kind = kind_of(invocation_of(entry).flags)
        words = [*extracted.command, *([f"-flto={kind}"] if kind.has_lto else [])]
        text = b"".join(os.fsencode(word) + b"\0" for word in words)
        write_atomically(Path(f"{stem}.cmd"), text, PRIVATE)
        return extracted

    def translated(self, entry: Entry, output: str, spawn: Spawner) -> tuple[list[str], Extracted]:
        """The command by which this clang makes `output` as the entry's own compiler would.

        That is never for LTO, since GCC's link can't read clang's bitcode.
        """
        invocation = invocation_of(entry)
        with scratch_folder() as scratch:
            plan = self._planner.plan(entry.file, Runner(invocation, scratch, spawn))
        words = words_of(_headers_as_text(plan.job.options, entry, invocation.directory))
        action = action_for(Kind.NO_LTO)
        argv = [*self._toolchain.clang, "-cc1", *action, *words, "-o", output]
        argv += ["-x", plan.job.language, plan.job.source]
        return argv, Extracted(tuple(argv), plan.dropped_flags, plan.translated_flags, ())

    def compile(self, entry: Entry, bitcode: Path, spawn: Spawner) -> Extracted:
        """Writes `bitcode`, or raises a `UserError` that says why the entry is skipped.

        A `MachineError` says nothing of the entry: the machine kept failing.
        """
        if entry.file.endswith((".s", ".S", ".sx", ".asm", ".nasm")):
            raise UserError("it is assembly")
        if not os.path.isfile(entry.file):
            raise UserError("the file is missing; if the build generates it, build first")
        invocation = invocation_of(entry)
        if not os.path.isdir(invocation.directory):
            raise UserError(f"its folder {invocation.directory} is missing; build first")
        return retry(lambda: self._compile(entry, invocation, bitcode, spawn))

    def _compile(
        self, entry: Entry, invocation: Invocation, bitcode: Path, spawn: Spawner
    ) -> Extracted:
        directory = invocation.directory
        with scratch_folder() as scratch:
            runner = Runner(invocation, scratch, spawn)
            plan = self._planner.plan(entry.file, runner)
            kept = list(_headers_as_text(plan.job.options, entry, directory))
            argv = [*self._toolchain.clang, "-cc1", *words_of(kept)]
            if "-fmodules" in argv:
                argv.append(f"-fmodules-cache-path={scratch}")
            # The order of use lists breaks the optimiser's ties, so sizes depend on it.
            argv += ["-emit-llvm-bc", "-emit-llvm-uselists", "-disable-llvm-passes"]
            argv += ["-dependency-file", f"{scratch}/read", "-MT", "module"]
            runner.run([*argv, "-o", str(bitcode), "-x", plan.job.language, plan.job.source])
            sources = _sources(Path(scratch, "read"), entry.file, directory)
        command = ("-cc1", "-emit-obj", *_back_end_flags(kept, directory), "-x", plan.job.language)
        return Extracted(command, plan.dropped_flags, plan.translated_flags, sources)


def _sources(rule: Path, source: str, directory: str) -> tuple[str, ...]:
    """Reads a rule in Make's syntax. There is none for a source that is already preprocessed."""
    text = os.fsdecode(rule.read_bytes()) if rule.exists() else ""
    words = re.findall(r"(?:\\[ #]|\S)+", text.replace("\\\n", " "))[1:]
    names = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
    paths = (os.path.realpath(os.path.join(directory, name)) for name in names)
    return tuple(dict.fromkeys([source, *filter(os.path.isfile, paths)]))


def _headers_as_text(given: Sequence[Option], entry: Entry, directory: str) -> Iterator[Option]:
    """Reads headers in place of precompiled ones, which only their own compiler and level read."""
    folders = ["", *(option.words[-1] for option in given if option.name == "-I")]
    for option in given:
        header = None
        if option.name == "-include-pch":
            header = _header(re.sub(r"\.[pg]ch$", "", option.words[-1]), [""], entry, directory)
            if header == option.words[-1]:  # Its name tells of no header.
                header = None
        elif option.name == "-include":
            header = _header(option.words[-1], folders, entry, directory)
        include = Option(("-include", header)) if header else option
        if include == option or include not in given:
            yield include


def _header(name: str, folders: Sequence[str], entry: Entry, directory: str) -> str | None:
    """Meson names a header that is only found precompiled. Another entry tells its true place."""
    paths = [os.path.join(directory, folder, name) for folder in folders]
    if any(map(os.path.isfile, paths)):
        return name
    origins = (entry.precompiled.get(os.path.realpath(path)) for path in paths)
    return next(filter(None, origins), None)


def _back_end_flags(kept: Sequence[Option], directory: str) -> Iterator[str]:
    for option in kept:
        if option.name in _PATH_VALUED:
            path = os.path.join(directory, option.flag.partition("=")[2])
            yield from option.with_value(path).words
        elif not _FRONT_END_ONLY.match(option.words[0]):
            yield from option.words
