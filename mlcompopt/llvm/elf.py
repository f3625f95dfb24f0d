"""Sizes of ELF files and of the functions in them, for 32 and 64 bits and either byte order."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from mlcompopt.llvm.process import ToolError

_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_SYMTAB, _RELA, _REL, _SYMTAB_SHNDX = 2, 4, 9, 18
_FUNCTION, _WEAK = 2, 2
_EXTENDED_INDEX = 0xFFFF


class FunctionSize(NamedTuple):
    size: int
    mergeable: bool
    """Whether the linker keeps one copy of it for all modules, as with templates."""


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
    def is_text(self) -> bool:
        return bool(self.flags & _ALLOC and (self.flags & _EXECUTE or not self.flags & _WRITE))


class _Symbol(NamedTuple):
    name: int
    value: int
    size: int
    info: int
    section: int


class _Elf:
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

    def rows(self, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        content = self.data[section.offset : section.offset + section.size]
        return struct.iter_unpack(self.order + layout, content)

    def symbols(self, table: _Section) -> list[_Symbol]:
        if self.wide:
            found = [_Symbol(n, v, z, i, s) for n, i, s, v, z in self.rows(table, "IBxHQQ")]
        else:
            found = [_Symbol(*row) for row in self.rows(table, "IIIBxH")]
        for section in self.sections:
            if section.kind == _SYMTAB_SHNDX:
                for number, (index,) in enumerate(self.rows(section, "I")):
                    if index:
                        found[number] = found[number]._replace(section=index)
        return found

    def frame_entries(self, relocations: _Section) -> Iterator[tuple[int, int]]:
        """Yields the symbol and the size of each entry of an `.eh_frame` section."""
        frames = self.sections[relocations.info]
        layout = ("Q" if self.wide else "I") * (3 if relocations.kind == _RELA else 2)
        shift = 32 if self.wide else 8
        targets = {row[0]: row[1] >> shift for row in self.rows(relocations, layout)}
        at = 0
        while at + 8 <= frames.size:
            length, parent = struct.unpack_from(self.order + "II", self.data, frames.offset + at)
            if parent and at + 8 in targets:
                yield targets[at + 8], length + 4
            at += length + 4


def object_size(data: bytes) -> int:
    """What llvm-size calls `text`: the allocated sections that are executable or read-only."""
    return sum(section.size for section in _Elf(data).sections if section.is_text)


def function_sizes(data: bytes) -> dict[bytes, FunctionSize]:
    """The bytes that each function of an object accounts for, by its symbol.

    Given `-ffunction-sections`, they include its unwind, exception and jump tables.
    """
    elf = _Elf(data)
    table = next((section for section in elf.sections if section.kind == _SYMTAB), None)
    if table is None:
        return {}
    symbols = elf.symbols(table)
    titles = [elf.string(elf.names, section.name) for section in elf.sections]

    # Aliases share an address. The section is named after the one that has the body.
    bodies: dict[tuple[int, int], tuple[bytes, _Symbol]] = {}
    for symbol in symbols:
        if symbol.info & 15 == _FUNCTION and 0 < symbol.section < len(titles):
            name, place = elf.string(elf.sections[table.link], symbol.name), symbol.value
            if (symbol.section, place) not in bodies or titles[symbol.section].endswith(name):
                bodies[symbol.section, place] = name, symbol
    sizes = {name: symbol.size for name, symbol in bodies.values()}
    owners = {symbol.section: name for name, symbol in bodies.values()}

    for section, title in zip(elf.sections, titles, strict=True):
        if section.is_text and not section.flags & _EXECUTE:
            while title and title not in sizes:
                title = title.partition(b".")[2]
            if title:
                sizes[title] += section.size
        elif section.kind in (_REL, _RELA) and titles[section.info] == b".eh_frame":
            for number, size in elf.frame_entries(section):
                # Some targets, such as 64-bit MIPS, pack the symbol's number differently.
                if number < len(symbols) and (owner := owners.get(symbols[number].section)):
                    sizes[owner] += size
    return {
        name: FunctionSize(sizes[name], symbol.info >> 4 == _WEAK)
        for name, symbol in bodies.values()
    }
