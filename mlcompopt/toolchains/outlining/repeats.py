"""Finds the sequences of instructions that occur more than once.

A sequence grows backwards from its last instruction, the anchor. Places that end in the same
instructions form a group, and each step splits a group by the instruction that comes before.
That walks the suffix tree of the reversed code without building it, and allows two things that
a suffix array doesn't: an instruction may pass independent ones to join a sequence, and a
sequence may hold branches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, Tuple  # noqa: UP035

from .instruction import LEAVES, Flow, Instruction
from .listing import LONGEST, Listing
from .model import Frame, Node

Place = Tuple[int, int, int, float]  # noqa: UP006
"""Where a sequence occurs: its anchor, `top`, `gathered`, and the bytes that it is worth there.

All nodes after `top` up to the anchor are in the sequence. So is node `top - k` if bit `k` of
`gathered` is set. The nodes that those pass stay behind, ahead of the call.
"""
_Options = Tuple[Tuple[int, int, int, float], ...]  # noqa: UP006
"""The ways to extend a place: the step, how far `top` moves, the new `gathered`, and the bytes."""
_MEMORY = 1 << 100


class Step(NamedTuple):
    """An instruction of a sequence."""

    instruction: Instruction
    pool_bytes: int
    frame: Frame | None
    """Only the steps of a tail have one."""
    distance: int | None
    """For a branch within the sequence, how many instructions on its target is."""
    exit: Node | None
    """For a branch out of the sequence, its target."""
    before: int
    after: int
    """How many instructions the sequence must have on each side of this one."""


class Repeat(NamedTuple):
    step: Step
    rest: Repeat | None
    last: Step
    length: int
    size: int
    """Its bytes, with those of its literals."""
    places: list[Place]

    def steps(self) -> list[Step]:
        steps, repeat = [self.step], self.rest
        while repeat:
            steps.append(repeat.step)
            repeat = repeat.rest
        return steps


def first_of(place: Place) -> int:
    """The index of the first node that the place covers."""
    _, top, gathered, _ = place
    return top + 1 - gathered.bit_length()


class Finder:
    """Finds either tails, which are jumped to, or sequences that are called."""

    def __init__(self, listing: Listing, tails: bool, exits: bool) -> None:
        self.listing, self.tails, self.exits = listing, tails, exits
        self.steps: list[Step] = []
        self._numbers: dict[Hashable, int] = {}
        self._inner: list[tuple[int, ...] | None] = [None] * len(listing.nodes)
        self._passable = bytearray(len(listing.nodes))
        self._options: list[_Options | None] = [None] * len(listing.nodes)
        self._distinct_options: dict[_Options, _Options] = {}

    def anchors(self, indices: Iterable[int]) -> dict[int, list[Place]]:
        """The places of all sequences of one instruction, by the number of that step."""
        groups: defaultdict[int, list[Place]] = defaultdict(list)
        worth = self.listing.worth
        for index in indices:
            for number in self._steps_at(index, is_anchor=True):
                groups[number].append((index, index - 1, 0, worth[index]))
        return groups

    def repeats(self, groups: dict[int, list[Place]]) -> Iterator[Repeat]:
        """All that have two places or more, and whose branches and IT blocks are whole."""
        pending: list[tuple[Repeat | None, int, list[Place], int]]
        pending = [(None, 0, places, number) for number, places in groups.items() if places[1:]]
        while pending:
            rest, needed, places, number = pending.pop()
            repeat = self.extended(rest, number, places)
            if repeat is None or self._continues_alike(places):
                continue
            needed = max(needed, repeat.length + repeat.step.before)
            if repeat.length >= needed:
                yield repeat
            if repeat.length < LONGEST:
                pending += [(repeat, needed, *child) for child in self._split(repeat)]

    def extended(self, rest: Repeat | None, number: int, places: list[Place]) -> Repeat | None:
        step = self.steps[number]
        length, size = (rest.length, rest.size) if rest else (0, 0)
        if step.after > length:
            return None
        size += step.instruction.size + step.pool_bytes + (2 if step.exit else 0)
        return Repeat(step, rest, rest.last if rest else step, length + 1, size, places)

    def extensions(self, places: list[Place]) -> dict[int, list[Place]]:
        """For each step that can come first, the places that can be extended by it."""
        children: defaultdict[int, list[Place]] = defaultdict(list)
        known = self._options
        for anchor, top, gathered, worth in places:
            options = None if gathered else known[top]
            if options is None:
                options = self._find_options(top, gathered)
            for number, shift, next_gathered, more in options:
                children[number].append((anchor, top - shift, next_gathered, worth + more))
        return children

    def _split(self, repeat: Repeat) -> Iterator[tuple[list[Place], int]]:
        """Gives each place to one longer sequence: the most frequent that it can be part of."""
        children = [
            (places, number)
            for number, places in self.extensions(repeat.places).items()
            if len(places) > 1 and self.steps[number].after <= repeat.length
        ]
        if len(children) < 2:
            yield from children
            return
        children.sort(key=lambda child: -len(child[0]))
        given: set[int] = set()
        for places, number in children:
            left = [place for place in places if place[0] not in given]
            if len(left) > 1:
                given.update(place[0] for place in left)
                yield left, number

    def _continues_alike(self, places: list[Place]) -> bool:
        """Whether one instruction follows at all places, so that a later anchor finds more."""
        if self.tails:
            return False
        listing = self.listing
        nodes = listing.nodes
        following = nodes[places[0][0] + 1].instruction
        if following.flow is not Flow.NEXT or following.conditional or following.covers:
            return False
        for anchor, _, _, _ in places:
            after = anchor + 1
            if (
                nodes[after].instruction is not following
                or after in listing.referrers
                or not self._inner_steps(anchor)
                or not self._inner_steps(after)
            ):
                return False
        return True

    def _find_options(self, top: int, gathered: int) -> _Options:
        listing = self.listing
        nodes, worth = listing.nodes, listing.worth
        shift = 1
        while gathered >> shift & 1:
            shift += 1
        numbers = self._inner_steps(top)
        options = [(number, shift, gathered >> shift, worth[top]) for number in numbers]
        reads = writes = needed = 0
        for offset in range(listing.settings.window + 1):
            index = top - offset
            if gathered >> offset & 1:
                continue
            steps = self._inner_steps(index)
            if not self._passable[index]:
                break
            node = nodes[index]
            instruction = node.instruction
            its_reads = instruction.reads | (_MEMORY if instruction.ordered else 0)
            its_writes = instruction.writes | (_MEMORY if instruction.ordered else 0)
            is_free = offset and not (its_writes & (reads | needed) or its_reads & writes)
            if is_free and steps and steps[0] not in numbers:
                numbers += steps
                options.append((steps[0], 0, gathered | 1 << offset, worth[index]))
            reads, writes = reads | its_reads, writes | its_writes
            # Two writes of the same flags may change places if nothing reads the second.
            needed |= instruction.writes & node.live_out
        found = tuple(options)
        if not gathered:
            self._options[top] = self._distinct_options.setdefault(found, found)
        return found

    def _inner_steps(self, index: int) -> tuple[int, ...]:
        numbers = self._inner[index]
        if numbers is None:
            listing = self.listing
            numbers = ()
            if not listing.closed[index + 1]:
                numbers = self._steps_at(index, is_anchor=False)
                instruction = listing.nodes[index].instruction
                self._passable[index] = not (
                    instruction.flow is not Flow.NEXT
                    or instruction.fixed
                    or instruction.conditional
                    or instruction.covers
                    or listing.reframes[index]
                    or index + 1 in listing.referrers
                    or listing.nodes[index + 1].starts_region
                )
            self._inner[index] = numbers
        return numbers

    def _steps_at(self, index: int, is_anchor: bool) -> tuple[int, ...]:
        """The steps that a node can be. A branch may stay within a sequence, or leave it."""
        listing = self.listing
        node = listing.nodes[index]
        instruction = node.instruction
        if instruction.fixed or not self._may_move(index, is_anchor):
            return ()
        before, after = int(instruction.conditional), instruction.covers
        if is_anchor:
            if listing.nodes[index + 1].instruction.conditional:
                return ()
        elif referrers := listing.referrers.get(index + 1):
            before, after = max(before, index - referrers[0]), max(after, referrers[-1] - index)
        if not node.target:
            return (self._number(index, None, None, before, after),)
        distance = node.target.index - index
        # In a sequence that is called, a branch may lead to the return at the end.
        reach = distance if self.tails else distance - 1
        numbers = [self._number(index, distance, None, max(before, -distance), max(after, reach))]
        if self.exits and len(listing.referrers[node.target.index]) > 1:
            numbers.append(self._number(index, None, node.target, before, after))
        return tuple(numbers)

    def _may_move(self, index: int, is_anchor: bool) -> bool:
        listing = self.listing
        node, function = listing.nodes[index], listing.owners[index]
        instruction = node.instruction
        flow = instruction.flow
        if self.tails:
            if node.frame.depth is None or (is_anchor and instruction.falls_through):
                return False
            if flow is Flow.INDIRECT:
                return node.frame.depth == 0 and not any(n.is_entry for n in function.nodes)
            # What may throw has to stay with the exception table that says what happens then.
            if instruction.ordered and listing.covered[index]:
                return False
            return not (function.has_handlers and flow is Flow.CALL)
        if flow is Flow.CALL:
            return is_anchor and node.frame.link_is_saved | (
                instruction.link != listing.target.link
            )
        if listing.all_busy[index] or instruction.stack != 0 or flow in LEAVES:
            return False
        if function.has_frame_pointer and instruction.writes >> listing.target.frame_pointer & 1:
            return False
        return not (is_anchor and flow is Flow.JUMP)

    def _number(
        self, index: int, distance: int | None, exit: Node | None, before: int, after: int
    ) -> int:
        node = self.listing.nodes[index]
        frame = node.frame if self.tails else None
        unwinding = self.listing.owners[index].unwinding if self.tails else ""
        has_chain = node.instruction.reads & self.listing.target.call_scratch
        key = node.instruction.text, has_chain, frame, unwinding, distance, exit, before, after
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self.steps)
            pool_bytes = self.listing.pool_bytes(node)
            self.steps.append(
                Step(node.instruction, pool_bytes, frame, distance, exit, before, after)
            )
        return number
