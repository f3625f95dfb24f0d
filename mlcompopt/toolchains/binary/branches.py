"""Finds the calls in a section of machine code, and the addresses that it loads.

A disassembler would take longer than the link. So this matches the few encodings that matter in
whole arrays, and the caller keeps only the matches that lead to the start of a function.
"""

import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlcompopt.toolchains.elf import LoadedSection

Numbers = NDArray[np.int64]
POINTER = -1
"""The target of a branch through a register."""


AVR, XTENSA = 83, 94
_POINTER_CALLS = {
    AVR: re.compile(rb"[\x09\x19][\x94\x95]"),
    XTENSA: re.compile(rb"[\xc0\xd0\xe0\xf0][\0-\x0f]\0"),
}
"""Of machines whose other calls are known by their relocations alone."""


class Use(enum.IntEnum):
    CALL = 0
    JUMP = 1
    ADDRESS = 2
    SHORT_JUMP = 3
    """Two bytes of x86 code that may as well be the middle of another instruction."""


class Matches(NamedTuple):
    """Both the sites and the targets count from the start of the code, unless `absolute`."""

    use: Use
    sites: Numbers
    targets: Numbers
    absolute: bool = False


def may_call_pointer(code: bytes, machine: int) -> bool:
    """For a machine whose code isn't decoded. If nothing is known of it, any function may."""
    return machine not in _POINTER_CALLS or bool(_POINTER_CALLS[machine].search(code))


def avr_tail_calls(code: bytes) -> int:
    """How often AVR code jumps through a pointer."""
    return sum(code[at : at + 2] in (b"\x09\x94", b"\x19\x94") for at in range(0, len(code), 2))


def xtensa(sites: Iterable[int], sections: Sequence[LoadedSection]) -> Iterator[tuple[int, int]]:
    """Takes the addresses of instructions.

    Yields each call and jump, and each load of a literal.
    """

    def word_at(address: int, length: int) -> int:
        starts = ((address - each.address, each.content) for each in sections)
        found = (content[at : at + length] for at, content in starts if 0 <= at < len(content))
        return int.from_bytes(next(found, b""), "little")

    for site in sorted(set(sites)):
        word = word_at(site, 3)
        distance = (word >> 6 ^ 1 << 17) - (1 << 17)
        if word & 15 == 5:
            yield site, (site & ~3) + 4 + 4 * distance
        elif word & 63 == 6:
            yield site, site + 4 + distance
        elif word & 15 == 1:
            yield site, word_at((site + 3 & ~3) + 4 * ((word >> 8) - (1 << 16)), 4)


def x86(code: bytes, address: int, wide: bool) -> Iterator[Matches]:
    padded = code + bytes(8)
    b = np.frombuffer(padded, np.uint8)
    dwords = np.ndarray(len(code) + 4, "<i4", padded, strides=(1,))
    first, second = b[: len(code)], b[1 : len(code) + 1]

    def relative(use: Use, where: NDArray[np.bool_], length: int) -> Matches:
        at = np.flatnonzero(where)
        return Matches(use, at, at + length + 4 + dwords[at + length])

    yield relative(Use.CALL, first == 0xE8, 1)
    yield relative(Use.JUMP, first == 0xE9, 1)
    yield relative(Use.JUMP, (first == 0x0F) & (second >> 4 == 8), 2)
    at = np.flatnonzero((first == 0xEB) | (first >> 4 == 7))
    yield Matches(Use.SHORT_JUMP, at, at + 2 + b[at + 1].view(np.int8))
    at = np.flatnonzero((dwords >= address) & (dwords < address + len(code)))
    yield Matches(Use.ADDRESS, at, dwords[at].astype(np.int64), absolute=True)
    if wide:  # The last two lead to a slot of the global offset table.
        yield relative(Use.ADDRESS, (first == 0x8D) & (second & 0xC7 == 5), 2)
        yield relative(Use.CALL, (first == 0xFF) & (second == 0x15), 2)
        yield relative(Use.JUMP, (first == 0xFF) & (second == 0x25), 2)
    at = np.flatnonzero(first == 0xFF)
    at = at[(b[at - 1] != 0xFF) & (b[at + 1] & 0xC7 != 5)]  # Not the end of a negative number.
    yield _through_pointer(Use.CALL, at[b[at + 1] & 0x38 == 0x10])
    yield _through_pointer(Use.JUMP, at[b[at + 1] & 0x38 == 0x20])


