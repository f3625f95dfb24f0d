"""Lays out Thumb code: picks each branch's and table's form, and places the literal pools.

All offsets are upper bounds, so whatever is in range here is in range for the assembler.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import accumulate

from . import pools
from .instruction import Flow
from .model import Function, Node, Program, Table
from .pairs import pairs
from .thumb import Thumb
from .thumb_registers import LR

_MARGINS = (4, 24, 100, 400)
"""Pools make branches longer, which may put a literal out of reach. Then they are placed sooner."""
_THUMB1_CASES = {1: ("uqi", "sqi"), 2: ("uhi", "shi"), 4: ("si", "si")}


class OutOfRangeError(Exception):
    """This function can't be laid out as the passes left it."""

    def __init__(self, function: Function) -> None:
        super().__init__(function.name)
        self.function = function


class Layout:
    def __init__(self, program: Program, label_of: Callable[[Node], str]) -> None:
        self.code: dict[Node, list[str]] = {}
        """The lines for the nodes whose form depends on the layout."""
        self.pools: dict[Node, list[str]] = {}
        """The lines that follow a node."""
        runs: dict[int, list[Function]] = {}
        for function in program.functions():
            runs.setdefault(function.run, []).append(function)
        for functions in runs.values():
            _Run(program, functions, label_of).lay_out(self)


