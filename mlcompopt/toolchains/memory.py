"""What an image takes of the flash and of each memory region."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlcompopt.toolchains.elf import Elf, program_size
from mlcompopt.toolchains.link_map import Gap, LinkMap
from mlcompopt.toolchains.relaxation import OWN_LENGTH, failed_assertions, regions_in

_ASSERTION = "ASSERT "
_PAGE = 4096
"""A wider gap between two sections is taken for free space before a fixed address."""
_LEAST_STEP = 16


@dataclass(frozen=True)
class RegionUsage:
    """Of a region. An `ASSERT` that fails has no figures, and counts as one byte too many."""

    name: str
    used: int
    capacity: int

    @property
    def overflow(self) -> int:
        return max(self.used - self.capacity, 0)

    @property
    def is_assertion(self) -> bool:
        return self.name.startswith(_ASSERTION)


class Footprint(NamedTuple):
    size: int
    """Text plus data. On bare metal, also the padding between them, since that is flashed too."""
    content: int
    """The same without any padding, so that it falls with every byte that is saved."""
    usage: tuple[RegionUsage, ...] = ()
    next_step: int = 0
    """The bytes by which the content must fall for a step of alignment to go, if there is one."""


def shortfall(name: str, excess: int) -> str:
    """The end of a sentence about an image and one of its limits."""
    if name.startswith(_ASSERTION):
        return f"fails the linker script's {name}"
    return f"is {excess:,} bytes too large for {name}"


def footprint(
    binary: bytes, link_map: LinkMap, output: str, scripts: Collection[str], is_bare_metal: bool
) -> Footprint:
    """`output` is what the linker said. Space that is filled up to a fixed address is left out."""
    elf = Elf(binary)
    stored = {each.name: each for each in elf.loaded_sections() if each.content}
    gaps = [gap for gap in link_map.gaps if gap.output in stored]
    free = [gap for gap in gaps if gap.is_free_space]
    size = program_size(binary) - sum(gap.size for gap in free)
    regions, usage = regions_in(output), []
    for name, (used, length) in regions.items():
        if not name.startswith(OWN_LENGTH):
            # The linker counts a fill as used. It lies in the first region that can hold it.
            own = [gap for gap in free if len(stored[gap.output].content) <= used]
            free = [gap for gap in free if gap not in own]
            length = regions.get(OWN_LENGTH + name, (0, length))[1]
            usage.append(RegionUsage(name, used - sum(gap.size for gap in own), length))
    usage += (
        RegionUsage(f'{_ASSERTION}"{text}"', 1, 0) for text in failed_assertions(output, scripts)
    )
    if not is_bare_metal:
        return Footprint(size, size, tuple(usage))
    within, between = [gap for gap in gaps if not gap.is_free_space], list(_gaps_between(elf))
    widest = max([*within, *between], key=lambda gap: gap.size, default=Gap("", 0, 0))
    return Footprint(
        size + sum(gap.size for gap in between),
        size - sum(gap.size for gap in within),
        tuple(usage),
        max(_alignment(widest) - widest.size, 0) if widest.size >= _LEAST_STEP else 0,
    )


def _gaps_between(elf: Elf) -> Iterator[Gap]:
    stored = (each for each in elf.loaded_sections() if each.content)
    for first, second in itertools.pairwise(sorted(stored, key=lambda each: each.load_address)):
        size = second.load_address - first.load_address - len(first.content)
        if 0 < size < _PAGE:
            yield Gap(second.name, second.load_address, size)


def _alignment(gap: Gap) -> int:
    if stated := re.search(r"ALIGN ?\((0x[0-9a-fA-F]+|[1-9]\d*)\)", gap.statement):
        return int(stated[1], 0)
    return min(gap.end & -gap.end or _PAGE, _PAGE)
