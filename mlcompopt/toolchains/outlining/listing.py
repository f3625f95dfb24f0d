"""All instructions of a program in one row, with what the search for sequences asks of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from .instruction import Flow
from .model import Function, Node, Program
from .pairs import pairs
from .target import NEAR

LONGEST = 200
"""The most instructions in a sequence."""


class Listing:
    """Each list and array has an entry for each node, at the node's `index`.

    The functions' liveness must be up to date. They may be from several files.
    """

    def __init__(self, program: Program, functions: Sequence[Function]) -> None:
        self.target, self.settings = program.target, program.settings
        self.nodes = [node for function in functions for node in function.nodes]
        self.owners = [function for function in functions for _ in function.nodes]
        for index, node in enumerate(self.nodes):
            node.index = index
        self.worth: list[float] = [node.instruction.size for node in self.nodes]
        """The bytes that go if the node goes."""
        self.addresses = [0, *accumulate(node.instruction.size for node in self.nodes)]
        """Estimates, with one more for the end."""
        self.spans = {f: (f.nodes[0].index, f.nodes[-1].index) for f in functions}
        self.referrers: dict[int, list[int]] = {}
        self.closed = bytearray(len(self.nodes) + 1)
        """No sequence can have this node in it, other than as its first."""
        self.reframes = bytearray(len(self.nodes))
        """It changes the frame, which the unwinder's description of the function follows."""
        self.saves = bytearray(len(self.nodes))
        self.covered = bytearray(len(self.nodes))
        """It is in a region of its function's exception table."""
        self.taken = bytearray(len(self.nodes))
        """It is part of a site that has been chosen."""
        by_name = {function.name: function for function in functions}
        for function in functions:
            self._survey(function, by_name)
        self.busy = {link: self._busy(link) for link in self.target.links}
        """For each link register, the nodes at which it can't be used."""
        first, last = self.target.links[0], self.target.links[-1]
        self.all_busy = bytes(map(min, self.busy[first], self.busy[last]))

    def _survey(self, function: Function, by_name: dict[str, Function]) -> None:
        nodes, addresses, worth = function.nodes, self.addresses, self.worth
        self.closed[nodes[0].index] = True
        loads: list[Node] = []
        is_covered = False
        for node in nodes if function.has_handlers else ():
            is_covered = node.starts_region or (is_covered and not node.ends_region)
            self.covered[node.index] = is_covered
        for node, following in pairs(nodes):
            instruction, index = node.instruction, node.index
            if node.is_entry or node.ends_region:
                self.closed[index] = True
            if node.frame is not following.frame and instruction.flow is Flow.NEXT:
                self.reframes[index] = node.frame != following.frame
                self.saves[index] = len(following.frame.saved) > len(node.frame.saved)
            if instruction.stack != 0:
                self.reframes[index] = True
            if instruction.literal:
                loads.append(node)
            elif node.target:
                self.referrers.setdefault(node.target.index, []).append(index)
                distance = addresses[node.target.index] - addresses[index]
                worth[index] = self.target.branch_size(instruction, distance)
            elif instruction.callee in by_name:
                callee = by_name[instruction.callee]
                if abs(addresses[callee.nodes[0].index] - addresses[index]) < NEAR:
                    is_jump = instruction.flow is Flow.TAIL_CALL and callee.run == function.run
                    if is_jump or self._linker_shortens(node):
                        worth[index] = self.target.short
            for each in node.destinations() if not node.target else ():
                self.closed[each.index] = True
        if function.falls_through:
            worth[nodes[-2].index] = 0
        uses = Counter(node.instruction.literal for node in loads)
        for node in loads:
            instruction = node.instruction
            worth[node.index] += self.pool_bytes(node) / uses[instruction.literal]

    def _linker_shortens(self, node: Node) -> bool:
        return self.target.linker_shortens and node.instruction.link in (0, self.target.link)

    def pool_bytes(self, node: Node) -> int:
        instruction = node.instruction
        if instruction.literal and instruction.symbols:
            return self.settings.address_bytes
        return 4 * len(instruction.literal)

    def _busy(self, link: int) -> bytearray:
        mask = 1 << link
        needs_saving = link == self.target.link
        return bytearray(
            (node.live_in | node.instruction.writes) & mask != 0
            or (needs_saving and not node.frame.link_is_saved)
            for node in self.nodes
        )