class _Run:
    """Functions that follow each other in one section."""

    def __init__(
        self, program: Program, functions: list[Function], label_of: Callable[[Node], str]
    ) -> None:
        assert isinstance(program.target, Thumb)
        self.program, self.target, self.label_of = program, program.target, label_of
        self.nodes = [node for function in functions for node in function.nodes]
        self.owners = [function for function in functions for _ in function.nodes]
        for index, node in enumerate(self.nodes):
            node.index = index
        starts = {f.name: f.nodes[0] for f in functions if f.name not in program.symbols.weak}
        self.least = [node.instruction.size for node in self.nodes]
        self.omitted = {f.nodes[-2] for f in functions if f.falls_through}
        self.jumps: dict[Node, Node] = {}
        self.switches: list[tuple[Node, Table]] = []
        for node in self.nodes:
            instruction = node.instruction
            if node in self.omitted:
                self.least[node.index] = 0
            elif node.target:
                self.jumps[node] = node.target
            elif node.table and not node.table.section:
                self.switches.append((node, node.table))
            elif instruction.callee in starts and not instruction.falls_through:
                self.jumps[node] = starts[instruction.callee]
                self.least[node.index] = 2
        for previous, function in pairs(functions):
            self.least[previous.nodes[-1].index] = function.padding
        self.sizes: list[int] = []
        self.offsets: list[int] = []
        self.widths: dict[Node, int] = {}

    def lay_out(self, layout: Layout) -> None:
        placement = self._place_pools()
        layout.code.update({node: [] for node in self.omitted})
        for node, destination in self.jumps.items():
            layout.code[node] = self._jump(node, destination)
        for node, table in self.switches:
            layout.code[node] = self._switch(node, table)
        if not self.target.is_thumb2:
            for node in self.nodes:
                jump = node.instruction
                if jump.flow is Flow.TAIL_CALL and node not in layout.code:
                    layout.code[node] = self._far_jump(node, jump.callee, jump.reads)
        placement.write(self.program, self.sizes, layout.code, layout.pools)

    def _place_pools(self) -> pools.Placement:
        self._relax(pools.Placement())
        bare = self.offsets
        culprit = self.owners[0]
        for margin in _MARGINS:
            placement = pools.place(self.program, self.nodes, self.owners, bare, margin)
            self._relax(placement)
            stranded = placement.out_of_reach(self.offsets, self.target.is_thumb2)
            if not stranded:
                return placement
            culprit = self.owners[stranded.index]
        raise OutOfRangeError(culprit)

    def _relax(self, placement: pools.Placement) -> None:
        """Starts from the shortest forms, and lengthens those that don't reach until all do."""
        sizes = self.sizes = list(self.least)
        narrows = "tables" in self.program.settings.passes
        self.widths = {node: 1 if narrows else table.width for node, table in self.switches}
        for node, table in self.switches:
            sizes[node.index] = self._table_size(table, self.widths[node])
        after = [0] * len(sizes)
        for pool in placement.pools:
            after[pool.after.index] = pool.size
        has_grown = True
        while has_grown:
            has_grown = False
            offsets = self.offsets = [0, *accumulate(map(operator.add, sizes, after))]
            wanted = placement.load_sizes(offsets, self.target.is_thumb2)
            for node, destination in self.jumps.items():
                distance = offsets[destination.index] - offsets[node.index]
                wanted.append((node, self.target.branch_size(node.instruction, distance)))
            for node, table in self.switches:
                self.widths[node] = max(self.widths[node], self._least_width(node, table))
                wanted.append((node, self._table_size(table, self.widths[node])))
            for node, size in wanted:
                if size > sizes[node.index]:
                    sizes[node.index], has_grown = size, True

    def _table_size(self, table: Table, width: int) -> int:
        entries = width * len(table.cases)
        if width < 4:
            return 4 + entries + entries % 2
        return (8 if self.target.is_thumb2 else 4) + 2 + entries

    def _distances(self, node: Node, table: Table) -> tuple[int, int]:
        """From the table to its first and its last target."""
        start = self.offsets[node.index] + 4
        distances = [self.offsets[case.index] - start for case in table.cases]
        return min(distances), max(distances)

    def _least_width(self, node: Node, table: Table) -> int:
        first, last = self._distances(node, table)
        for width in (1, 2):
            span = 2 << 8 * width
            if first >= 0 and last < span:
                return width
            if not self.target.is_thumb2 and -span // 2 <= first and last < span // 2:
                return width
        return 4

    def _switch(self, node: Node, table: Table) -> list[str]:
        width, base = self.widths[node], table.label
        labels = [self.label_of(case) for case in table.cases]
        if not self.target.is_thumb2:
            is_signed = self._distances(node, table)[0] < 0
            lines = [f"\tbl __gnu_thumb1_case_{_THUMB1_CASES[width][is_signed]}"]
        elif width == 1:
            lines = [f"\ttbb [pc, {table.index}]"]
        elif width == 2:
            lines = [f"\ttbh [pc, {table.index}, lsl #1]"]
        elif table.base:
            lines = [f"\tadr {table.base}, {base}"]
            lines.append(f"\tldr pc, [{table.base}, {table.index}, lsl #2]")
        else:
            raise OutOfRangeError(self.owners[node.index])
        if width == 4:
            suffix = "+1" if self.target.is_thumb2 else f"-{base}"
            words = (f"\t.word {label}{suffix}" for label in labels)
            return [*lines, "\t.p2align 2", f"{base}:", *words]
        directive = ".byte" if width == 1 else ".2byte"
        entries = (f"\t{directive} ({label}-{base})/2" for label in labels)
        return [*lines, f"{base}:", *entries, "\t.p2align 1"]

    def _jump(self, node: Node, destination: Node) -> list[str]:
        instruction, label = node.instruction, self.label_of(destination)
        size, text = self.sizes[node.index], instruction.text
        lines = []
        if text.startswith("cb"):
            if size == 2:
                return [f"\t{text} {label}"]
            # Wherever there is a `cbz`, the flags are dead.
            lines.append(f"\tcmp {text.split()[1]} #0")
            instruction = self.target.decode("beq" if text.startswith("cbz") else "bne")
            size -= 2
        mnemonic = instruction.text.split()[0]
        if size == 2:
            # Unless it is told, the assembler sometimes keeps a long form that is not needed.
            return [*lines, f"\t{mnemonic}.n {label}"]
        if self.target.is_thumb2:
            return [*lines, f"\t{mnemonic} {instruction.callee or label}"]
        live = instruction.reads if instruction.callee else destination.live_in
        if instruction.flow is not Flow.BRANCH:
            return self._far_jump(node, instruction.callee or label, live)
        jump = [f"\tb.n {label}"] if size == 4 else self._far_jump(node, label, live)
        past = f".Lp{self.program.next_number()}"
        return [*lines, f"\t{self.target.opposite(instruction).text}.n {past}", *jump, f"{past}:"]

    def _far_jump(self, node: Node, label: str, live: int) -> list[str]:
        if live & 1 << LR:
            raise OutOfRangeError(self.owners[node.index])
        return [f"\tbl {label}"]
