"""What the passes know of an instruction, whichever instruction set it is from."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

SYMBOL = re.compile(r"(?<![\w$.%])[A-Za-z_.$\x80-\U0010ffff][\w.$\x80-\U0010ffff]*")


class NotUnderstoodError(Exception):
    """The assembly holds something unknown, so the function or file around it stays as it is."""


class Flow(enum.Enum):
    """Where control goes after an instruction."""

    NEXT = enum.auto()
    CALL = enum.auto()
    BRANCH = enum.auto()
    """To a label, or on to the next instruction."""
    JUMP = enum.auto()
    SWITCH = enum.auto()
    """To one of the labels of a jump table."""
    RETURN = enum.auto()
    TAIL_CALL = enum.auto()
    INDIRECT = enum.auto()
    """To the address in a register, which is a function or a label whose address is taken."""
    STOP = enum.auto()


FALLS_THROUGH = (Flow.NEXT, Flow.CALL, Flow.BRANCH)
LEAVES = (Flow.RETURN, Flow.TAIL_CALL, Flow.INDIRECT)


class Instruction(NamedTuple):
    """One instruction. Sets of registers and flags are masks, with the target's own numbering."""

    text: str
    """Normalised. A branch lacks its label, and a load from a literal pool ends in `=VALUE`."""
    size: int
    """Its bytes. For a branch or a literal load, those of the shortest form."""
    reads: int = 0
    writes: int = 0
    """All that it may change."""
    kills: int = 0
    """The part of `writes` whose earlier value is certainly lost."""
    flow: Flow = Flow.NEXT
    ordered: bool = False
    """It accesses memory or may trap, so it keeps its order among others that do."""
    fixed: bool = False
    """It must stay where it is."""
    callee: str = ""
    link: int = 0
    """The number of the register in which a call leaves its return address."""
    symbols: tuple[str, ...] = ()
    """The symbols whose addresses it takes."""
    literal: tuple[str, ...] = ()
    """The words that it needs in a literal pool."""
    covers: int = 0
    """How many of the following instructions it makes conditional, as Thumb's IT does."""
    conditional: bool = False
    stack: int | None = 0
    """What it adds to the stack pointer, or None if that isn't a constant."""
    stores: tuple[tuple[int, int], ...] = ()
    """The registers that it stores on the stack, with offsets from the stack pointer before it."""
    loads: tuple[tuple[int, int], ...] = ()

    @property
    def plain_callee(self) -> str:
        """Without a suffix that asks for the PLT."""
        return self.callee.partition("(")[0].partition("@")[0]

    @property
    def falls_through(self) -> bool:
        return self.conditional or self.flow in FALLS_THROUGH


END = Instruction("", 0, flow=Flow.STOP, fixed=True)
"""Stands after each function's last instruction, to carry the labels that are there."""


def mask_of(numbers: Iterable[int]) -> int:
    mask = 0
    for number in numbers:
        mask |= 1 << number
    return mask
