"""What a linked file offers to others and takes from them, and the hardening that it declares."""

import os
import struct
from typing import NamedTuple

from mlcompopt.toolchains.elf import ARM, REL, RELA, Elf

X86, X86_64, AARCH64, RISCV = 3, 62, 183, 243
FUNCTION, INDIRECT_FUNCTION = 2, 10
LOCAL, GLOBAL, WEAK = 0, 1, 2
_DYNSYM, _VERSYM, _IN_GROUP = 11, 0x6FFFFFFF, 0x200
_FEATURES = {
    (X86, 0xC0000002): ("CET's IBT", "CET's shadow stack"),
    (X86_64, 0xC0000002): ("CET's IBT", "CET's shadow stack"),
    (AARCH64, 0xC0000000): ("BTI", "PAC", "GCS"),
    (RISCV, 0xC0000000): ("landing pads", "the shadow stack"),
}


class Dynamic(NamedTuple):
    """A symbol of the dynamic table."""

    name: str
    info: int
    defined: bool
    versioned: bool


def dynamic_symbols(elf: Elf) -> list[Dynamic]:
    tables = {section.kind: section for section in elf.sections}
    if (table := tables.get(_DYNSYM)) is None:
        return []
    versions = [row[0] for row in elf.rows(tables[_VERSYM], "H")] if _VERSYM in tables else []
    return [
        Dynamic(
            os.fsdecode(elf.string(elf.sections[table.link], name)),
            info,
            section != 0,
            number < len(versions) and versions[number] > 1,
        )
        for number, (name, info, section) in enumerate(
            elf.rows(table, "IBxH16x" if elf.wide else "I8xBxH")
        )
    ]


def table_entries(elf: Elf, symbols: list[Dynamic], by_address: dict[int, str]) -> dict[int, str]:
    """The symbol that each PLT entry and each slot of the global offset table leads to.

    `by_address` names the resolvers of a static program's indirect functions.
    """
    titled = {elf.string(elf.names, section.name): section for section in elf.sections}
    slots, lazy = dict[int, str](), list[str]()
    for title, section in titled.items():
        if section.kind in (REL, RELA) and section.address:
            rows = elf.rows(section, ("Q" if elf.wide else "I") * (2 + (section.kind == RELA)))
            for place, info, *addend in rows:
                number = info >> (32 if elf.wide else 8)
                known = 0 < number < len(symbols)
                name = symbols[number].name if known else by_address.get(sum(addend), "")
                lazy += [name] * title.endswith(b".plt")
                if name:
                    slots[place] = name
    entries = {}
    if elf.machine == X86_64:
        for title in titled.keys() & {b".plt", b".plt.sec", b".plt.got", b".iplt"}:
            code, start, at = elf.content(title.decode()), titled[title].address, -1
            while (at := code.find(b"\xff\x25", at + 1)) >= 0:
                slot = start + at + 6 + int.from_bytes(code[at + 2 : at + 6], "little", signed=True)
                if slot in slots:
                    entries[start + (at & ~7)] = slots[slot]
        return slots | entries
    if (table := titled.get(b".plt")) and lazy:
        header = 16 if elf.machine == X86 else 32
        if elf.machine == ARM and table.size != header + 16 * len(lazy):
            header = 20  # GNU ld's.
        step = (table.size - header) // len(lazy)
        entries = {table.address + header + step * n: name for n, name in enumerate(lazy) if name}
    return entries


def weak_functions(content: bytes) -> list[str]:
    """Those that an object defines weakly, but for templates. Empty for any other file."""
    if not content.startswith(b"\x7fELF") or content[16:18] not in (b"\1\0", b"\0\1"):
        return []
    elf = Elf(content)
    return [
        each.name
        for each in elf.symbols()
        if each.info == WEAK << 4 | FUNCTION
        and 0 < each.section < len(elf.sections)
        and not elf.sections[each.section].flags & _IN_GROUP
    ]


def declared_hardening(elf: Elf) -> frozenset[str]:
    """What the GNU property note says that all of the code supports."""
    note, at = elf.content(".note.gnu.property"), 16
    found, step = set[str](), 8 if elf.wide else 4
    while at + 12 <= len(note):
        kind, size, bits = struct.unpack_from(elf.order + "III", note, at)
        names = _FEATURES.get((elf.machine, kind), ())
        found |= {name for bit, name in enumerate(names) if bits >> bit & 1}
        at += 8 + -(-size // step) * step
    return frozenset(found)