def aarch64(code: bytes, address: int) -> Iterator[Matches]:
    w, at = _units(code, 4)
    for use, opcode in ((Use.CALL, 0x25), (Use.JUMP, 0x05)):
        i = w >> 26 == opcode
        yield Matches(use, at[i], at[i] + 4 * _signed(w[i], 26))
    yield _through_pointer(Use.CALL, at[w & 0xFEFFF000 == 0xD63F0000])
    yield _through_pointer(Use.JUMP, at[w & 0xFEFFF000 == 0xD61F0000])
    offset = _signed(w >> 3 & 0x1FFFFC | w >> 29 & 3, 21)
    i = w & 0x9F000000 == 0x10000000  # adr
    yield Matches(Use.ADDRESS, at[i], at[i] + offset[i])
    for high, low in _pairs(w & 0x9F000000 == 0x90000000, w >> 22 == 0x244, w & 31, w >> 5 & 31):
        page = (address + at[high] & ~0xFFF) + (offset[high] << 12)
        yield Matches(Use.ADDRESS, at[high], page + (w[low] >> 10 & 0xFFF), absolute=True)


def arm(code: bytes) -> Iterator[Matches]:
    w, at = _units(code, 4)
    target = at + 8 + 4 * _signed(w, 24)
    is_branch, exchanges = w >> 25 & 7 == 5, w >> 28 == 15
    links = exchanges | (w >> 24 & 1 == 1)
    target += np.where(exchanges, w >> 23 & 2, 0)
    for use, i in ((Use.CALL, is_branch & links), (Use.JUMP, is_branch & ~links)):
        yield Matches(use, at[i], target[i])
    yield _through_pointer(Use.CALL, at[w & 0x0FFFFFF0 == 0x012FFF30])
    value, register = w >> 4 & 0xF000 | w & 0xFFF, w >> 12 & 15
    for low, high in _pairs(w >> 20 & 0xFF == 0x30, w >> 20 & 0xFF == 0x34, register, register):
        yield Matches(Use.ADDRESS, at[low], (value[high] << 16 | value[low]) & ~1, absolute=True)


