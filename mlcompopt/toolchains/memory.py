"""What an image takes of each memory region, as its linker counts, but without its fill."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from mlcompopt.toolchains.elf import Elf, program_size
from mlcompopt.toolchains.linker_script import Relaxation, symbol

_ALLOC, _TLS, _NOBITS, _LOAD = 2, 0x400, 8, 1
_TRAILER = 64
"""So many bytes, such as a checksum, may follow a fill."""
_PATTERN, _LEAST_FILL, _SECTOR = 4, 8, 1024


class Region(msgspec.Struct, frozen=True):
    name: str
    origin: int
    capacity: int


@dataclass(frozen=True)
class Usage:
    """Of a region, or of the limit in an `ASSERT` that fails."""

    name: str
    used: int
    capacity: int

    @property
    def overflow(self) -> int:
        return max(self.used - self.capacity, 0)


class Layout(msgspec.Struct, frozen=True):
    """What stays the same from one build of an image to the next."""

    regions: tuple[Region, ...] = ()
    filled: tuple[str, ...] = ()
    """The sections that are filled up to a fixed address."""


class Footprint(NamedTuple):
    size: int
    """Text plus data, without fill, and without the padding between sections."""
    usage: tuple[Usage, ...]


class _Placed(NamedTuple):
    name: str
    address: int
    load_address: int
    size: int
    content: bytes


def layout_of(binary: bytes, region_names: Sequence[str], relaxation: Relaxation) -> Layout:
    """`binary` comes from a link that was `asking_for` these regions."""
    elf = Elf(binary)
    values = {each.name: each.value for each in elf.symbols()}
    regions = [
        Region(name, values[origin], values[symbol("length", at)] - relaxation.room.get(name, 0))
        for at, name in enumerate(region_names)
        if (origin := symbol("origin", at)) in values
    ]
    ends = [each.origin + each.capacity + relaxation.room.get(each.name, 0) for each in regions]
    filled = []
    for section in _placed(elf):
        end, fill = section.load_address + section.size, _fill(elf, section)
        to_region_end = any(0 <= each - end <= _TRAILER for each in ends)
        # Less than this is more likely the padding before an aligned address.
        to_address = -end % _SECTOR <= _TRAILER and fill >= _SECTOR * (4 if regions else 1)
        if fill and (to_region_end or to_address):
            filled.append(section.name)
    return Layout(tuple(regions), tuple(filled))


def footprint(binary: bytes, layout: Layout, relaxation: Relaxation) -> Footprint:
    if not (layout.regions or layout.filled or relaxation):
        return Footprint(program_size(binary), ())
    elf = Elf(binary)
    ends = {region: region.origin for region in layout.regions}
    fills = dict.fromkeys(ends, 0)
    size = program_size(binary)
    for section in _placed(elf):
        fill = _fill(elf, section) if section.name in layout.filled else 0
        size -= fill
        for address in {section.address, section.load_address}:
            if region := _region_at(address, ends, relaxation):
                ends[region] = max(ends[region], address + section.size)
                fills[region] += fill
    usage = [Usage(r.name, ends[r] - r.origin - fills[r], r.capacity) for r in ends]
    values = {each.name: each.value for each in elf.symbols()} if relaxation.asserts else {}
    for number, message in enumerate(relaxation.asserts):
        used, capacity = (values.get(symbol(name, number), 0) for name in ("used", "capacity"))
        origin = max((r.origin for r in ends if 0 < capacity - r.origin <= r.capacity), default=0)
        usage.append(Usage(f'ASSERT "{message}"', used - origin, capacity - origin))
    return Footprint(size, tuple(usage))


def loaded_bytes(binary: bytes) -> list[tuple[str, int, bytes]]:
    """What two builds of a program have in common, if only their debug information differs."""
    elf = Elf(binary)
    start, step = struct.unpack_from(elf.order + ("40xQ10xH" if elf.wide else "32xI10xH"), binary)
    ends = (each.offset + each.size for each in elf.sections if each.kind != _NOBITS)
    appended = binary[max([start + step * len(elf.sections), *ends]) :]
    sections = (each for each in _placed(elf) if each.name != ".note.gnu.build-id")
    return [*((each.name, each.address, each.content) for each in sections), ("", 0, appended)]


def _region_at(address: int, ends: dict[Region, int], relaxation: Relaxation) -> Region | None:
    """What runs on from a region's end belongs to it still, even inside the next region."""
    for region, end in ends.items():
        overflows = end > region.origin + region.capacity and region.name in relaxation.room
        if overflows and 0 <= address - end <= _TRAILER:
            return region
    inside = [each for each in ends if 0 <= address - each.origin < each.capacity]
    beyond = [
        each
        for each in ends
        if 0 <= address - each.origin < each.capacity + relaxation.room.get(each.name, 0)
    ]
    return max(inside or beyond, key=lambda each: each.origin, default=None)


def _placed(elf: Elf) -> Iterator[_Placed]:
    layout = "32xQ14xHH" if elf.wide else "28xI10xHH"
    start, step, count = struct.unpack_from(elf.order + layout, elf.data)
    entry = struct.Struct(elf.order + ("I4xQ8xQQ" if elf.wide else "II4xII"))
    segments = [entry.unpack_from(elf.data, start + step * index) for index in range(count)]
    for section in elf.sections:
        has_content = section.kind != _NOBITS
        if section.flags & _ALLOC and section.size and (has_content or not section.flags & _TLS):
            loads = (
                address + section.offset - offset
                for kind, offset, address, size in segments
                if has_content and kind == _LOAD and 0 <= section.offset - offset < size
            )
            yield _Placed(
                elf.string(elf.names, section.name).decode(errors="replace"),
                section.address,
                next(loads, section.address),
                section.size,
                elf.data[section.offset : section.offset + section.size * has_content],
            )


def _fill(elf: Elf, section: _Placed) -> int:
    """The length of the longest run of one pattern near the end that no symbol accounts for."""
    content, longest = section.content, (0, 0)
    for end in range(len(content), max(len(content) - _TRAILER, _LEAST_FILL) - 1, -1):
        pattern = content[end - _PATTERN : end]
        if (end > longest[0] and longest[1]) or content[end - 2 * _PATTERN : end] != 2 * pattern:
            continue
        start, stride = end, len(content)
        while stride:  # Content repeats itself wherever it equals itself shifted by a pattern.
            at = start - stride
            if at >= 0 and content[at : end - _PATTERN] == content[at + _PATTERN : end]:
                start = at
            else:
                stride //= 2
        longest = max(longest, (start, end), key=lambda run: run[1] - run[0])
    start, end = (section.address + each for each in longest)
    if start < end:
        owned = (elf.start_of(s) + s.size for s in elf.symbols() if s.size and s.value < end)
        start = max([start, *owned])
    return end - start if end - start >= _LEAST_FILL else 0
