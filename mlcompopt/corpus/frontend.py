"""Turns one compile of a user's build into bitcode and the command that finishes it.

Clang's driver says (`-###`) which `-cc1` line the build's flags mean. That line is run once, with
its outputs taken out and the optimiser off. What is left of it without the preprocessor's flags
is the module's command.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.corpus.command import OURS_TO_SET, FlagEdits, Option, options
from mlcompopt.corpus.database import Entry, Invocation, invocation_of
from mlcompopt.errors import UserError
from mlcompopt.llvm import Toolchain
from mlcompopt.llvm.process import Spawner

_NO_EDITS = FlagEdits()
_LANGUAGES = ("c", "c++", "objective-c", "objective-c++", "cpp-output", "c++-cpp-output")
# These split a compile into several jobs, or put off its code generation until the link.
_NOT_ONE_STEP = re.compile(
    r"-flto(=.*)?|-f(whole-program-vtables|virtual-function-elimination|fat-lto-objects)"
    r"|--?save-temps(=.*)?|-fembed-bitcode.*|-fno-integrated-as|-no-integrated-(as|cpp)"
    r"|-emit-llvm|-S|-v"
)
_REFUSED_FLAG = re.compile(
    r"error: (?:(?:unknown argument:?|unsupported option) '(?P<flag>-[^\n']*)'"
    r"|unsupported argument '(?P<value>[^\n']*)' to option '(?P<option>-[^\n']*)')"
)
_JOB = re.compile(r'^(?: "(?:[^"\\]|\\.)*+")++$', re.S | re.M)
_JOB_WORD = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.S)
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
    """Compiles entries to bitcode with one clang. `level` replaces the build's `-O` flag."""

    def __init__(
        self, toolchain: Toolchain, level: str | None, edits: FlagEdits = _NO_EDITS
    ) -> None:
        self._edits = edits
        self._toolchain = toolchain
        self._level = (level,) if level else ()
        self._header_flags: dict[tuple[str, ...], list[str]] = {}

    def compile(self, entry: Entry, bitcode: Path, spawn: Spawner) -> Extracted:
        """Writes `bitcode`, or raises a `UserError` that says why the entry is skipped."""
        if entry.file.endswith((".s", ".S", ".sx", ".asm", ".nasm")):
            raise UserError("it is assembly")
        if not os.path.isfile(entry.file):
            raise UserError("the file is missing; if the build generates it, build first")
        job, dropped = self._plan(entry, spawn)
        language, source = job[-2:]
        if language.startswith("assembler"):
            raise UserError("it is assembly")
        if language.endswith("header"):
            raise UserError("it is a precompiled header")
        if language not in _LANGUAGES:
            raise UserError("it is not C or C++")
        if "-emit-obj" not in job:
            raise UserError("its command makes no object file")

        kept = list(_headers_as_text(job[1:-3], entry.directory))
        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
            argv = [*self._toolchain.clang, "-cc1", *(w for option in kept for w in option.words)]
            if "-fmodules" in job:
                argv.append(f"-fmodules-cache-path={scratch}")
            # The order of use lists breaks the optimiser's ties, so sizes depend on it.
            argv += ["-emit-llvm-bc", "-emit-llvm-uselists", "-disable-llvm-passes"]
            argv += ["-dependency-file", f"{scratch}/read", "-MT", "module"]
            argv += ["-o", str(bitcode), "-x", language, source]
            status, output = _run(argv, entry.directory, spawn)
            if status:
                raise UserError(_first_error(status, output))
            sources = _sources(Path(scratch, "read"), entry)
        command = ("-cc1", "-emit-obj", *_back_end_flags(kept, entry.directory))
        return Extracted(command, dropped, (), sources)

    def _plan(self, entry: Entry, spawn: Spawner) -> tuple[list[str], tuple[str, ...]]:
        """The entry's `-cc1` line, which ends in `-x LANGUAGE SOURCE`, and the flags left out."""
        invocation = invocation_of(entry)
        start = [*self._toolchain.driver, f"--driver-mode={'g++' if invocation.is_cxx else 'gcc'}"]
        if invocation.target:
            start.append(f"--target={invocation.target}")
            start += self._cross_headers(invocation, entry, spawn)
        flags = [w for o in self._edits.apply(_grouped(invocation.flags, entry)) for w in o.words]
        flags = list(_one_step(flags))
        # Warnings differ between compilers, and some of clang's are errors by default.
        end = [*self._level, "-c", "-###", "-w", "-Wno-everything", "-fno-color-diagnostics"]
        dropped: list[str] = []
        while True:
            status, output = _run([*start, *flags, *end], entry.directory, spawn)
            refused = {
                match["flag"] or match["option"] + match["value"]
                for match in _REFUSED_FLAG.finditer(output)
            }
            unknown = [f for f in flags if f in refused or f"{f.partition('=')[0]}=" in refused]
            if not unknown:
                break
            dropped += unknown
            flags = [flag for flag in flags if flag not in unknown]
        if status:
            raise UserError(_first_error(status, output))
        for line in _JOB.findall(output):
            words = [re.sub(r"(?s)\\(.)", r"\1", word) for word in _JOB_WORD.findall(line)]
            if "-cc1as" in words[:3]:
                raise UserError("it is assembly")
            source = os.path.realpath(os.path.join(entry.directory, words[-1]))
            if "-cc1" in words[:3] and words[-3] == "-x" and source == entry.file:
                return words[words.index("-cc1") :], tuple(dropped)
        raise UserError("its command doesn't compile it as C or C++")

    def _cross_headers(self, invocation: Invocation, entry: Entry, spawn: Spawner) -> list[str]:
        """Asks a cross GCC where its libraries' headers are, which clang seldom can guess."""
        if not invocation.is_gcc or "-nostdinc" in invocation.flags:
            return []
        is_cxx = invocation.is_cxx or not entry.file.endswith(".c")
        question = (
            invocation.compiler,
            *(
                word
                for before, word in zip(("", *invocation.flags), invocation.flags, strict=False)
                if word.startswith(("-m", "--sysroot", "--specs=", "-specs=", "-nostdinc++"))
                or before == "--sysroot"
            ),
            *("-E", "-v", "-x", "c++" if is_cxx else "c", os.devnull),
        )
        if question not in self._header_flags:
            try:
                _, output = _run(question, entry.directory, spawn)
            except UserError:  # Not installed here. Clang's own search may still do.
                output = ""
            listing = output.partition("<...> search starts here:\n")[2].partition("\nEnd of")[0]
            found = ["-nostdlibinc"] if listing else []
            for line in listing.splitlines():
                folder = os.path.realpath(line.strip())
                # Clang brings its own stddef.h and intrinsics.
                if not re.search(r"/gcc(-cross)?/[^/]+/[^/]+/include(-fixed)?$", folder):
                    found += ["-isystem" if "/c++/" in f"{folder}/" else "-idirafter", folder]
            self._header_flags[question] = found
        return self._header_flags[question]


