"""What the launcher needs to know of a compiler's command line, and what it adds."""

import os
import re
from collections.abc import Iterator, Sequence

_MAX_NESTING = 16

# fmt: off
_STOPS_EARLY = frozenset({
    "-E", "-M", "-MM", "--preprocess", "--dependencies", "--user-dependencies", "-fsyntax-only",
    "--analyze", "-###", "--version", "--help", "-help", "-dumpversion", "-dumpmachine", "-cc1as",
})
# The word after one of these is neither an input nor an option of the driver.
_TAKES_VALUE = frozenset({
    "-o", "-MF", "-MT", "-MQ", "-MJ", "-D", "-U", "-I", "-L", "-include", "-imacros", "-isystem",
    "-mllvm", "-Xclang", "-Xlinker", "-Xassembler", "-Xpreprocessor", "-target", "--sysroot",
    "-isysroot", "-iquote", "-idirafter", "-include-pch", "-resource-dir", "--param", "--config",
})
_SOURCES = (
    ".c", ".i", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".ii", ".ccm", ".cppm", ".cxxm", ".c++m",
    ".iim", ".pcm", ".m", ".mi", ".mm", ".mii", ".cu", ".hip", ".cl", ".ll", ".bc",
)
# fmt: on


def sources(arguments: Sequence[str]) -> list[str]:
    """The inputs that clang may run its inliner on. A word that is in doubt counts as one."""
    found: list[str] = []
    others: list[str] = []
    language = "none"
    words = _expand(arguments)
    is_back_end = False
    for word in words:
        if word in _STOPS_EARLY:
            return []
        if word in _TAKES_VALUE:
            next(words, None)
        elif word.startswith("-x"):
            language = word[2:] or next(words, "none")
        elif word.startswith("@"):
            return [word]
        elif word.startswith("-fthinlto-index="):
            is_back_end = True
        elif word == "-" or not word.startswith("-"):
            if language == "none":
                (found if word.lower().endswith(_SOURCES) else others).append(word)
            elif not language.startswith("assembler"):
                found.append(word)
    return found or (others if is_back_end else [])


def with_flags(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Adds `-cc1` options to a command, where they reach no linker and cause no warning."""
    if "-cc1" not in argv[1:3]:
        wrapped = [word for flag in flags for word in ("-Xclang", flag)]
        flags = ["--start-no-unused-arguments", *wrapped, "--end-no-unused-arguments"]
    end = argv.index("--") if "--" in argv else len(argv)  # What follows it is all inputs.
    return [*argv[:end], *flags, *argv[end:]]


def with_wheel(argv: list[str]) -> list[str]:
    """Spells out the compiler names `wheel` and `wheel++`."""
    if argv[0] not in ("wheel", "wheel++"):
        return argv
    from mlcompopt.llvm.wheel import wheel_driver

    return [*wheel_driver(), *(["--driver-mode=g++"] if argv[0] == "wheel++" else []), *argv[1:]]


def real_name(program: str) -> str:
    """The name of the file that `program` runs, past PATH and symbolic links."""
    places = [""] if os.sep in program else os.get_exec_path()
    for path in (os.path.join(place, program) for place in places):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.basename(os.path.realpath(path))
    return ""


def is_gcc(name: str) -> bool:
    """Whether a program's real name is one of GCC's, such as `x86_64-linux-gnu-g++-12`."""
    return re.fullmatch(r"(.+-)?g(cc|\+\+)(-[\d.]+)?", name) is not None


def _expand(arguments: Sequence[str], depth: int = 0) -> Iterator[str]:
    """Reads response files. One that can't be read, or read twice, stays as `@NAME`."""
    for word in arguments:
        inner = _read_words(word[1:]) if word.startswith("@") and depth < _MAX_NESTING else None
        if inner is None:
            yield word
        else:
            yield from _expand(inner, depth + 1)


def _read_words(path: str) -> list[str] | None:
    import shlex
    from pathlib import Path

    from mlcompopt.errors import UserError
    from mlcompopt.files import read_text

    try:
        text = read_text(Path(path))
        return shlex.split(text) if re.search(r"""["'\\]""", text) else text.split()
    except (UserError, ValueError):
        return None
