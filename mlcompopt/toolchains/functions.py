"""The bytes that each function accounts for, in an object and in the program that it goes into."""

import bisect
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mlcompopt.toolchains.elf import ARM, EXECUTE, REL, RELA, Elf, Symbol

_FUNCTION, _SECTION, _WEAK = 2, 3, 2
_INDEX_HEADER, _INDEX_ENTRY = 12, 8
_OUTLINED = re.compile(r"OUTLINED_FUNCTION_|outlined_ir_func_\d+")

Places = Mapping[str, list[tuple[int, int]]]
"""For each function of a name in a linked program: its address, and its length once indexed."""


class Function(NamedTuple):
    """A function of an object."""

    size: int
    """With its unwind, exception and jump tables, and its part of the outliner's functions."""
    mergeable: bool
    """Whether the linker keeps one copy of it for all modules, as with templates."""
    length: int
    """Of its own instructions."""
    checksum: int
    references: Mapping[str, int]
    """How often it calls or names each function, as far as the object leaves that to the link."""


class LinkedFunction(NamedTuple):
    """A function of a program."""

    size: int
    copies: int
    """How many functions the link has folded into these bytes."""
    address: int = 0


def functions_of(data: bytes) -> dict[str, Function]:
    """An object's functions, by symbol. Some tables and calls show only with function sections."""
    elf = Elf(data)
    symbols = elf.symbols()
    titles = [*map(elf.name_of, elf.sections)]

    # Aliases share an address. The section is named after the one that has the body.
    bodies: dict[tuple[int, int], Symbol] = {}
    for symbol in symbols:
        if symbol.info & 15 == _FUNCTION and 0 < symbol.section < len(titles):
            place = symbol.section, elf.start_of(symbol)
            if place not in bodies or titles[symbol.section].endswith(symbol.name):
                bodies[place] = symbol
    sizes = {symbol.name: symbol.size for symbol in bodies.values()}
    places = sorted(bodies)

    def owner(section: int, offset: int) -> str | None:
        at = bisect.bisect_right(places, (section, offset)) - 1
        return bodies[places[at]].name if at >= 0 and places[at][0] == section else None

    def target(number: int) -> str | None:
        if number >= len(symbols):  # Some targets, such as 64-bit MIPS, pack it differently.
            return None
        symbol = symbols[number]
        if symbol.info & 15 in (_FUNCTION, _SECTION) and symbol.section:
            return owner(symbol.section, symbol.value)
        return None if symbol.section else symbol.name

    references: defaultdict[str, Counter[str]] = defaultdict(Counter)
    code = bytearray(data)
    for section, title in zip(elf.sections, titles, strict=True):
        if section.is_text and not section.flags & EXECUTE:
            while title and title not in sizes:
                title = title.partition(".")[2]
            if title:
                sizes[title] += section.size
        elif section.kind in (REL, RELA) and titles[section.info] == ".eh_frame":
            for number, size in elf.frame_entries(section):
                if number < len(symbols) and (name := owner(symbols[number].section, 0)):
                    sizes[name] += size
        elif section.kind in (REL, RELA) and elf.sections[section.info].flags & EXECUTE:
            for offset, number, _ in elf.relocations(section):
                if elf.machine == ARM and number < len(symbols) and not symbols[number].name:
                    # Its addend is in the code, and says where in its section the data lies.
                    at = elf.sections[section.info].offset + offset
                    code[at : at + 4] = bytes(4)
                if (name := owner(section.info, offset)) and (callee := target(number)):
                    references[name][callee] += callee != name
    _charge_outlined(sizes, references)

    functions = {}
    for (section_index, start), symbol in bodies.items():
        if symbol.name in sizes:
            start += elf.sections[section_index].offset
            functions[symbol.name] = Function(
                sizes[symbol.name],
                symbol.info >> 4 == _WEAK,
                symbol.size,
                zlib.crc32(code[start : start + symbol.size]),
                dict(+references[symbol.name]),
            )
    return functions


def _charge_outlined(sizes: dict[str, int], references: defaultdict[str, Counter[str]]) -> None:
    """Shares out each of the outliner's functions among its calls. Their names mean nothing."""
    callers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, callees in references.items():
        for callee, count in callees.items():
            if count and _OUTLINED.match(callee):
                callers[callee][name] = count
    # A later round of outlining takes code from an earlier one's functions, so those go first.
    for outlined in sorted(callers.keys() & sizes.keys(), key=len, reverse=True):
        users = {name: count for name, count in callers[outlined].items() if name in sizes}
        left, calls = sizes.pop(outlined), sum(users.values())
        for name, count in users.items():
            part = left * count // calls
            left, calls = left - part, calls - count
            sizes[name] += part
            del references[name][outlined]
            references[name].update({k: n * count for k, n in references[outlined].items()})


def places_of(binary: bytes, is_clangs: bool = True) -> Places:
    """Clang gives each function on Arm an unwind entry, and GCC only those that need one."""
    elf, places = Elf(binary), defaultdict(list)
    # The link indexes unwind tables, and merges Arm's entries for code that can't unwind.
    index = _INDEX_ENTRY * bool(elf.content(".eh_frame_hdr")[_INDEX_HEADER:])
    index -= _INDEX_ENTRY * (is_clangs and elf.machine == ARM and not elf.content(".ARM.extab"))
    for symbol in elf.symbols():
        if symbol.info & 15 == _FUNCTION and symbol.section:
            places[symbol.name].append((symbol.value, symbol.size + index))
    return dict(places)


def weigh(objects: Iterable[Mapping[str, Function]], places: Places) -> dict[str, LinkedFunction]:
    """The objects' functions that the link has kept, at the length that relaxation left them."""
    tables: dict[str, int] = {}
    for functions in objects:
        for name, function in functions.items():
            tables.setdefault(name, function.size - function.length)
    kept = tables.keys() & places.keys()
    folded = Counter(address for name in kept for address, _ in places[name])
    return {
        name: LinkedFunction(
            sum(length + tables[name] for _, length in places[name]),
            min(folded[address] for address, _ in places[name]),
            places[name][0][0],
        )
        for name in kept
    }
