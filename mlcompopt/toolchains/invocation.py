"""Which tool a command runs, and what it asks of it. The launcher reads this on every compile."""

import enum
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mlcompopt.toolchains.configuration import Kind, kind_of, needing_own_passes
from mlcompopt.toolchains.extra_flags import linker_words

# fmt: off
_STOPS_EARLY = frozenset({
    "-E", "-M", "-MM", "--preprocess", "--dependencies", "--user-dependencies", "-fsyntax-only",
    "--analyze", "-###", "--version", "--help", "-help", "-dumpversion", "-dumpmachine", "-cc1as",
})
_MAKES_NO_PROGRAM = frozenset({"-c", "-S", "-cc1", "--precompile", "-r"})
TAKES_VALUE = frozenset({
    "-o", "--output", "-MF", "-MT", "-MQ", "-MJ", "-D", "-U", "-I", "-L", "-l", "-B", "-x",
    "-include", "--include", "-imacros", "--imacros", "-isystem", "-iprefix", "-iwithprefix",
    "-mllvm", "-Xclang", "-Xlinker", "-Xassembler", "-Xpreprocessor", "-target", "--sysroot",
    "-isysroot", "-iquote", "-idirafter", "-include-pch", "-resource-dir", "--param", "--config",
    "-T", "-u", "-e", "-z", "-aux-info", "-wrapper", "-dumpbase", "-dumpbase-ext", "-dumpdir",
    "-specs", "--specs", "-Map", "--Map", "--script", "--out-implib", "-rpath", "-soname",
    "-target-feature", "-dwarf-debug-flags", "-record-command-line", "-main-file-name",
})
"""The word after one of these is its value, whatever it looks like."""
_SOURCES = (
    ".c", ".i", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".ii", ".ccm", ".cppm", ".cxxm", ".c++m",
    ".iim", ".pcm", ".m", ".mi", ".mm", ".mii", ".cu", ".hip", ".cl", ".ll", ".bc",
)
# fmt: on
FOR_TOOLS = re.compile(
    r"PATH|LANG|LC_\w+|TZ|SOURCE_DATE_EPOCH|ZERO_AR_DATE|C?PATH|\w+_INCLUDE_PATH|(LD_)?LIBRARY_PATH"
    r"|LD_RUN_PATH|GCC_EXEC_PREFIX|COMPILER_PATH|GNUTARGET|LDEMULATION|CCC_OVERRIDE_OPTIONS"
)
"""The variables that compilers and linkers read."""


class Tool(enum.StrEnum):
    GCC = "gcc"
    CLANG = "clang"
    LINKER = "linker"


_NAMES = {
    Tool.GCC: r"(.+-)?(gcc|[gc]\+\+)(-[\d.]+)?(\.br_real)?",
    Tool.CLANG: r"(.+-)?clang(\+\+)?(-[\d.]+)?",
    Tool.LINKER: r"(.+-)?(ld(\.(bfd|gold|lld))?|lld|mold)(-[\d.]+)?",
}


class Request(NamedTuple):
    """What a command asks of a compiler. A word that may be a source counts as one."""

    sources: tuple[str, ...] = ()
    """The inputs that it may run its inliner on."""
    objects: tuple[str, ...] = ()
    """The other inputs, if the command links."""
    kind: Kind = Kind.NO_LTO
    is_back_end: bool = False
    """Whether it is a compile of a distributed ThinLTO build."""
    languages: tuple[str, ...] = ()
    """For each source, what `-x` or the driver's mode says, or `none`."""
    links: bool = False
    needs_own_passes: bool = False
    """Whether it asks for something that only lld's own passes provide."""
    output: str = ""
    """What `-o` names."""

    @property
    def build(self) -> Kind | None:
        """The kind of build that it is part of. A link of bitcode without -flto doesn't say."""
        if self.is_back_end:
            return Kind.THIN
        return self.kind if self.sources or self.kind.has_lto else None

    def is_all_c(self) -> bool:
        from pathlib import Path

        from mlcompopt.toolchains.llvm.bitcode import C_LANGUAGES, C_SUFFIXES, is_c

        return all(
            name.endswith(C_SUFFIXES) or is_c(Path(name))
            if language in ("none", "ir")
            else language in C_LANGUAGES
            for name, language in zip(self.sources, self.languages, strict=True)
        )


