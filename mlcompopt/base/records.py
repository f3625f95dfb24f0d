"""Stored records: JSON that is checked against a typed model, and carries a format version."""

import enum
import logging
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_RECORD_BYTES, parse_json, read_json, write_json

T = TypeVar("T")


class NewerFormatError(UserError):
    """A later release wrote the file, which must not be half understood."""


class _Versioned(msgspec.Struct):
    version: int


def parse(model: type[T], stored: object, origin: object, advice: str, strict: bool = False) -> T:
    """Makes a `model` of parsed JSON. The error names `origin`, the key and what was expected.

    Unless `strict`, a number or a truth value may also be spelt as a string.
    """
    try:
        return msgspec.convert(stored, model, strict=strict)
    except msgspec.ValidationError as error:
        raise UserError(f"{origin}: {_fault(model, stored, '', strict)}. {advice}") from error


def version_of(stored: object, newest: int, origin: object, advice: str) -> int:
    """The record's format version, unless that is newer than this release."""
    version = parse(_Versioned, stored, origin, advice, strict=True).version
    if version > newest:
        raise NewerFormatError(
            f"{origin} has format version {version}, and this mlcompopt reads up to {newest}. "
            "Upgrade mlcompopt."
        )
    return version


def load(model: type[T], path: Path, newest: int, advice: str, limit: int = MAX_RECORD_BYTES) -> T:
    stored = read_json(path, limit)
    version_of(stored, newest, path, advice)
    return parse(model, stored, path, advice)


def save(record: object, path: Path, version: int, mode: int = 0o666) -> None:
    write_json(path, {"version": version, **msgspec.to_builtins(record)}, mode)


def read_lines(model: type[T], path: Path, newest: int) -> Iterator[tuple[T, bytes]]:
    """Each record of a log, with its line. A last line that is still being written is left.

    So is all but the end of one that is too long, which is then ignored as damaged.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES), b""), 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            origin, advice = f"Line {number} of {path}", "It is ignored."
            try:
                stored = parse_json(line, origin, advice)
                if isinstance(stored, dict) and "version" in stored:
                    version_of(stored, newest, origin, advice)
                yield parse(model, stored, origin, advice), line
            except NewerFormatError:
                raise
            except UserError as error:
                logging.getLogger(__name__).warning("%s", error)


def _fault(model: Any, value: object, key: str, strict: bool) -> str | None:
    """Finds the value that doesn't fit. Msgspec names no key of a mapping, and no valid choice."""
    try:
        msgspec.convert(value, model, strict=strict)
        return None
    except msgspec.ValidationError as error:
        complaint = str(error).partition(" - at `")[0]
    if typing.get_origin(model) in (typing.Union, types.UnionType):
        # The others are None, or spellings that are merely tolerated.
        return _fault(typing.get_args(model)[0], value, key, strict)
    for name, part, content in _parts(model, value):
        if fault := _fault(part, content, key + name, strict):
            return fault
    if isinstance(model, enum.EnumType) or typing.get_origin(model) is typing.Literal:
        complaint = f"Expected {' or '.join(f'`{v}`' for v in typing.get_args(model) or model)}"
    for meta in getattr(model, "__metadata__", ()):
        complaint = f"Expected {meta.description}" if meta.description else complaint
    complaint = complaint[0].lower() + complaint[1:]
    shown = "" if isinstance(value, dict) else f" is {ascii(value)[:60]}"
    return f'"{key.lstrip(".")[:200]}"{shown}: {complaint}' if key else complaint


def _parts(model: Any, value: object) -> Iterator[tuple[str, Any, object]]:
    """What is inside `value`: each part's key, model and content."""
    origin, arguments = typing.get_origin(model), typing.get_args(model)
    if isinstance(value, dict) and len(arguments) == 2 and origin is not typing.Annotated:
        yield from ((f".{name}", arguments[1], each) for name, each in value.items())
    elif isinstance(value, dict) and origin is None:
        hints = typing.get_type_hints(model, include_extras=True)
        yield from ((f".{name}", hints[name], value[name]) for name in hints if name in value)
    elif (
        isinstance(value, list)
        and origin in (list, tuple, Sequence)
        and len({*arguments} - {...}) == 1
    ):
        yield from ((f"[{number}]", arguments[0], each) for number, each in enumerate(value))
