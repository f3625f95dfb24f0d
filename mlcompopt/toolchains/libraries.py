"""The members of prebuilt libraries that a link has taken, and how those were compiled."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.toolchains.archive import is_archive, read_archive
from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.link_map import LinkMap

_FUNCTION, _FILE = 2, 4
_PRODUCER = re.compile(rb"GNU C\S* \d[^\0]*|clang version [^\0]*")
_WORTH_A_REMARK = 0.02
"""The share of a program from which a library's flags matter."""


class LinkedMember(NamedTuple):
    library: str
    name: str
    content: bytes
    size: int
    """Its bytes in the program."""

    @property
    def source(self) -> str:
        """The name of the file that it was compiled from."""
        return next((s.name for s in Elf(self.content).symbols() if s.info & 15 == _FILE), "")

    @property
    def flags(self) -> list[str]:
        """As its debug information has them, if it has that."""
        found = _PRODUCER.search(self.content)
        return [word for word in os.fsdecode(found[0] if found else b"").split() if word[0] == "-"]

    @property
    def has_sections(self) -> bool:
        elf = Elf(self.content)
        functions = (each for each in elf.symbols() if each.info & 15 == _FUNCTION and each.section)
        return all(elf.name_of(elf.sections[each.section]) != ".text" for each in functions)


def linked_members(link_map: LinkMap, copies: Mapping[str, Path]) -> list[LinkedMember]:
    """Those in C. `copies` has the libraries that lie with the project, by their files' names."""
    sizes, paths = Counter[tuple[str, str]](), dict(copies)
    for section in link_map.sections:
        if section.member and not section.name.startswith((".debug", ".comment", ".ARM.attr")):
            sizes[section.member] += section.size
            paths.setdefault(section.member[0], Path(section.file.rpartition("(")[0]))
    members = (
        LinkedMember(library, each.name, each.content, sizes[library, each.name])
        for library, path in sorted(paths.items())
        if path.is_absolute() and path.is_file() and is_archive(path)
        for each in read_archive(path)
        if (library, each.name) in sizes and each.content.startswith(b"\x7fELF")
    )
    return [member for member in members if member.source.endswith(".c")]


def wasteful(members: Sequence[LinkedMember], program_size: int) -> Iterator[tuple[str, str]]:
    """Each library that takes much of the program and wasn't built for size, with how it was."""
    for library in sorted({member.library for member in members} - {"libgcc.a"}):
        own = [member for member in members if member.library == library]
        levels = Counter(f for member in own for f in member.flags if f.startswith("-O"))
        faults = [f"at {f}" for f, _ in levels.most_common(1) if f not in ("-Os", "-Oz")]
        if not all(member.has_sections for member in own):
            faults.append("without sections")
        if faults and sum(member.size for member in own) >= _WORTH_A_REMARK * program_size:
            yield library, " and ".join(faults)
