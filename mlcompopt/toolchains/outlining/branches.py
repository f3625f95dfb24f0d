"""Makes the branches within a function fewer and shorter."""

from __future__ import annotations

import re
from bisect import bisect_left
from itertools import accumulate

from .instruction import Flow
from .model import Function, Node, Program
from .pairs import pairs
from .target import NEAR, Target
from .thumb import Thumb
from .thumb_registers import FLAGS

_TEST_OF_ZERO = re.compile(r"cmp (r[0-7]), #0")
_LARGEST_CLUSTER = 100
_SLACK = 8
"""The bytes by which a short branch should be within its range, since distances are estimates."""


def estimate_offsets(function: Function, target: Target) -> list[int]:
    """Where the assembler will see each node, leaving out literal pools. It numbers the nodes."""
    nodes = function.nodes
    for index, node in enumerate(nodes):
        node.index = index
    sizes = [target.assembled_size(node.instruction) for node in nodes]
    for node in nodes:
        if node.table and not node.table.section:
            sizes[node.index] += node.table.width * len(node.table.cases)
    branches = [(node, node.target) for node in nodes if node.target]
    for _ in range(2):
        offsets = [0, *accumulate(sizes)]
        for node, to in branches:
            distance = offsets[to.index] - offsets[node.index]
            sizes[node.index] = target.branch_size(node.instruction, distance)
    return [0, *accumulate(sizes)]


def remove_detours(program: Program, functions: list[Function]) -> None:
    """Removes the jumps that GCC put around a literal pool, or after a branch that fell short.

    The layout puts back those that are still needed.
    """
    removed: set[Node] = set()
    for function in functions:
        nodes = function.nodes
        joins = {each for node in nodes for each in node.destinations()}
        for index, node in enumerate(nodes):
            if node.instruction.flow is not Flow.JUMP:
                continue
            previous, following = nodes[index - 1], nodes[index + 1]
            if node.target is following:
                removed.add(node)
            elif (
                previous.target is following
                and previous.instruction.flow is Flow.BRANCH
                and not previous.instruction.text.startswith("cb")
                and not (node in joins or node.is_entry)
            ):
                previous.instruction = program.target.opposite(previous.instruction)
                previous.target = node.target
                removed.add(node)
    program.remove(functions, removed)


def return_at_once(function: Function, target: Target) -> None:
    """Replaces each jump to a short return by that return."""
    for node in function.nodes:
        if node.instruction.flow is Flow.JUMP and node.target:
            there = node.target.instruction
            if there.flow is Flow.RETURN and there.size == target.short and not there.conditional:
                node.instruction, node.target = there, None


def fuse_tests_of_zero(program: Program, functions: list[Function]) -> None:
    """Turns `cmp` and `beq` into `cbz`. The layout splits those that don't reach."""
    target = program.target
    if not (isinstance(target, Thumb) and target.is_thumb2):
        return
    removed: set[Node] = set()
    for function in functions:
        joins = {each for node in function.nodes for each in node.destinations()}
        for test, branch in pairs(function.nodes):
            mnemonic = {"beq": "cbz", "bne": "cbnz"}.get(branch.instruction.text)
            found = mnemonic and _TEST_OF_ZERO.fullmatch(test.instruction.text)
            is_joined = branch in joins or branch.is_entry
            if found and not (branch.live_out & FLAGS or is_joined or test.instruction.fixed):
                branch.instruction = target.decode(f"{mnemonic} {found[1]},")
                removed.add(test)
    program.remove(functions, removed)


def relay_long_branches(program: Program, function: Function) -> None:
    """Lets a long branch go by way of a nearby one to the same place, so that it can be short."""
    _Relays(program, function).choose()


class _Relays:
    def __init__(self, program: Program, function: Function) -> None:
        self.function, self.target = function, program.target
        self.loop_cost = program.settings.loop_cost
        self.offsets = estimate_offsets(function, self.target)
        self.gaps = [
            node
            for node in function.nodes[:-2]
            if not (node.instruction.falls_through or node.table or node.frame.depth is None)
        ]
        """A new jump can go after any of these."""
        self.gap_offsets = [self.offsets[node.index + 1] for node in self.gaps]
        self.added: dict[Node, list[Node]] = {}

    def choose(self) -> None:
        by_target: dict[Node, list[Node]] = {}
        for node in self.function.nodes:
            if node.target:
                by_target.setdefault(node.target, []).append(node)
        for destination, branches in by_target.items():
            # Dealing with each cluster of branches alone keeps the time linear.
            cluster = branches[:1]
            for node in branches[1:]:
                width = self.offsets[node.index] - self.offsets[cluster[0].index]
                if width > 2 * NEAR or len(cluster) == _LARGEST_CLUSTER:
                    self._relay(cluster, destination)
                    cluster = []
                cluster.append(node)
            self._relay(cluster, destination)
        if self.added:
            nodes = self.function.nodes
            self.function.nodes = [n for node in nodes for n in (node, *self.added.get(node, ()))]

    def _size(self, node: Node) -> int:
        return self.offsets[node.index + 1] - self.offsets[node.index]

    def _relay(self, branches: list[Node], destination: Node) -> None:
        long = [node for node in branches if self._size(node) > node.instruction.size]
        if not long or not branches[1:]:
            return
        places = [(node, False) for node in branches]
        gaps = {bisect_left(self.gap_offsets, self.offsets[node.index]) for node in long}
        near = sorted({at for gap in gaps for at in (gap - 1, gap) if 0 <= at < len(self.gaps)})
        places += [(self.gaps[at], True) for at in near]
        savings = {place: self._savings(*place, long) for place in places}
        costs = {place: self._cost(*place, destination) for place in places}
        left = set(long)
        while savings:
            benefits = {
                place: sum(saving for node, saving in each if node in left) - costs[place]
                for place, each in savings.items()
            }
            place = max(benefits, key=benefits.__getitem__)
            if benefits[place] <= 0:
                return
            relay = self._add_jump(place[0], destination) if place[1] else place[0]
            left.discard(relay)
            for node, _ in savings.pop(place):
                if node in left:
                    node.target = relay
                    left.remove(node)
                    savings.pop((node, False), None)
            savings = {place: each for place, each in savings.items() if benefits[place] > 0}

    def _cost(self, node: Node, is_new: bool, destination: Node) -> int:
        distance = self.offsets[destination.index] - self.offsets[node.index + 1]
        return self.target.branch_size(self.target.jump(), distance) if is_new else 0

    def _savings(self, relay: Node, is_new: bool, long: list[Node]) -> list[tuple[Node, int]]:
        """What each branch would save by going to `relay`, or to a new jump after it."""
        takes_all = is_new or relay.instruction.flow is Flow.JUMP
        savings = []
        for node in long:
            if is_new and node.frame != relay.frame:
                continue
            if (node is relay and not is_new) or not (
                takes_all or node.instruction.text == relay.instruction.text
            ):
                continue
            distance = self.offsets[relay.index + is_new] - self.offsets[node.index]
            distance += _SLACK if distance > 2 else -_SLACK
            saving = self._size(node) - self.target.branch_size(node.instruction, distance)
            if node.in_leaf_loop and node.target and node.target.in_leaf_loop:
                saving -= self.loop_cost
            if saving > 0:
                savings.append((node, saving))
        return savings

    def _add_jump(self, gap: Node, destination: Node) -> Node:
        jump = Node(self.target.jump(), gap.frame, destination)
        jump.live_in = destination.live_in
        self.added.setdefault(gap, []).append(jump)
        return jump