def _grouped(flags: Sequence[str], entry: Entry) -> Iterator[Option]:
    """The source stands alone, so that deleting the flag before it doesn't take it too."""
    for option in options(flags):
        paths = [os.path.realpath(os.path.join(entry.directory, word)) for word in option.words]
        at = paths.index(entry.file) if entry.file in paths else 0
        yield from (Option(words) for words in (option.words[:at], option.words[at:]) if words)


def _sources(rule: Path, entry: Entry) -> tuple[str, ...]:
    """Reads a rule in Make's syntax. There is none for a source that is already preprocessed."""
    text = os.fsdecode(rule.read_bytes()) if rule.exists() else ""
    words = re.findall(r"(?:\\[ #]|\S)+", text.replace("\\\n", " "))[1:]
    names = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
    paths = (os.path.realpath(os.path.join(entry.directory, name)) for name in names)
    return tuple(dict.fromkeys([entry.file, *filter(os.path.isfile, paths)]))


def _one_step(flags: Sequence[str]) -> Iterator[str]:
    """The flags without the output, and without those that make a compile more than one job."""
    words = iter(flags)
    for word in words:
        if word == "-o":
            next(words, None)
        elif word in ("-Xclang", "-mllvm", "-Xassembler", "-Xlinker"):
            yield from (word, next(words, ""))
        elif not _NOT_ONE_STEP.fullmatch(word):
            yield word


def _headers_as_text(arguments: Sequence[str], directory: str) -> Iterator[Option]:
    """Drops the outputs, and precompiled headers, which only their own compiler and level read."""
    for option in options(arguments):
        if option.name == "-include-pch":
            header = re.sub(r"\.[pg]ch$", "", option.words[-1])
            if header == option.words[-1] or not os.path.isfile(os.path.join(directory, header)):
                yield option
            elif header not in arguments:
                yield Option(("-include", header))
        elif option.name not in OURS_TO_SET:
            yield option


def _back_end_flags(kept: Sequence[Option], directory: str) -> Iterator[str]:
    for option in kept:
        if option.name in _PATH_VALUED:
            path = os.path.join(directory, option.flag.partition("=")[2])
            yield from option.with_value(path).words
        elif not _FRONT_END_ONLY.match(option.words[0]):
            yield from option.words


def _run(argv: Sequence[str], directory: str, spawn: Spawner) -> tuple[int, str]:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    try:
        with spawn(argv, cwd=directory, env={**os.environ, "LC_ALL": "C"}, **streams) as process:
            _, output = process.communicate()
            return process.returncode, os.fsdecode(output)
    except OSError as error:
        raise UserError(f"{argv[0]} can't be run in {directory}: {error.strerror}") from error


def _first_error(status: int, output: str) -> str:
    errors = (line.strip() for line in output.splitlines() if "error: " in line)
    return next(errors, f"clang ended with status {status}")[:500]
