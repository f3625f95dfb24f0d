"""ELF files and their sizes, for 32 and 64 bits and either byte order."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from mlcompopt.toolchains.process import ToolError

_WRITE, _ALLOC, EXECUTE, _TLS = 1, 2, 4, 0x400
_LOAD = 1
_SYMTAB, RELA, _NOBITS, REL, _SYMTAB_SHNDX = 2, 4, 8, 9, 18
ARM = 40
_EXTENDED_INDEX = 0xFFFF
_TIMES = re.compile(rb"[A-Z][a-z]{2} [ \d]\d \d{4}|\d\d:\d\d:\d\d")


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int

    @property
    def is_stored(self) -> bool:
        """Whether the program has it in memory, and the file has its content."""
        return bool(self.flags & _ALLOC) and self.kind != _NOBITS

    @property
    def is_text(self) -> bool:
        return bool(self.flags & _ALLOC and (self.flags & EXECUTE or not self.flags & _WRITE))


class LoadedSection(NamedTuple):
    """A section that a program has in memory."""

    name: str
    address: int
    load_address: int
    size: int
    content: bytes


class Relocation(NamedTuple):
    offset: int
    symbol: int
    addend: int


class Symbol(NamedTuple):
    name: str
    value: int
    size: int
    info: int
    section: int


class Elf:
    def __init__(self, data: bytes) -> None:
        if data[:4] != b"\x7fELF":
            raise ToolError(
                "The compiler's output is not an ELF object. Only ELF targets can be measured; "
                "check the command's target, and that it has no -flto or -emit-llvm."
            )
        self.data = data
        try:
            self.wide = data[4] == 2
            self.order = "<" if data[5] == 1 else ">"
            (self.machine,) = struct.unpack_from(self.order + "18xH", data)
            layout = "40xQ10xHHH" if self.wide else "32xI10xHHH"
            start, step, count, names = struct.unpack_from(self.order + layout, data)
            entry = struct.Struct(self.order + ("IIQQQQII" if self.wide else "8I"))
            # Past 65,279 sections, the true count and index are kept in the first one.
            first = _Section(*entry.unpack_from(data, start))
            self.sections = [
                _Section(*entry.unpack_from(data, start + step * index))
                for index in range(count or first.size)
            ]
            self.names = self.sections[first.link if names == _EXTENDED_INDEX else names]
        except (struct.error, IndexError) as error:
            raise ToolError("The ELF file is cut short. Check for a full disk.") from error

    def string(self, table: _Section, offset: int) -> bytes:
        start = table.offset + offset
        return self.data[start : self.data.index(b"\0", start)]

    def name_of(self, section: _Section) -> str:
        return os.fsdecode(self.string(self.names, section.name))

    @property
    def entry(self) -> int:
        return int(struct.unpack_from(self.order + ("24xQ" if self.wide else "24xI"), self.data)[0])

    def loaded_sections(self) -> Iterator[LoadedSection]:
        layout = "32xQ14xHH" if self.wide else "28xI10xHH"
        start, step, count = struct.unpack_from(self.order + layout, self.data)
        entry = struct.Struct(self.order + ("I4xQ8xQQ" if self.wide else "II4xII"))
        segments = [entry.unpack_from(self.data, start + step * index) for index in range(count)]
        for section in self.sections:
            is_local_to_threads = section.flags & _TLS and not section.is_stored
            if section.flags & _ALLOC and section.size and not is_local_to_threads:
                loads = (
                    address + section.offset - offset
                    for kind, offset, address, size in segments
                    if section.is_stored and kind == _LOAD and 0 <= section.offset - offset < size
                )
                content = self.bytes_of(section) if section.is_stored else b""
                address = next(loads, section.address)
                yield LoadedSection(
                    self.name_of(section), section.address, address, section.size, content
                )

    def bytes_of(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def content(self, name: str) -> bytes:
        """Of the sections of that name."""
        named = (s for s in self.sections if self.string(self.names, s.name) == name.encode())
        return b"".join(self.data[s.offset : s.offset + s.size] for s in named)

    def rows(self, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        content = self.data[section.offset : section.offset + section.size]
        return struct.iter_unpack(self.order + layout, content)

    def symbols(self) -> list[Symbol]:
        table = next((section for section in self.sections if section.kind == _SYMTAB), None)
        if table is None:
            return []
        if self.wide:
            rows = [(n, v, z, i, s) for n, i, s, v, z in self.rows(table, "IBxHQQ")]
        else:
            rows = [(n, v, z, i, s) for n, v, z, i, s in self.rows(table, "IIIBxH")]
        names = self.sections[table.link]
        found = [Symbol(os.fsdecode(self.string(names, row[0])), *row[1:]) for row in rows]
        for section in self.sections:
            if section.kind == _SYMTAB_SHNDX:
                for number, (index,) in enumerate(self.rows(section, "I")):
                    if index:
                        found[number] = found[number]._replace(section=index)
        return found

    def start_of(self, function: Symbol) -> int:
        """On 32-bit Arm, the lowest bit of a function's address only says that it is Thumb."""
        return function.value & ~1 if self.machine == ARM else function.value

    def relocations(self, section: _Section) -> Iterator[Relocation]:
        """An addend that is kept in the code itself counts as 0."""
        layout = ("QQq" if self.wide else "IIi")[: 3 if section.kind == RELA else 2]
        shift = 32 if self.wide else 8
        for offset, info, *addend in self.rows(section, layout):
            yield Relocation(offset, info >> shift, sum(addend))

    def frame_entries(self, relocations: _Section) -> Iterator[tuple[int, int]]:
        """Yields the symbol and the size of each entry of an `.eh_frame` section."""
        frames = self.sections[relocations.info]
        targets = {each.offset: each.symbol for each in self.relocations(relocations)}
        at = 0
        while at + 8 <= frames.size:
            length, parent = struct.unpack_from(self.order + "II", self.data, frames.offset + at)
            if parent and at + 8 in targets:
                yield targets[at + 8], length + 4
            at += length + 4


def object_size(data: bytes) -> int:
    """What llvm-size calls `text`: the allocated sections that are executable or read-only."""
    return sum(section.size for section in Elf(data).sections if section.is_text)


def program_size(data: bytes) -> int:
    """What llvm-size calls `text` plus `data`, which is what an image takes of flash."""
    return sum(
        section.size
        for section in Elf(data).sections
        if section.is_text or (section.flags & _ALLOC and section.kind != _NOBITS)
    )


def loaded_bytes(binary: bytes) -> list[tuple[str, int, bytes]]:
    """What two builds of a program have in common, if only their debug information differs."""
    elf = Elf(binary)
    start, step = struct.unpack_from(elf.order + ("40xQ10xH" if elf.wide else "32xI10xH"), binary)
    ends = (each.offset + each.size for each in elf.sections if each.kind != _NOBITS)
    appended = binary[max([start + step * len(elf.sections), *ends]) :]
    sections = (each for each in elf.loaded_sections() if each.name != ".note.gnu.build-id")
    return [*((each.name, each.address, each.content) for each in sections), ("", 0, appended)]


def program_digest(binary: bytes) -> str:
    """Stands for what a program loads, but for the date and the time of its build."""
    state = hashlib.sha256()
    for name, address, content in loaded_bytes(binary):
        state.update(f"{name!a} {address}".encode() + _TIMES.sub(b"", content))
    return state.hexdigest()[:16]
