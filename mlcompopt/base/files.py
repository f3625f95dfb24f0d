"""Reading small text files as people write them, and replacing files atomically."""

import json
import os
import stat
import threading
from pathlib import Path
from typing import Any

from mlcompopt.base.errors import UserError

PRIVATE = 0o600
"""The mode of a file that holds a copy of the user's files, or their commands."""
MAX_TEXT_BYTES = 256 << 20

MAX_RECORD_BYTES = 32 << 20
"""Of a policy, and of the other records of a run."""
MAX_JSON_PARTS = 2_000_000
"""Arrays and objects. Each takes some thirty times as much memory as its text can."""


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
    """Returns a file's text in any UTF, with plain newlines."""
    return _decode(read_bytes(path, limit), path).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    """Parses a JSON file, or raises a `UserError` that says where it is broken."""
    return parse_json(read_bytes(path, limit), path, "Mend or regenerate it.")


def parse_json(data: bytes, origin: object, advice: str) -> Any:
    """Comments and trailing commas, which editing by hand leaves, are passed over."""
    import jsonyx  # Here, since the launcher reads no policy for many of a build's commands.
    from jsonyx import allow

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        for key, value in pairs if len(result) < len(pairs) else ():
            if result[key] != value:
                raise UserError(f'{origin} has "{key[:80]}" twice, with two values. Keep one.')
        return result

    if not (text := _decode(data, origin)) or text.isspace():
        raise UserError(f"{origin} is empty. Restore or regenerate it.")
    if text.count("[") + text.count("{") > MAX_JSON_PARTS:
        raise UserError(
            f"{origin} is past the limit of {MAX_JSON_PARTS:,} arrays and objects. "
            "Check that it is the right file."
        )
    allowed = allow.COMMENTS | allow.TRAILING_COMMA | allow.SURROGATES | allow.NAN_AND_INFINITY
    try:
        return jsonyx.loads(text, allow=allowed, hooks={"object": without_conflicts})
    except jsonyx.JSONSyntaxError as error:
        fault = f"is not valid JSON: {error.msg}: line {error.lineno} column {error.colno}"
    except ValueError as error:
        fault = f"is not valid JSON: {error}"
    except (RecursionError, MemoryError):
        fault = "is nested too deeply, or has too many parts"
    raise UserError(f"{origin} {fault}. {advice}")


def _decode(data: bytes, origin: object) -> str:
    """Bytes that aren't UTF-8 survive as surrogates, as they do in file names."""
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError as error:
        raise UserError(f"{origin} is not valid text. Save it as UTF-8.") from error


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replaces `path`, so that a kill or a full disk leaves the old content or the new."""
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object, mode: int = 0o666) -> None:
    """Replaces `path` atomically with `value` as JSON."""
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n", mode)
