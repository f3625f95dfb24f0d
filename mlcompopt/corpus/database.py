"""Reads compile_commands.json, down to each entry's compiler and its flags."""

import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcompopt.corpus.reader import MAX_COMMAND_BYTES, MAX_MODULES, is_argument
from mlcompopt.errors import UserError
from mlcompopt.files import read_json, read_text

MAX_DATABASE_BYTES = 1 << 30
MAX_RESPONSE_DEPTH = 16
MAX_RESPONSE_FILES = 1000

# Each pattern matches blanks or one piece of a word. They are possessive, so that a long or
# unbalanced line takes linear time, which it doesn't in shlex.
_PIECE = (
    r"""(?P<blank>[ \t\n]++)|(?P<plain>[^ \t\n'"\\]++)|\\(?P<escaped>.)"""
    r"""|"(?P<double>(?:[^"\\]++|\\.)*+)"|{}|(?P<stray>.)"""
)
_SHELL_PIECE = re.compile(_PIECE.format(r"'(?P<literal>[^']*+)'"), re.S)
_RESPONSE_PIECE = re.compile(_PIECE.format(r"'(?P<single>(?:[^'\\]++|\\.)*+)'"), re.S)
_COMPILER = re.compile(
    r"(?:(?P<prefix>.+)-)?(?P<kind>clang\+\+|clang|gcc|g\+\+|cc|c\+\+)(?:-[\d.]+)?(?:-posix|-win32)?"
)
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "buildcache", "mlcompopt-cc", "env")


@dataclass(frozen=True)
class Entry:
    """One compile of a build. `directory` and `file` are absolute."""

    directory: str
    file: str
    command: str | tuple[str, ...]

    def words(self) -> list[str]:
        return split_words(self.command) if isinstance(self.command, str) else list(self.command)


@dataclass(frozen=True)
class Invocation:
    """An entry's command without launchers, and with its response files read."""

    compiler: str
    flags: tuple[str, ...]

    @property
    def is_cxx(self) -> bool:
        return "++" in os.path.basename(self.compiler)

    @property
    def is_gcc(self) -> bool:
        match = _COMPILER.fullmatch(os.path.basename(self.compiler))
        return match is not None and "clang" not in match["kind"]

    @property
    def target(self) -> str | None:
        """The target in a cross compiler's name, as in `arm-none-eabi-gcc`."""
        match = _COMPILER.fullmatch(os.path.basename(self.compiler))
        prefix = match["prefix"] if match else None
        return prefix if prefix and ("-" in prefix or prefix in ("avr", "msp430")) else None


def read_database(path: Path) -> list[Entry]:
    """Reads a compilation database, given its path or its folder."""
    if os.path.isdir(path):
        path = path / "compile_commands.json"
    if not os.path.lexists(path):
        raise UserError(
            f"{path} doesn't exist. CMake writes it when given "
            "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON, Meson always does, and `bear -- make` records it."
        )
    records = read_json(path, MAX_DATABASE_BYTES)
    if not isinstance(records, list) or not records:
        raise UserError(f"{path} is not a list of compile commands. Have the build write it again.")
    if len(records) > MAX_MODULES:
        raise UserError(f"{path} is past the limit of {MAX_MODULES:,} entries. Split it.")
    folder = os.path.dirname(os.path.realpath(path))
    return [_entry(record, folder, f"{path}, entry {n}") for n, record in enumerate(records, 1)]


def _entry(record: object, folder: str, place: str) -> Entry:
    def refuse(key: str, kind: str, value: object) -> UserError:
        return UserError(
            f"{place}: {key} must be {kind}, not {reprlib.repr(value)}. Mend or regenerate it."
        )

    if not isinstance(record, dict):
        raise refuse("it", "an object", record)
    for key in ("directory", "file"):
        if not is_argument(record.get(key)):
            raise refuse(f'"{key}"', "a path", record.get(key))
    command: Any = record.get("arguments")
    if not command:
        command = record.get("command")
        if not is_argument(command):
            raise refuse('"command"', "a string with no NUL", command)
    elif isinstance(command, list) and all(map(is_argument, command)):
        command = tuple(command)
    else:
        raise refuse('"arguments"', "a list of strings", command)
    directory = os.path.realpath(os.path.join(folder, record["directory"]))
    return Entry(directory, os.path.realpath(os.path.join(directory, record["file"])), command)


def split_words(line: str, *, response_file: bool = False) -> list[str]:
    """Splits as a POSIX shell would, but expands nothing.

    In a compiler's response file, a backslash escapes any character, within quotes too.
    """
    pieces = _RESPONSE_PIECE if response_file else _SHELL_PIECE
    escape = r"(?s)\\(.)" if response_file else r'\\([\\"$`])'
    words: list[list[str]] = [[]]
    for match in pieces.finditer(line):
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


def invocation_of(entry: Entry) -> Invocation:
    """Raises a `UserError` that says why, if the entry can't be understood."""
    if len(entry.command) > MAX_COMMAND_BYTES:
        raise UserError(f"its command is past the limit of {MAX_COMMAND_BYTES:,} bytes")
    words = entry.words()
    start = _compiler_position(words)
    if start is None:
        raise UserError("its command names no compiler")
    flags = _Expander(entry.directory).expand(words[start + 1 :], 0)
    return Invocation(words[start], tuple(flags))


def _compiler_position(words: Sequence[str]) -> int | None:
    """Launchers come first, so the compiler is the last leading word that looks like one."""
    candidates = []
    for position, word in enumerate(words):
        if word.startswith(("-", "@")):
            break
        if os.path.basename(word) not in _LAUNCHERS and not re.match(r"\w+=", word):
            candidates.append(position)
    known = [n for n in candidates if _COMPILER.fullmatch(os.path.basename(words[n]))]
    return known[-1] if known else next(iter(candidates), None)


class _Expander:
    """Reads response files within one budget, since a few that repeat each other could be vast."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._files = 0
        self._bytes = 0

    def expand(self, words: Sequence[str], depth: int) -> Iterator[str]:
        for word in words:
            if not word.startswith("@") or word.startswith(("@rpath", "@loader_path")):
                yield word
                continue
            text = read_text(Path(self._directory, word[1:]), MAX_COMMAND_BYTES)
            self._files += 1
            self._bytes += len(text)
            if (
                depth >= MAX_RESPONSE_DEPTH
                or self._files > MAX_RESPONSE_FILES
                or self._bytes > MAX_COMMAND_BYTES
            ):
                raise UserError(
                    f"its response files are past the limit of {MAX_RESPONSE_DEPTH} levels, "
                    f"{MAX_RESPONSE_FILES:,} files or {MAX_COMMAND_BYTES:,} bytes"
                )
            if not is_argument(text):
                raise UserError(f"its response file {word[1:]} is not text")
            yield from self.expand(split_words(text, response_file=True), depth + 1)
