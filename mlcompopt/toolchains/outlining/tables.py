"""Narrows jump tables. A case that a narrow entry can't reach gets a jump after the table."""

from __future__ import annotations

import re
from itertools import accumulate

from .branches import estimate_offsets
from .instruction import Flow
from .liveness import find_liveness
from .model import Function, Node, Program, Table
from .target import NEAR, Target

_BYTE_REACH = 510 - 10
"""How far an entry of `tbb` reaches, less some slack for what the layout adds."""


def narrow_thumb_tables(function: Function, target: Target) -> None:
    """Brings the cases within reach where that pays. The layout then picks the narrowest entry."""
    for switch in reversed([node for node in function.nodes if node.table]):
        table = switch.table
        assert table
        # The word table of Thumb-2 takes two instructions, as does `tbb` with a jump.
        if table.section or (function.is_hot and not table.base):
            continue
        offsets = estimate_offsets(function, target)
        end = offsets[switch.index + 1]
        distances = {case: offsets[case.index] - end for case in table.cases}
        choices = [_thumb_choice(table, width, distances, target) for width in (2, 1)]
        if table.width == 4:
            choices.append((4 * len(table.cases) + 4, 4, []))
        _, table.width, far = min((choice for choice in choices if choice), key=lambda c: c[0])
        _add_jumps(function, switch, far, target)


def _thumb_choice(
    table: Table, width: int, distances: dict[Node, int], target: Target
) -> tuple[int, int, list[Node]] | None:
    """The bytes that a table of this width takes, the width, and the cases that need a jump."""
    count = len(table.cases)
    size = (width * count + 1) // 2 * 2
    # Thumb-1 has tables of signed entries too.
    far = [
        case for case in distances if distances[case] < 0 and (target.has_far_jump or width == 1)
    ]
    size += sum(target.branch_size(target.jump(), distances[case]) for case in far)
    if width == 1:
        for case in sorted(distances, key=distances.__getitem__, reverse=True):
            if distances[case] >= 0 and size + distances[case] > _BYTE_REACH:
                far.append(case)
                size += target.branch_size(target.jump(), distances[case])
        if size > _BYTE_REACH:
            return None
    return size, width, far


def _add_jumps(function: Function, switch: Node, far: list[Node], target: Target) -> None:
    assert switch.table
    jumps = {case: Node(target.jump(), switch.frame, case) for case in far}
    switch.table.cases = [jumps.get(case, case) for case in switch.table.cases]
    after = function.nodes.index(switch) + 1
    function.nodes[after:after] = jumps.values()


def convert_riscv_tables(program: Program, function: Function) -> None:
    """Replaces a table of addresses by one of two-byte jumps, into which the code jumps."""
    target, nodes = program.target, function.nodes
    switches = [node for node in nodes if node.table]
    if not switches or target.short != 2:
        return
    find_liveness(function, target)
    offsets = _greatest_offsets(function, target)
    joins = {each for node in nodes for each in node.destinations()}
    removed: set[Node] = set()
    for switch in switches:
        table = switch.table
        assert table
        count = len(table.cases)
        far = _beyond_reach(switch, offsets, 6 * count if function.is_hot else 2 * count)
        if (
            4 * len(far) > 2 * count
            or (far and function.is_hot)
            or 2 * count + 4 * len(far) > NEAR // 2
        ):
            continue
        uses = [n.instruction.text for n in nodes if table.label in n.instruction.symbols]
        if table.label in program.symbols.mentions or any(re.search("[+-]", use) for use in uses):
            continue
        first = switch.index
        while first and nodes[first] not in joins and not nodes[first].is_entry:
            if nodes[first - 1].instruction.flow is not Flow.NEXT:
                break
            first -= 1
        if _jump_into_table(nodes[first : switch.index + 1], table, target, removed):
            table.section, table.width = "", 2
    program.remove([function], removed)


def _jump_into_table(block: list[Node], table: Table, target: Target, removed: set[Node]) -> bool:
    """Rewrites `slli 2; add; lw; jr` to `slli 1; add; jr`, unless the block is otherwise."""

    def source(user: Node, register: str, pattern: str) -> tuple[Node, re.Match[str]] | None:
        """The instruction that sets the register for `user`, if nothing else reads it first."""
        mask = target.register_mask(register)
        for node in reversed(block[: block.index(user)]):
            if node.instruction.writes & mask:
                found = re.fullmatch(pattern, node.instruction.text)
                return (node, found) if found else None
            if node.instruction.reads & mask:
                break
        return None

    user, result = block[-1], block[-1].instruction.text.split()[1]
    rebase = source(user, result, rf"add {result},{result},\w+") if table.relative else None
    if table.relative and not rebase:
        return False
    load = source(rebase[0] if rebase else user, result, rf"lw {result},0\((\w+)\)")
    total = load and source(load[0], load[1][1], r"add (\w+),(\w+),(\w+)")
    if not load or not total:
        return False
    address, *terms = total[1].groups()
    for term in terms:
        scale = source(total[0], term, r"(slli \w+,\w+),2")
        if scale and (term == address or not total[0].live_out & target.register_mask(term)):
            scale[0].instruction = target.decode(f"{scale[1][1]},1")
            load[0].instruction = target.decode(f"mv {result},{address}")
            removed.update([load[0]] if result == address else [], rebase[:1] if rebase else [])
            return True
    return False


def extend_riscv_tables(function: Function, target: Target) -> None:
    """Gives a longer jump to each case that a two-byte one may not reach.

    The assembler would silently lengthen such an entry, so nothing may grow after this.
    """
    switches = [node for node in function.nodes if node.table and not node.table.section]
    is_settled = not switches
    while not is_settled:
        is_settled = True
        for switch in switches:
            far = _beyond_reach(switch, _greatest_offsets(function, target), 0)
            if far:
                _add_jumps(function, switch, far, target)
                is_settled = False


def _beyond_reach(switch: Node, offsets: list[int], growth: int) -> list[Node]:
    assert switch.table
    start, end = offsets[switch.index], offsets[switch.index + 1]
    return [
        case
        for case in dict.fromkeys(switch.table.cases)
        if max(offsets[case.index] - start, end - offsets[case.index]) + growth > NEAR
    ]


def _greatest_offsets(function: Function, target: Target) -> list[int]:
    """Offsets whose differences the assembler's can't exceed. It numbers the nodes."""
    sizes = []
    for index, node in enumerate(function.nodes):
        node.index = index
        size = target.assembled_size(node.instruction)
        if node.table and not node.table.section:
            size += 2 * len(node.table.cases)
        sizes.append(8 if node.target else size)
    offsets = [0, *accumulate(sizes)]
    for node in function.nodes:
        if node.target and abs(offsets[node.target.index] - offsets[node.index]) < 2 * NEAR:
            sizes[node.index] = 4
    return [0, *accumulate(sizes)]
