"""Where a link has put each section, by the map that GNU ld, gold or lld has written."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlcompopt.toolchains.extra_flags import linker_words

_LLD_LINE = re.compile(r" *([0-9a-f]+) +[0-9a-f]+ +([0-9a-f]+) +\d+ ( *)(\S.*)")
_LLD_INPUT = re.compile(r"(.*):\((.*?)(?:\+0x\w+)?\)")
_GNU_INPUT = re.compile(r" (\S+|\*\* fill)? +0x([0-9a-f]+) +0x([0-9a-f]+) ?(.*)")
_GNU_STATEMENT = re.compile(r" +0x[0-9a-f]+ +(\. \+?= .*)")
_MEMBER = re.compile(r"(?:.*/)?([^/()]+)\(([^()]+)\)")


class InputSection(NamedTuple):
    output: str
    """The section of the program that it went into."""
    name: str
    file: str
    address: int
    size: int

    @property
    def member(self) -> tuple[str, str] | None:
        """The names of the library and of its member, if it comes from one."""
        found = _MEMBER.fullmatch(self.file)
        return (found[1], found[2]) if found else None


class Gap(NamedTuple):
    """Bytes within a section of the program that no input accounts for."""

    output: str
    end: int
    size: int
    statement: str = ""
    """That of the linker script which made it. An input's own alignment has none."""

    @property
    def is_free_space(self) -> bool:
        """Whether it fills up to a fixed address, so that code could take its place."""
        is_relative = re.search(r"ALIGN|\+=|= \(?\. *\+", self.statement)
        return bool(self.statement) and not is_relative


class LinkMap(NamedTuple):
    sections: Sequence[InputSection] = ()
    gaps: Sequence[Gap] = ()


def read_map(content: bytes) -> LinkMap:
    """Sections without a size are left out."""
    text = os.fsdecode(content)
    is_llds = text.lstrip().startswith("VMA")
    found = [each for each in (_of_lld if is_llds else _of_gnu)(text) if each.size]
    return LinkMap(
        [each for each in found if isinstance(each, InputSection)],
        [each for each in found if isinstance(each, Gap)],
    )


def own_map(argv: Sequence[str]) -> str | None:
    """The map that a link's command asks for."""
    words = [*linker_words(argv)]
    for word, following in reversed([*zip(words, [*words[1:], ""], strict=True)]):
        if found := re.fullmatch(r"--?Map(?:=(.+))?", word):
            return found[1] or following
    return None


def _of_gnu(text: str) -> Iterator[InputSection | Gap]:
    start = re.search(r"^(Linker script and m|M)emory map$", text, re.MULTILINE)
    output = name = statement = ""
    for line in text[start.end() if start else 0 :].splitlines():
        if line[:1].strip():
            output, statement = line.split()[0], ""
        elif found := _GNU_STATEMENT.fullmatch(line):
            statement = found[1]
        elif found := _GNU_INPUT.fullmatch(line):
            name, address, size = found[1] or name, int(found[2], 16), int(found[3], 16)
            if name.endswith(("*fill*", " fill")):
                yield Gap(output, address + size, size, statement)
            elif name and found[4]:
                yield InputSection(output, name, found[4], address, size)
            name = statement = ""
        else:  # A long name has a line to itself.
            name = line.strip() if re.fullmatch(r" [^\s(]+", line) else ""


def _of_lld(text: str) -> Iterator[InputSection | Gap]:
    output, end = "", 0
    for found in filter(None, map(_LLD_LINE.fullmatch, text.splitlines())):
        address, size, what = int(found[1], 16), int(found[2], 16), found[4]
        if not found[3]:
            output, end = what, address
        elif len(found[3]) == 8:
            yield Gap(output, address, max(address - end, 0))
            end = max(end, address + size)
            if what.startswith((". =", ". +=")):
                yield Gap(output, end, size, what)
            elif section := _LLD_INPUT.fullmatch(what):
                yield InputSection(output, section[2], section[1], address, size)
