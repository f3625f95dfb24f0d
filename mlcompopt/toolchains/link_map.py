"""What a link has taken from libraries, by the map that GNU ld, gold or lld has written."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.extra_flags import linker_words

_LLD_LINE = re.compile(r" *([0-9a-f]+) +[0-9a-f]+ +([0-9a-f]+) +\d+ ( *)(\S.*)")
_GNU_INPUT = re.compile(r" .*?0x([0-9a-f]+) +0x([0-9a-f]+) (\S.*)")
_MEMBER = re.compile(r"(?:.*/)?([^/()]+)\(([^()]+)\)(:\(.*\))?")


class Piece(NamedTuple):
    """A section of a library's member, as it lies in the program."""

    library: str
    member: str
    address: int
    size: int


def pieces_in(link_map: bytes, binary: bytes) -> list[Piece]:
    """Those that take room in the program's file."""
    elf = Elf(binary)
    stored = {os.fsdecode(elf.string(elf.names, s.name)) for s in elf.sections if s.is_stored}
    return [
        Piece(found[1], found[2], int(address, 16), int(size, 16))
        for section, address, size, source in _inputs(os.fsdecode(link_map))
        if section in stored and int(size, 16) and (found := _MEMBER.fullmatch(source))
        if not found[1].endswith(":")  # That is lld's way to name an object's section.
    ]


def own_map(argv: Sequence[str]) -> str | None:
    """The map that a link's command asks for."""
    words = [*linker_words(argv)]
    for word, following in reversed([*zip(words, [*words[1:], ""], strict=True)]):
        if found := re.fullmatch(r"--?Map(?:=(.+))?", word):
            return found[1] or following
    return None


def _inputs(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Each input section's output section, address, size and file."""
    section, is_lld = "", text.lstrip().startswith("VMA")
    for line in text.splitlines():
        if not is_lld:
            if line[:1].strip():
                section = line.split()[0]
            elif found := _GNU_INPUT.fullmatch(line):
                yield section, found[1], found[2], found[3]
        elif found := _LLD_LINE.fullmatch(line):
            if not found[3]:
                section = found[4]
            elif len(found[3]) == 8:
                yield section, found[1], found[2], found[4]
