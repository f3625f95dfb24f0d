"""Places Thumb's literals in pools, within reach of the instructions that load them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .model import Function, Node, Program

NARROW_REACH, WIDE_REACH = 1020, 4092
"""From the start of a load to its literal. The program counter is at least two bytes further."""


@dataclass(eq=False)
class Pool:
    after: Node
    is_jumped_over: bool
    positions: dict[tuple[str, ...], int] = field(default_factory=dict)
    """Each literal's offset in the pool."""
    length: int = 0

    @property
    def size(self) -> int:
        """With the padding and the jump that may come first."""
        return self.length + 2 + 2 * self.is_jumped_over

    def distance_from(self, load: Node, offsets: list[int]) -> int:
        start = offsets[self.after.index + 1] - self.length
        return start + self.positions[load.instruction.literal] - offsets[load.index]


class Placement:
    def __init__(self) -> None:
        self.pools: list[Pool] = []
        self.loads: list[tuple[Node, Pool]] = []

    def _distances(self, offsets: list[int]) -> list[tuple[Node, int]]:
        return [(node, pool.distance_from(node, offsets)) for node, pool in self.loads]

    def load_sizes(self, offsets: list[int], is_thumb2: bool) -> list[tuple[Node, int]]:
        """The loads that need the long form."""
        distances = self._distances(offsets) if is_thumb2 else []
        return [(node, 4) for node, distance in distances if not 0 < distance <= NARROW_REACH + 2]

    def out_of_reach(self, offsets: list[int], is_thumb2: bool) -> Node | None:
        for node, distance in self._distances(offsets):
            reach = _reach(node, is_thumb2)
            if not (4 - reach if is_thumb2 else 0) <= distance <= reach + 2:
                return node
        return None

    def write(
        self,
        program: Program,
        sizes: list[int],
        code: dict[Node, list[str]],
        following: dict[Node, list[str]],
    ) -> None:
        """Adds the lines of the loads to `code`, and those of the pools to `following`."""
        labels = {pool: f".Lp{program.next_number()}" for pool in self.pools}
        for pool, label in labels.items():
            lines = ["\t.align 2", f"{label}:"]
            for literal in pool.positions:
                lines.append("\t.align 2")  # The literal before it may have been a string.
                string = program.strings.get(literal[0])
                lines += string.lines if string else (f"\t.word {word}" for word in literal)
            lines.append("\t.align 1")
            if pool.is_jumped_over:
                lines = [f"\tb.n {label}_end", *lines, f"{label}_end:"]
            following[pool.after] = lines
        for node, pool in self.loads:
            mnemonic, register, _ = node.instruction.text.split()
            width = ".n" if sizes[node.index] == 2 else ""
            position = pool.positions[node.instruction.literal]
            code[node] = [f"\t{mnemonic}{width} {register} {labels[pool]}+{position}"]


def _reach(node: Node, is_thumb2: bool) -> int:
    return WIDE_REACH if is_thumb2 and not node.instruction.text.startswith("v") else NARROW_REACH


def place(
    program: Program, nodes: list[Node], owners: list[Function], offsets: list[int], margin: int
) -> Placement:
    """`offsets` are those of the nodes without any pool."""
    return _Placer(program, nodes, owners, offsets, margin).place()


class _Placer:
    """Puts each pool as late as its first load allows, so that it serves as many as it can."""

    def __init__(
        self,
        program: Program,
        nodes: list[Node],
        owners: list[Function],
        offsets: list[int],
        margin: int,
    ) -> None:
        self.nodes, self.owners, self.offsets, self.margin = nodes, owners, offsets, margin
        self.is_thumb2 = program.target.has_far_jump
        self.shares = "literals" in program.settings.passes
        self.address_bytes = program.settings.address_bytes
        self.strings = program.strings
        self.placement = Placement()
        self.added = 0
        """The bytes of the pools so far."""
        self.earlier: dict[tuple[str, ...], tuple[Pool, int]] = {}
        """The latest copy of each literal, and its offset."""

    def place(self) -> Placement:
        loads = [node for node in self.nodes if node.instruction.literal]
        done = 0
        while done < len(loads):
            after, is_jumped_over = self._next_site(loads[done].index)
            served = done
            while served < len(loads) and loads[served].index <= after.index:
                served += 1
            self._fill(Pool(after, is_jumped_over), loads[done:served])
            done = served
        return self.placement

    def _next_site(self, first: int) -> tuple[Node, bool]:
        """The node after which the pool for the load at `first` goes."""
        nodes, offsets = self.nodes, self.offsets
        seen: set[tuple[str, ...]] = set()
        length = 4 + self.margin
        narrow_limit = hard_limit = offsets[-1] + WIDE_REACH
        function_end = gap = None
        anywhere = nodes[first]
        for index in range(first, len(nodes)):
            node = nodes[index]
            instruction = node.instruction
            if instruction.literal:
                reach = _reach(node, self.is_thumb2)
                hard_limit = min(hard_limit, offsets[index] + reach - length)
                if instruction.size == 2:
                    narrow_limit = min(narrow_limit, offsets[index] + NARROW_REACH - length)
                if instruction.literal not in seen:
                    seen.add(instruction.literal)
                    length += self._size(instruction.literal)
            end = offsets[index + 1]
            if (
                end > hard_limit
                or length > NARROW_REACH
                or (end > narrow_limit and (function_end or gap))
            ):
                break
            if not instruction.text:
                if not self.owners[index].falls_through:
                    function_end = node
                    if not self.shares:
                        break
            elif not instruction.falls_through and nodes[index + 1].instruction.text:
                gap = node
            elif instruction.falls_through and not nodes[index + 1].instruction.conditional:
                anywhere = node
        site = function_end or gap
        return site or anywhere, site is None

    def _size(self, literal: tuple[str, ...]) -> int:
        string = self.strings.get(literal[0])
        return (string.size + 3) // 4 * 4 if string else 4 * len(literal)

    def _fill(self, pool: Pool, loads: list[Node]) -> None:
        by_literal: dict[tuple[str, ...], list[Node]] = {}
        for node in loads:
            by_literal.setdefault(node.instruction.literal, []).append(node)
        start = self.offsets[pool.after.index + 1] + self.added
        for literal, users in by_literal.items():
            if not self._uses_earlier_copy(literal, users):
                pool.positions[literal] = pool.length
                self.earlier[literal] = pool, start + pool.length
                pool.length += self._size(literal)
            self.placement.loads += [(node, self.earlier[literal][0]) for node in users]
        if pool.length:
            self.placement.pools.append(pool)
            self.added += pool.size

    def _uses_earlier_copy(self, literal: tuple[str, ...], users: list[Node]) -> bool:
        """Thumb-2's long form reaches backwards, for two more bytes at each load."""
        if literal in self.earlier and literal[0] in self.strings:
            return True
        if not (self.is_thumb2 and self.shares and literal in self.earlier):
            return False
        distance = self.offsets[users[-1].index] + self.added - self.earlier[literal][1]
        if any(distance + 8 + 4 * self.margin > _reach(node, True) for node in users):
            return False
        cost = sum(4 - node.instruction.size for node in users)
        return cost < (self.address_bytes if users[0].instruction.symbols else 4 * len(literal))
