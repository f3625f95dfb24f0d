"""Which tool a command runs, and what it asks of it. The launcher reads this on every compile."""

import enum
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from mlcompopt.toolchains.tuning import Kind, kind_of, needing_own_passes

# fmt: off
_STOPS_EARLY = frozenset({
    "-E", "-M", "-MM", "--preprocess", "--dependencies", "--user-dependencies", "-fsyntax-only",
    "--analyze", "-###", "--version", "--help", "-help", "-dumpversion", "-dumpmachine", "-cc1as",
})
_MAKES_NO_PROGRAM = frozenset({"-c", "-S", "-cc1", "--precompile", "-r"})
# The word after one of these is neither an input nor an option of the driver.
_TAKES_VALUE = frozenset({
    "-o", "-MF", "-MT", "-MQ", "-MJ", "-D", "-U", "-I", "-L", "-include", "-imacros", "-isystem",
    "-mllvm", "-Xclang", "-Xlinker", "-Xassembler", "-Xpreprocessor", "-target", "--sysroot",
    "-isysroot", "-iquote", "-idirafter", "-include-pch", "-resource-dir", "--param", "--config",
    "-T", "-u", "-e", "-z", "-aux-info", "-wrapper", "-dumpbase", "-dumpbase-ext", "-dumpdir",
})
_SOURCES = (
    ".c", ".i", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".ii", ".ccm", ".cppm", ".cxxm", ".c++m",
    ".iim", ".pcm", ".m", ".mi", ".mm", ".mii", ".cu", ".hip", ".cl", ".ll", ".bc",
)
# fmt: on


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


def read(argv: Sequence[str]) -> Request:
    found: dict[str, str] = {}
    others: list[str] = []
    language = "none"
    arguments = expanded(argv[1:])
    is_cxx = "++" in os.path.basename(argv[0]) or "--driver-mode=g++" in arguments
    words = iter(arguments)
    is_back_end = False
    for word in words:
        if word in _STOPS_EARLY:
            return Request()
        if word in _TAKES_VALUE:
            next(words, None)
        elif word.startswith("-x"):
            language = word[2:] or next(words, "none")
        elif word.startswith("@"):
            found[word] = "none"
        elif word.startswith("-fthinlto-index="):
            is_back_end = True
        elif word == "-" or not word.startswith("-"):
            if language == "none" and word.lower().endswith(_SOURCES):
                found[word] = "c++" if is_cxx and word.endswith((".c", ".i")) else language
            elif language == "none":
                others.append(word)
            elif not language.startswith("assembler"):
                found[word] = language
    if is_back_end and not found:
        found = dict.fromkeys(others, "none")
    links = bool(found or others) and _MAKES_NO_PROGRAM.isdisjoint(arguments)
    objects = tuple(others) if links else ()
    kind = kind_of(arguments)
    languages, own = tuple(found.values()), links and bool(needing_own_passes(arguments))
    return Request(tuple(found), objects, kind, is_back_end, languages, links, own)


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


def expanded(arguments: Sequence[str]) -> Sequence[str]:
    """Reads response files. If one can't be read, they all stay as `@NAME`."""
    if not any(word.startswith("@") for word in arguments):
        return arguments
    from mlcompopt.base.errors import UserError
    from mlcompopt.base.words import expand_response_files

    try:
        return expand_response_files(arguments, ".")
    except UserError:
        return arguments
