"""Static libraries in the System V format, thin ones too. Lld needs no index of their symbols."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from mlcompopt.toolchains.process import ToolError

_REGULAR, _THIN = b"!<arch>\n", b"!<thin>\n"
EMPTY = _REGULAR
"""A library without members, which any linker takes in place of an object."""
_HEADER = 60
_NAMES, _INDEXES = b"//", (b"/", b"/SYM64/")


class Member(NamedTuple):
    name: str
    content: bytes


def is_archive(path: Path, *, thin: bool = False) -> bool:
    with path.open("rb") as file:
        return file.read(len(_THIN)) in ((_THIN,) if thin else (_REGULAR, _THIN))


def read_archive(path: Path) -> list[Member]:
    data = path.read_bytes()
    members, names, at = [], b"", len(_REGULAR)
    try:
        while at + _HEADER <= len(data):
            name, size = data[at : at + 16].rstrip(), int(data[at + 48 : at + 58])
            at += _HEADER
            is_table = name == _NAMES or name in _INDEXES
            size *= is_table or not data.startswith(_THIN)
            content = data[at : at + size]
            at += size + size % 2
            if name == _NAMES:
                names = content
            elif not is_table:
                if name.startswith(b"/"):
                    start = int(name[1:].rstrip(b" /"))
                    name = names[start : names.index(b"\n", start)]
                text = os.fsdecode(name.removesuffix(b"/"))
                if data.startswith(_THIN):
                    content = (path.parent / text).read_bytes()
                members.append(Member(text, content))
    except ValueError as error:
        raise ToolError(f"{path} is a damaged library. Build it again.") from error
    return members


def archive_of(members: Iterable[Member]) -> bytes:
    names, entries = bytearray(), []
    for member in members:
        entries.append(_entry(b"/%d" % len(names), member.content))
        names += os.fsencode(member.name) + b"/\n"
    return b"".join([_REGULAR, _entry(_NAMES, bytes(names)), *entries])


def rearchive(library: Path, replacements: Mapping[int, Path]) -> None:
    """Puts these files in place of the members with those numbers."""
    members = read_archive(library)
    for number, path in replacements.items():
        members[number] = Member(members[number].name, path.read_bytes())
    library.write_bytes(archive_of(each for each in members if each.content != EMPTY))


def _entry(name: bytes, content: bytes) -> bytes:
    header = b"%-16s%-12d%-6d%-6d%-8d%-10d`\n" % (name, 0, 0, 0, 644, len(content))
    return header + content + b"\n" * (len(content) % 2)