def thumb(code: bytes, entries: Numbers) -> Iterator[Matches]:
    h, at = _units(code, 2)
    starts = _instruction_starts(h >> 11 >= 0x1D, entries // 2)
    h, n, at = h[starts], np.roll(h, -1)[starts], at[starts]
    i = (h >> 11 == 0x1E) & (n >> 15 == 1)
    a, b, site = h[i], n[i], at[i]
    sign, j1, j2 = a >> 10 & 1, b >> 13 & 1, b >> 11 & 1
    far = sign << 23 | (j1 ^ sign ^ 1) << 22 | (j2 ^ sign ^ 1) << 21 | (a & 0x3FF) << 11 | b & 0x7FF
    near = sign << 19 | j2 << 18 | j1 << 17 | (a & 0x3F) << 11 | b & 0x7FF
    form, target = b & 0x5000, site + 4 + 2 * _signed(far, 24)
    for use, i, targets in (
        (Use.CALL, form == 0x5000, target),
        (Use.CALL, form == 0x4000, (site + 4 & ~3) + 2 * _signed(far, 24)),
        (Use.JUMP, form == 0x1000, target),
        (Use.JUMP, (form == 0) & (a >> 7 & 7 != 7), site + 4 + 2 * _signed(near, 20)),
    ):
        yield Matches(use, site[i], targets[i])
    i = h >> 11 == 0x1C
    yield Matches(Use.JUMP, at[i], at[i] + 4 + 2 * _signed(h[i], 11))
    yield _through_pointer(Use.CALL, at[h & 0xFF87 == 0x4780])
    yield _through_pointer(Use.JUMP, at[(h & 0xFF87 == 0x4700) & (h != 0x4770)])
    value = (h & 15) << 12 | (h >> 10 & 1) << 11 | (n >> 12 & 7) << 8 | n & 0xFF
    register = n >> 8 & 15
    for low, high in _pairs(h & 0xFBF0 == 0xF240, h & 0xFBF0 == 0xF2C0, register, register):
        yield Matches(Use.ADDRESS, at[low], (value[high] << 16 | value[low]) & ~1, absolute=True)


def riscv(code: bytes, entries: Numbers, wide: bool) -> Iterator[Matches]:
    h, at = _units(code, 2)
    starts = _instruction_starts(h & 3 == 3, entries // 2)
    w, at = (h | np.roll(h, -1) << 16)[starts], at[starts]
    opcode, rd, rs1 = w & 0x7F, w >> 7 & 31, w >> 15 & 31
    upper, lower = _signed(w & ~0xFFF, 32), _signed(w >> 20, 12)
    is_far = (opcode == 0x67) & (np.roll(opcode, 1) == 0x17)
    for use, links in ((Use.CALL, rd != 0), (Use.JUMP, rd == 0)):
        j, site = w[i := (opcode == 0x6F) & links], at[i]
        offset = j >> 11 & 0x100000 | j >> 20 & 0x7FE | j >> 9 & 0x800 | j & 0xFF000
        yield Matches(use, site, site + _signed(offset, 21))
        i = is_far & links
        yield Matches(use, at[i], at[i] - 4 + np.roll(upper, 1)[i] + lower[i])
    for use, pattern in ((Use.JUMP, 0xA001), (Use.CALL, 0x2001))[: 1 if wide else 2]:
        c, site = w[i := w & 0xE003 == pattern], at[i]
        offset = c >> 1 & 0xB40 | c >> 7 & 0x10 | c << 2 & 0x400 | c << 1 & 0x80
        yield Matches(use, site, site + _signed(offset | c >> 2 & 0xE | c << 3 & 0x20, 12))
    by_register = (opcode == 0x67) & ~is_far
    yield _through_pointer(
        Use.CALL, at[by_register & (rd == 1) | (w & 0xF07F == 0x9002) & (rd > 0)]
    )
    # Registers 1 and 5 hold return addresses.
    yield _through_pointer(Use.JUMP, at[(w & 0xF07F == 0x8002) & (rd != 1) & (rd != 5)])
    for first, absolute in ((0x37, True), (0x17, False)):  # lui or auipc, and then addi
        for high, low in _pairs(opcode == first, w & 0x707F == 0x13, rd, rs1):
            value = upper[high] + lower[low]
            value = value & 0xFFFFFFFF if absolute else value + at[high]
            yield Matches(Use.ADDRESS, at[high], value, absolute)


def _units(code: bytes, size: int) -> tuple[Numbers, Numbers]:
    units = np.frombuffer(code, f"<u{size}", len(code) // size).astype(np.int64)
    return units, size * np.arange(len(units))


def _signed(values: Numbers, bits: int) -> Numbers:
    sign = 1 << bits - 1
    return (values & 2 * sign - 1 ^ sign) - sign


def _through_pointer(use: Use, sites: Numbers) -> Matches:
    return Matches(use, sites, np.full_like(sites, POINTER), absolute=True)


def _instruction_starts(is_long: NDArray[np.bool_], entries: Numbers) -> NDArray[np.bool_]:
    """Which halfwords start an instruction, given those that would start a long one.

    Whatever follows any other halfword is a start. From there, long instructions alternate.
    """
    index, certain = np.arange(len(is_long)), np.roll(~is_long, 1)
    certain[entries[entries < len(index)]] = True
    since: Numbers = index - np.maximum.accumulate(np.where(certain, index, 0))
    return since & 1 < 1


def _pairs(
    first: NDArray[np.bool_], second: NDArray[np.bool_], written: Numbers, read: Numbers
) -> Iterator[tuple[Numbers, Numbers]]:
    """The two halves of an address, which are built in one register a few instructions apart."""
    left = np.flatnonzero(first)
    for distance in range(1, 9):
        left = left[left + distance < len(first)]
        found = second[left + distance] & (read[left + distance] == written[left])
        yield left[found], left[found] + distance
        left = left[~found]
