"""Reading small text files as people write them, and replacing files atomically."""

import codecs
import json
import os
import re
import stat
import threading
from pathlib import Path
from typing import Any

from mlcompopt.errors import UserError

MAX_TEXT_BYTES = 256 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A string or comment that never ends runs to the end of the text, which keeps scans linear.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.S)
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])", re.S)


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Returns a regular file's content. A pipe or an oversized file is refused unread."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{path} is not a regular file. Give the path of a file.")
        if status.st_size > limit:
            raise UserError(
                f"{path} has {status.st_size:,} bytes, past the limit of {limit:,}. "
                "Check that it is the right file, or split it."
            )
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from error


def file_digest(path: str | os.PathLike[str]) -> bytes:
    import hashlib  # Here, since the launcher imports this module on every compile.

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns a file's text with plain newlines, whatever its byte-order mark.

    Bytes that aren't UTF-8 survive as surrogates, as they do in file names.
    """
    data = read_bytes(path, limit)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero bytes of its first two ASCII characters.
    zeros = tuple(byte == 0 for byte in data[:4])
    if zeros in ((False, True) * 2, (True, False) * 2):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8-sig"


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    """Parses a JSON file, or raises a `UserError` that says where it is broken.

    Comments and trailing commas, which editing by hand leaves, are passed over.
    """

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        for key, value in pairs if len(result) < len(pairs) else ():
            if result[key] != value:
                raise UserError(f'{path} has "{key[:80]}" twice, with two values. Keep one.')
        return result

    text = read_text(path, limit)
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Restore or regenerate it.")
    try:
        try:
            return json.loads(text, object_pairs_hook=without_conflicts)
        except json.JSONDecodeError:
            text = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
            return json.loads(text, object_pairs_hook=without_conflicts)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend or regenerate it.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply. Check that it is the right file.") from error


def _blank(match: re.Match[str]) -> str:
    """Keeps the first group. The rest becomes spaces, so that errors keep their line and column."""
    return match[1] or "\n".join(" " * len(line) for line in match[0].split("\n"))


def refuse_newer(path: Path, version: int, newest: int) -> None:
    """Raises `UserError` if a later release wrote the file, which must not be half understood."""
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this mlcompopt reads up to {newest}. "
            "Upgrade mlcompopt."
        )


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path`, so that a kill or a full disk leaves the old content or the new."""
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Replaces `path` atomically with `value` as JSON."""
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n")