def arguments_of(words: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Splits a driver's or a linker's words into flags, each with its value, and inputs."""
    rest = iter(words)
    for word in rest:
        value = next(rest, None) if word in TAKES_VALUE else None
        yield (word,) if value is None else (word, value)


def value_of(argument: Sequence[str], flag: str) -> str | None:
    """The value, if the argument is a short flag such as `-I`, in either of its spellings."""
    if argument[0] == flag:
        return argument[-1] if argument[1:] else None
    return argument[0].removeprefix(flag) if argument[0].startswith(flag) else None


def output_in(argument: Sequence[str]) -> str | None:
    if argument[0] == "--output":
        return argument[-1]
    is_other = argument[0].startswith(("-opt-", "-object", "-objc", "-oformat"))
    return None if is_other else value_of(argument, "-o")


def read(argv: Sequence[str], directory: str = ".") -> Request:
    found: dict[str, str] = {}
    others: list[str] = []
    language, output, is_back_end = "none", "", False
    words = expanded(argv[len(program_of(argv)) :], directory)
    is_cxx = "++" in os.path.basename(argv[0]) or "--driver-mode=g++" in words
    for argument in arguments_of(words):
        word = argument[0]
        if word in _STOPS_EARLY:
            return Request()
        output = output_in(argument) or output
        language = value_of(argument, "-x") or language
        is_back_end |= word.startswith("-fthinlto-index=")
        if word.startswith("@"):
            found[word] = "none"
        elif word == "-" or not word.startswith("-"):
            if language == "none" and word.lower().endswith(_SOURCES):
                found[word] = "c++" if is_cxx and word.endswith((".c", ".i")) else language
            elif language == "none":
                others.append(word)
            elif not language.startswith("assembler"):
                found[word] = language
    if is_back_end and not found:
        found = dict.fromkeys(others, "none")
    links = bool(found or others) and _MAKES_NO_PROGRAM.isdisjoint(words)
    return Request(
        sources=tuple(found),
        objects=tuple(others) if links else (),
        kind=kind_of(words),
        is_back_end=is_back_end,
        languages=tuple(found.values()),
        links=links,
        needs_own_passes=links and bool(needing_own_passes(words)),
        output=output,
    )


def program_of(argv: Sequence[str]) -> Sequence[str]:
    """The words that start the tool. Those of the ziglang wheel take two, as in `zig clang`."""
    return argv[: 2 if tuple(argv[1:2]) in (("clang",), ("ld.lld",)) else 1]


def link_inputs(link: Sequence[str], directory: str = ".") -> Iterator[str]:
    """The files among a linker's or a driver's words, and the static libraries that `-l` names."""
    folders, libraries = [], []
    for argument in arguments_of(linker_words(link[1:])):
        if folder := value_of(argument, "-L"):
            folders.append(os.path.join(directory, folder))
        elif name := value_of(argument, "-l"):
            libraries.append(name[1:] if name.startswith(":") else f"lib{name}.a")
        elif not argument[0].startswith("-"):
            yield os.path.join(directory, argument[0])
    for name in libraries:
        paths = (os.path.join(folder, name) for folder in folders)
        if path := next(filter(os.path.isfile, paths), None):
            yield path


def real_name(program: str) -> str:
    """The name of the file that `program` runs, past PATH and symbolic links."""
    places = [""] if os.sep in program else os.get_exec_path()
    for path in (os.path.join(place, program) for place in places):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.basename(os.path.realpath(path))
    return ""


def tool_of(argv: Sequence[str]) -> Tool | None:
    """Goes by the program's real name, such as `x86_64-linux-gnu-g++-12` for `c++`."""
    name = real_name(argv[0])
    if name == "zig":
        name = argv[1] if argv[1:] else ""
    return next((tool for tool, names in _NAMES.items() if re.fullmatch(names, name)), None)


def expanded(arguments: Sequence[str], directory: str = ".") -> Sequence[str]:
    """Reads response files. If one can't be read, they all stay as `@NAME`."""
    if not any(word.startswith("@") for word in arguments):
        return arguments
    from mlcompopt.base.errors import UserError
    from mlcompopt.base.words import expand_response_files

    try:
        return expand_response_files(arguments, directory)
    except UserError:
        return arguments
