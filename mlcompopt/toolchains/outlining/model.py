"""An assembly file as the passes see it: functions, each a list of nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .instruction import Flow, Instruction

if TYPE_CHECKING:
    from .settings import Settings
    from .symbols import Symbols
    from .target import Target

PREFIX = "OUTLINED_FUNCTION_"


class Frame(NamedTuple):
    """How to find the caller's registers, as things stand before an instruction."""

    link: int
    """The register in which the return address came."""
    depth: int | None = 0
    """The bytes of stack in use, or None if the frame is more than this class can describe."""
    saved: tuple[tuple[int, int], ...] = ()
    """Saved registers, with their offsets from the stack pointer at the function's entry."""
    link_is_saved: bool = False


class String(NamedTuple):
    lines: list[str]
    size: int


@dataclass(eq=False)
class Table:
    """A jump table."""

    cases: list[Node]
    width: int
    """The bytes of an entry."""
    label: str
    index: str = ""
    """On Thumb, the register that selects the entry."""
    base: str = ""
    """On Thumb-2, the register that may hold the address of a table of words."""
    section: str = ""
    """If it is among the constants and not in the code, its section's name and flags."""
    relative: bool = False


class Node:
    """An instruction in its place."""

    __slots__ = (
        *("instruction", "notes", "target", "table", "exits", "is_entry", "starts_region"),
        *("ends_region", "frame", "live_in", "live_out", "in_leaf_loop", "index", "successor"),
    )

    def __init__(self, instruction: Instruction, frame: Frame, target: Node | None = None) -> None:
        self.instruction = instruction
        self.notes: Sequence[str] = ()
        """The labels, directives and comments ahead of it."""
        self.target = target
        self.table: Table | None = None
        self.exits: Sequence[Node] = ()
        """Where the outlined function that it calls may go on, other than by returning."""
        self.is_entry = False
        """Control can arrive from elsewhere: it is a landing pad, or its address is taken."""
        self.starts_region = False
        self.ends_region = False
        """A region of the exception table ends just ahead of it."""
        self.frame = frame
        self.live_in = self.live_out = 0
        self.in_leaf_loop = False
        self.index = 0
        """Its place in the list that a pass is working on."""
        self.successor: Node | None = None
        """Once it is removed, the node that took its place."""

    def destinations(self) -> Sequence[Node]:
        """The nodes that it may jump to."""
        if self.target:
            return (self.target,)
        return self.table.cases if self.table else self.exits


@dataclass(eq=False)
class Section:
    name: str
    directive: str
    is_grouped: bool = False
    """It is in a COMDAT group, so the linker may take another file's copy."""
    pieces: int = 0
    """How many functions and other things put bytes into it."""
    is_closed: bool = False
    """Nothing may be added, since inline assembly relies on a literal pool at its end."""
    roots: frozenset[str] = frozenset()
    """The linker keeps it if it keeps any of these sections."""


@dataclass(eq=False)
class Function:
    """A function that is fully understood. Its last node is `END`."""

    name: str
    section: Section
    run: int
    """Functions with the same number follow each other in a section, with nothing between."""
    header: list[str]
    nodes: list[Node]
    footer: list[str]
    unwinding: str = ""
    """The tables that the image has for it: none, "ehabi", "cantunwind" or "eh_frame"."""
    has_handlers: bool = False
    has_frame_pointer: bool = False
    is_nested: bool = False
    is_hot: bool = False
    is_outlined: bool = False
    has_exits: bool = False
    """It is outlined, and some of its branches lead back into its caller."""
    is_final: bool = False
    """No sequence may be taken from it: it has exits, or other files have the same code."""
    always_live: int = 0
    live_at_exit: int = 0
    """What its callers rely on, beyond the calling convention."""
    ahead: list[Function] = field(default_factory=list)
    behind: list[Function] = field(default_factory=list)
    """The outlined functions that are placed around it."""
    precedes: Function | None = None
    """The function that it is placed directly ahead of, so that it needs no jump to get there."""
    origin: str = ""
    """Its own name, or for an outlined function that of one which it was taken from."""

    @property
    def falls_through(self) -> bool:
        """Its last instruction is a jump to the next function, and is left out."""
        return self.precedes is not None and self.nodes[-2].instruction.callee == self.precedes.name

    @property
    def padding(self) -> int:
        """The most bytes that its alignment can put ahead of it."""
        found = (re.match(r"\t\.(?:p2)?align\s(\d+)", line) for line in self.header)
        return sum(max(2 ** int(power[1]) - 2, 0) for power in found if power)

    def with_neighbours(self) -> Iterator[Function]:
        for function in self.ahead:
            yield from function.with_neighbours()
        yield self
        for function in self.behind:
            yield from function.with_neighbours()


@dataclass(eq=False)
class Program:
    """One assembly file."""

    target: Target
    settings: Settings
    symbols: Symbols
    parts: list[list[str] | Function]
    """Its functions, and the lines between them."""
    has_cfi: bool
    context: str = ""
    """The directives that choose the instruction set. Only files that agree on it share code."""
    shared: dict[str, tuple[Function, tuple[str, ...]]] = field(default_factory=dict)
    """The shared functions that it has by name, with their sequences."""
    strings: dict[str, String] = field(default_factory=dict)
    """The strings that go into literal pools, by their labels."""
    removed_returns: set[str] = field(default_factory=set)
    """The labels by which debug information knows the return addresses of removed calls."""
    serial: int = 0

    def functions(self) -> list[Function]:
        """All that have code, in the order in which they are written."""
        own = (part for part in self.parts if isinstance(part, Function))
        return [each for part in own for each in part.with_neighbours() if len(each.nodes) > 1]

    def next_number(self) -> int:
        self.serial += 1
        return self.serial

    def remove(self, functions: Iterable[Function], removed: set[Node]) -> None:
        """Takes nodes out. Their labels, and the jumps to them, pass to the next that stays.

        `functions` must include all that jump to those nodes.
        """
        functions = list(functions)
        for function in functions:
            if not removed.isdisjoint(function.nodes):
                self._remove_from(function, removed)
        for function in functions:
            for node in function.nodes:
                if node.target:
                    node.target = node.target.successor or node.target
                elif node.table:
                    node.table.cases = [case.successor or case for case in node.table.cases]
                elif node.exits:
                    node.exits = [each.successor or each for each in node.exits]

    def _remove_from(self, function: Function, removed: set[Node]) -> None:
        staying: list[Node] = []
        waiting: list[Node] = []
        for node in function.nodes:
            if waiting and waiting[-1].instruction.flow is not Flow.NEXT:
                self.removed_returns.update(n[:-1] for n in node.notes if n.startswith(".LVL"))
            if node in removed:
                waiting.append(node)
                continue
            if waiting:
                node.notes = [note for each in (*waiting, node) for note in each.notes]
                for each in waiting:
                    each.successor = node
                    node.is_entry |= each.is_entry
                    node.starts_region |= each.starts_region
                    node.ends_region |= each.ends_region
                waiting = []
            staying.append(node)
        function.nodes = staying
