"""A function of an object as a list of instructions that doesn't depend on where anything lies.

Two builds have a function instruction for instruction alike if its listings are equal. That is told
from the objects, since a link changes the distances in them, and may shorten a call.
"""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mlcompopt.toolchains.binary import frames, linkage
from mlcompopt.toolchains.binary.graph import isa_of
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.elf import REL, RELA, Elf, Relocation, Symbol

_BRANCH = re.compile(
    r"(b|bl|blx|cbn?z|tbn?z|b\.?(eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le))(\.[wn])?"
    r"|j\w+|call|loop\w*"
)
_NUMBER = re.compile(r"#?-?\b(0x[0-9a-f]+|\d+)\b")
_LITERAL = re.compile(r"\[pc(?:, #(-?\w+))?\]")
_FROM_RIP = re.compile(r"rip ([+-]) (\w+)")
_MADE_UP = re.compile(r"(\.(s?rodata|s?data|s?bss|text|literal|tbss|tdata))\b.*")
_MAPPING = re.compile(r"\$[atdx]")


class Instruction(NamedTuple):
    mnemonic: str
    operands: str
    targets: tuple[str, ...] = ()
    """The symbols that it refers to. Data without a name goes by the sort of its section."""


class ObjectCode:
    def __init__(self, content: bytes) -> None:
        self._elf = elf = Elf(content)
        self._symbols = elf.symbols()
        self.functions: defaultdict[str, list[Symbol]] = defaultdict(list)
        """With their clones and parts, by their `stem`."""
        self._starts: dict[tuple[int, int], str] = {}
        self._marks: defaultdict[int, list[tuple[int, bool]]] = defaultdict(list)
        for symbol in sorted(self._symbols):
            if symbol.info & 15 == linkage.FUNCTION and 0 < symbol.section < len(elf.sections):
                self.functions[stem(symbol.name)].append(symbol)
                self._starts.setdefault((symbol.section, elf.start_of(symbol)), stem(symbol.name))
            elif _MAPPING.match(symbol.name):
                bisect.insort(self._marks[symbol.section], (symbol.value, symbol.name[1] == "d"))

    def section_of(self, function: Symbol) -> str:
        return self._elf.name_of(self._elf.sections[function.section])

    def listing(self, function: Symbol) -> list[Instruction]:
        elf = self._elf
        isa = "thumb" if elf.start_of(function) != function.value else isa_of(elf)
        listed = []
        for start, end, is_data in self._runs(function):
            code = bytes(self._code(function.section)[start:end])
            if is_data or not isa:
                targets = self._targets(function, start, end)
                listed.append(Instruction("data", self._masked(function, start, end), targets))
                continue
            for at, length, mnemonic, operands in frames.instructions(code, isa):
                if not mnemonic.endswith("nop"):
                    span = start + at, start + at + length
                    listed.append(self._settled(function, start, span, mnemonic, operands))
        return listed

    def _runs(self, function: Symbol) -> Iterator[tuple[int, int, bool]]:
        """The function's stretches of instructions and of data."""
        start = self._elf.start_of(function)
        end, is_data, marks = start + function.size, False, self._marks[function.section]
        for at, begins_data in marks[bisect.bisect(marks, (start, True)) :]:
            if at >= end:
                break
            yield start, at, is_data
            start, is_data = at, begins_data
        yield start, end, is_data

    def _settled(
        self, function: Symbol, base: int, span: tuple[int, int], mnemonic: str, operands: str
    ) -> Instruction:
        """Puts names and values in the place of distances. Those count from `base`."""
        start, section = self._elf.start_of(function), function.section
        if targets := self._targets(function, *span):
            return Instruction(mnemonic, _NUMBER.sub("", operands), targets)
        if found := _LITERAL.search(operands):
            ahead = 4 if start != function.value else 8
            at = (span[0] + ahead & ~3) + int(found[1] or "0", 0)
            value = self._masked(function, at, at + 4)
            return Instruction(
                mnemonic, _LITERAL.sub(value, operands), self._targets(function, at, at + 4)
            )
        place, last = None, operands.rpartition(" ")[2]
        if found := _FROM_RIP.search(operands):
            place = span[1] + int(found[1] + found[2], 0)
        elif _BRANCH.fullmatch(mnemonic) and _NUMBER.fullmatch(last):
            distance = int(last.removeprefix("#"), 0) & 0xFFFFFFFF
            place = base + (distance ^ 1 << 31) - (1 << 31)
        if place is None:
            return Instruction(mnemonic, operands)
        rest = _NUMBER.sub("", operands)
        if start <= place < start + function.size:
            return Instruction(mnemonic, f"{rest}{place - span[0]:+}")
        return Instruction(mnemonic, rest, (self._starts.get((section, place), "?"),))

    def _masked(self, function: Symbol, start: int, end: int) -> str:
        """The bytes in hexadecimal, less the addends that some machines keep among them."""
        code = bytearray(self._code(function.section)[start:end])
        for each in self._within(function.section, start, end):
            if not each.addend and not self._symbols[each.symbol].name and isa_of(self._elf):
                code[each.offset - start : each.offset - start + 4] = bytes(4)
        return (code[::-1] if self._elf.order == "<" else code).hex()

    def _targets(self, function: Symbol, start: int, end: int) -> tuple[str, ...]:
        found = (each for each in self._within(function.section, start, end) if each.symbol)
        return tuple(self._name(function, each) for each in found)

    def _name(self, function: Symbol, relocation: Relocation) -> str:
        symbol = self._symbols[relocation.symbol]
        has_section = 0 < symbol.section < len(self._elf.sections)
        if not has_section or (symbol.name and not symbol.name.startswith(".L")):
            return stem(symbol.name)
        place = symbol.value + relocation.addend
        offset = place - self._elf.start_of(function)
        if symbol.section == function.section and 0 <= offset < function.size:
            return f"{offset:+}"
        # On x86, a distance counts from the end of its four bytes.
        names = (self._starts.get((symbol.section, place + ahead)) for ahead in (0, 4))
        return next(filter(None, names), _MADE_UP.sub(r"\1", self.section_of(symbol)))

    def _within(self, section: int, start: int, end: int) -> list[Relocation]:
        found = self._relocations.get(section, [])
        return found[bisect.bisect_left(found, (start,)) : bisect.bisect_left(found, (end,))]

    @functools.cached_property
    def _relocations(self) -> dict[int, list[Relocation]]:
        tables = (each for each in self._elf.sections if each.kind in (REL, RELA))
        return {table.info: sorted(self._elf.relocations(table)) for table in tables}

    def _code(self, section: int) -> memoryview:
        place = self._elf.sections[section]
        return memoryview(self._elf.data)[place.offset : place.offset + place.size]
