"""Reads compile_commands.json, down to each entry's compiler and its flags."""

import contextlib
import itertools
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json
from mlcompopt.base.words import MAX_COMMAND_BYTES, expand_response_files, split_words
from mlcompopt.corpus.description import MAX_MODULES, is_argument

MAX_DATABASE_BYTES = 1 << 30

_COMPILER = re.compile(
    r"(?:(?P<prefix>.+)-)?(?P<kind>clang\+\+|clang|gcc|g\+\+|cc|c\+\+)(?:-[\d.]+)?(?:-posix|-win32)?"
)
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "buildcache", "mlcompopt-cc")
_SEPARATORS = ("&&", "||", ";", "|")
_REDIRECTION = re.compile(r"[12&]?>>?(?P<file>.*)")


@dataclass(frozen=True)
class Entry:
    """One compile of a build. `directory` and `file` are absolute."""

    directory: str
    file: str
    command: str | tuple[str, ...]
    precompiled: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The source of each header that the build precompiles, by its output less `.gch` or `.pch`."""

    def words(self) -> list[str]:
        return split_words(self.command) if isinstance(self.command, str) else list(self.command)


@dataclass(frozen=True)
class Invocation:
    """A command without launchers, and with its response files read."""

    compiler: str
    flags: tuple[str, ...]
    directory: str
    """Where the compiler runs, after any `cd`."""
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variables that the command sets for the compiler."""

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
    precompiled: dict[str, str] = {}
    entries = [
        _entry(record, folder, f"{path}, entry {n}", precompiled)
        for n, record in enumerate(records, 1)
    ]
    precompiled.update(_precompiled_headers(entries))
    return entries


def _precompiled_headers(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    for entry in entries:
        if entry.file.endswith((".h", ".hh", ".hpp", ".hxx", ".H")):
            with contextlib.suppress(UserError):  # The entry is skipped later, with its reason.
                for flag, value in itertools.pairwise(entry.words()):
                    if flag == "-o" and value.endswith((".gch", ".pch")):
                        output = os.path.join(entry.directory, value[: -len(".gch")])
                        yield os.path.realpath(output), entry.file


def _entry(record: object, folder: str, place: str, precompiled: Mapping[str, str]) -> Entry:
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
    file = os.path.realpath(os.path.join(directory, record["file"]))
    return Entry(directory, file, command, precompiled)


def invocation_of(entry: Entry) -> Invocation:
    """Raises a `UserError` that says why, if the entry can't be understood."""
    if len(entry.command) > MAX_COMMAND_BYTES:
        raise UserError(f"its command is past the limit of {MAX_COMMAND_BYTES:,} bytes")
    return parse_invocation(entry.words(), entry.directory)


def parse_invocation(words: Sequence[str], directory: str) -> Invocation:
    """Finds the compiler in a compile or link command, which may be a chain such as `a && b`.

    A `UserError`'s message calls the command "it".
    """
    found = []
    for step in _steps(words):
        if step[0] == "cd" and len(step) == 2:
            directory = os.path.realpath(os.path.join(directory, step[1]))
        elif invocation := _past_launchers(step, directory):
            found.append(invocation)
    if not found:
        raise UserError("its command names no compiler")
    chosen = next((each for each in found if _is_compiler(each.compiler)), found[0])
    return replace(chosen, flags=tuple(expand_response_files(chosen.flags, chosen.directory)))


def _steps(words: Sequence[str]) -> Iterator[list[str]]:
    """The simple commands of a chain, without their redirections."""
    step: list[str] = []
    rest = iter([*words, ";"])
    for word in rest:
        if word in _SEPARATORS:
            if step and step != [":"]:
                yield step
            step = []
        elif redirection := _REDIRECTION.fullmatch(word):
            if not redirection["file"]:
                next(rest, None)
        else:
            step.append(word)


def _past_launchers(words: Sequence[str], directory: str) -> Invocation | None:
    """Launchers come first, so the compiler is the last leading word that looks like one."""
    environment: dict[str, str] = {}
    candidates: list[int] = []
    in_env = False
    rest = iter(enumerate(words))
    for position, word in rest:
        if re.match(r"\w+=", word):
            name, _, environment[name] = word.partition("=")
        elif os.path.basename(word) == "env":
            in_env = True
        elif in_env and word.startswith("-"):
            option, _, value = word.partition("=")
            if word in ("-u", "--unset", "-C", "--chdir"):
                _, value = next(rest, (0, ""))
            if option in ("-C", "--chdir"):
                directory = os.path.realpath(os.path.join(directory, value))
        elif word.startswith(("-", "@")):
            # A wrapper may have options of its own, as Chromium's `rewrapper -cfg=FILE clang` has.
            if any(_is_compiler(words[n]) for n in candidates):
                break
            later = (n for n in range(position, len(words)) if _is_wrapped_compiler(words, n))
            candidates += itertools.islice(later, 1)
            break
        else:
            in_env = False
            if os.path.basename(word) not in _LAUNCHERS:
                candidates.append(position)
    if not candidates:
        return None
    start = next((n for n in reversed(candidates) if _is_compiler(words[n])), candidates[0])
    return Invocation(words[start], tuple(words[start + 1 :]), directory, environment)


def _is_wrapped_compiler(words: Sequence[str], position: int) -> bool:
    """False for a flag's value, as in `-x c++` or `-I third_party/gcc`."""
    is_value = re.fullmatch(r"-[A-Za-z]+", words[position - 1])
    return _is_compiler(words[position]) and not words[position].startswith("-") and not is_value


def _is_compiler(word: str) -> bool:
    name = os.path.basename(word)
    return name not in _LAUNCHERS and _COMPILER.fullmatch(name) is not None
