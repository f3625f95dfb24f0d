"""Keeps tokens and passwords out of the commands that are stored."""

import os
import re
from collections.abc import Iterable

_ASSIGNMENT = re.compile(
    r"(?i)(?<![\w-])(-*([\w-]*(?:token|secret|passw|passphrase|credential|api.?key)[\w-]*|\w+_key))"
    r"""=("[^"]*"|'[^']*'|[^\s'"]+)"""
)
_HIDDEN = "<hidden>"
_seen: dict[str, str] = {}
"""What this process has hidden. It may still have to run those commands."""


def redacted(words: Iterable[str]) -> tuple[str, ...]:
    """The words, less the value of each `NAME=value` whose name tells of a secret."""

    def hidden(match: re.Match[str]) -> str:
        if match[3] != _HIDDEN:
            _seen[match[2]] = match[3]
        return f"{match[1]}={_HIDDEN}"

    return tuple(_ASSIGNMENT.sub(hidden, word) for word in words)


def restored(words: Iterable[str]) -> tuple[str, ...]:
    """Takes a value that another process hid from the environment, or raises `KeyError`."""

    def value(match: re.Match[str]) -> str:
        if match[3] != _HIDDEN:
            return match[0]
        return f"{match[1]}={_seen.get(match[2]) or os.environ[match[2]]}"

    return tuple(_ASSIGNMENT.sub(value, word) for word in words)
