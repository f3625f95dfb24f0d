"""Splits command lines and response files into words, and writes response files.

The compiler launcher may import this module on every compile, so it imports little.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from mlcompopt.base.errors import UserError

MAX_COMMAND_BYTES = 4 << 20
MAX_RESPONSE_DEPTH = 16
MAX_RESPONSE_FILES = 1000
# Linux takes 128 KiB of arguments and environment, however small the limit on the stack is.
_ALWAYS_RUNS = 96 << 10
_POINTER_BYTES = 8

# Each pattern matches blanks or one piece of a word. They are possessive, so that a long or
# unbalanced line takes linear time, which it doesn't in shlex.
_PIECE = (
    r"""(?s)(?P<blank>[ \t\n]++)|(?P<plain>[^ \t\n'"\\]++)|\\(?P<escaped>.)"""
    r"""|"(?P<double>(?:[^"\\]++|\\.)*+)"|{}|(?P<stray>.)"""
)
_SHELL_PIECE = _PIECE.format(r"'(?P<literal>[^']*+)'")
_RESPONSE_PIECE = _PIECE.format(r"'(?P<single>(?:[^'\\]++|\\.)*+)'")
_MACH_O_PATHS = ("@rpath", "@loader_path", "@executable_path")


def split_words(line: str, response_file: bool = False) -> list[str]:
    """Splits as a POSIX shell would, but expands nothing.

    In a compiler's response file, a backslash escapes any character, within quotes too.
    """
    escape = r"(?s)\\(.)" if response_file else r'\\([\\"$`])'
    words: list[list[str]] = [[]]
    for match in re.finditer(_RESPONSE_PIECE if response_file else _SHELL_PIECE, line):
        kind = str(match.lastgroup)
        if kind == "stray":
            raise UserError("its command has an unclosed quote")
        if kind == "blank":
            words.append([])
        elif kind in ("double", "single"):
            words[-1].append(re.sub(escape, r"\1", match[kind]))
        elif match[0] != "\\\n":
            words[-1].append(match[kind])
    return ["".join(word) for word in words if word]


def expand_response_files(words: Iterable[str], directory: str | os.PathLike[str]) -> list[str]:
    """Puts each `@FILE`'s words in its place. A `UserError`'s message calls the command "it"."""
    # One budget for all the files, since a few that repeat each other could be vast.
    files = size = 0

    def expand(words: Iterable[str], depth: int) -> Iterator[str]:
        nonlocal files, size
        for word in words:
            if not word.startswith("@") or word.startswith(_MACH_O_PATHS):
                yield word
                continue
            text = _read(directory, word[1:])
            files, size = files + 1, size + len(text)
            if (
                depth >= MAX_RESPONSE_DEPTH
                or files > MAX_RESPONSE_FILES
                or size > MAX_COMMAND_BYTES
            ):
                raise UserError(
                    f"its response files are past the limit of {MAX_RESPONSE_DEPTH} levels, "
                    f"{MAX_RESPONSE_FILES:,} files or {MAX_COMMAND_BYTES:,} bytes"
                )
            yield from expand(split_words(text, response_file=True), depth + 1)

    return list(expand(words, 0))


def shortened(argv: Sequence[str], path: str | os.PathLike[str]) -> list[str]:
    """Moves the words of a command that may be too long to run into files named `PATH.N`.

    The first two stay, since they may be the program, as in `zig clang`.
    """
    if sum(len(os.fsencode(word)) + _POINTER_BYTES for word in argv) < _ALWAYS_RUNS:
        return list(argv)
    kept = list(argv[:2])
    for is_text, words in itertools.groupby(argv[2:], bool):
        if is_text:
            name = f"{os.fspath(path)}.{len(kept)}"
            with open(name, "wb") as file:
                file.write(response_file_bytes(words))
            kept.append(f"@{name}")
        else:  # LLVM would pass over an empty word in a file.
            kept += words
    return kept


def response_file_bytes(words: Iterable[str]) -> bytes:
    """The content of a response file that clang and lld read as `words`, if none is empty."""
    return os.fsencode("".join('"' + re.sub(r'(["\\])', r"\\\1", word) + '"\n' for word in words))


def _read(directory: str | os.PathLike[str], name: str) -> str:
    from pathlib import Path

    from mlcompopt.base.files import read_text

    path = Path(directory, name)
    if not os.path.lexists(path):
        raise UserError(
            f"its response file {name} is missing; if the build generates it, build first "
            "(with Ninja, pass -d keeprsp)"
        )
    text = read_text(path, MAX_COMMAND_BYTES)
    if "\0" in text:
        raise UserError(f"its response file {name} is not text")
    return text
