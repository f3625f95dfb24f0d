"""Which registers and flags hold a value that is still needed, and which code is in a loop."""

from __future__ import annotations

import re

from .instruction import LEAVES, Flow
from .model import Function, Program
from .target import Target

_LAST_WITHOUT_IPA_RA = 12
"""The latest GCC that is known to ignore -fipa-ra on RISC-V."""


def find_liveness(function: Function, target: Target) -> None:
    """Sets each node's `live_in` and `live_out`."""
    nodes = function.nodes
    entries = [node for node in nodes if node.is_entry]
    rows = []
    has_loop = bool(entries)
    for index, node in enumerate(nodes):
        node.index, node.live_in = index, 0
    for node in reversed(nodes):
        instruction = node.instruction
        reads, destinations = instruction.reads | function.always_live, node.destinations()
        if instruction.flow in LEAVES:
            reads |= function.live_at_exit
            if instruction.flow is Flow.INDIRECT:
                destinations = entries
                # With the frame still there, it is a computed jump and no tail call.
                if node.frame.link_is_saved:
                    reads &= ~(1 << target.link | target.call_scratch) | function.always_live
                    reads |= target.register_mask(instruction.text.split()[-1])
        for each in destinations:
            has_loop |= each.index <= node.index
        rows.append((node, reads, ~instruction.kills, instruction.falls_through, destinations))
    changed = True
    while changed:
        changed, live = False, 0
        for node, reads, survivors, falls_through, destinations in rows:
            if not falls_through:
                live = 0
            for each in destinations:
                live |= each.live_in
            node.live_out = live
            live = live & survivors | reads
            if live != node.live_in:
                node.live_in, changed = live, has_loop


def rule_out_static_chains(function: Function, target: Target) -> None:
    """A call may read Thumb's ip as a static chain, but not if some path leaves ip unset."""
    nodes, register = function.nodes, target.call_scratch
    for index, node in enumerate(nodes):
        node.index = index
    joins = {each for node in nodes for each in node.destinations()}
    entries = [node for node in nodes if node.is_entry]
    calls = (node for node in nodes if node.instruction.flow is Flow.CALL)
    # A call that is followed by a label may be one that never returns.
    pending = [after for node in calls if (after := nodes[node.index + 1]) not in joins]
    if not function.is_nested:
        pending.append(nodes[0])
    unset = set()
    while pending:
        node = pending.pop()
        instruction = node.instruction
        if node in unset:
            continue
        unset.add(node)
        is_call = instruction.flow in (Flow.CALL, Flow.TAIL_CALL, Flow.INDIRECT)
        if is_call and instruction.reads & register and not instruction.text.endswith(" ip"):
            node.instruction = instruction._replace(reads=instruction.reads & ~register)
        if instruction.flow is Flow.INDIRECT and node.frame.link_is_saved:
            pending += entries
        elif not instruction.writes & register:
            pending += node.destinations()
            if instruction.falls_through:
                pending.append(nodes[node.index + 1])


def reserve_registers(program: Program) -> None:
    """Keeps the passes from registers that the user reserves, or that a caller relies on.

    With -fipa-ra, a caller may keep a value in a temporary that its callee doesn't touch.
    GCC never does so with Thumb's ip, which any call may destroy.
    """
    target = program.target
    functions = {function.name: function for function in program.functions()}
    reserved = 0
    for name in program.settings.reserved:
        reserved |= target.register_mask(name)
    for function in functions.values():
        function.always_live = reserved
    if target.call_scratch:
        return
    temporaries = target.jump_scratch | 1 << target.links[-1]
    relied_on = _callees_of_unread_code(program)
    for function in functions.values():
        if any(node.instruction.reads & temporaries for node in function.nodes):
            find_liveness(function, target)
            calls = (node for node in function.nodes if node.instruction.flow is Flow.CALL)
            relied_on += [
                n.instruction.callee for n in calls if n.live_out & temporaries & ~reserved
            ]
    while relied_on:
        name = relied_on.pop()
        callee = functions.pop(program.symbols.aliases.get(name, name), None)
        if callee:
            callee.always_live |= temporaries
            relied_on += [node.instruction.callee for node in callee.nodes]


def _callees_of_unread_code(program: Program) -> list[str]:
    """The callees of each function that stays as it is, and whose compiled code uses t0 or t1."""
    text = "\n".join(line for part in program.parts if isinstance(part, list) for line in part)
    version = re.search(r'\t\.ident\t"GCC: \(.*\) (\d+)\.', text)
    if version and int(version[1]) <= _LAST_WITHOUT_IPA_RA:
        return []
    callees = []
    for code in re.sub(r"#APP.*?#NO_APP", "", text, flags=re.DOTALL).split(", @function\n"):
        # An interrupt handler names them only to save them.
        if re.search(r"\bt[01]\b(?!,__riscv_save)", code) and "\tmret\n" not in code:
            callees += re.findall(r"^\t(?:call|tail)\s([^\s@]+)", code, re.MULTILINE)
    return callees


def find_leaf_loops(function: Function) -> None:
    """Marks the nodes that can be reached again without passing a call."""
    nodes = function.nodes
    for index, node in enumerate(nodes):
        node.index = index
    if not any(each.index <= node.index for node in nodes for each in node.destinations()):
        return
    successors: list[list[int]] = []
    predecessors: list[list[int]] = [[] for _ in nodes]
    for node in nodes:
        following = [each.index for each in node.destinations()]
        if node.instruction.falls_through and node.instruction.flow is not Flow.CALL:
            following.append(node.index + 1)
        successors.append(following)
        for index in following:
            predecessors[index].append(node.index)
    # Kosaraju's algorithm for strongly connected components.
    assigned = [False] * len(nodes)
    for root in reversed(_postorder(successors)):
        if assigned[root]:
            continue
        assigned[root], component = True, [root]
        for member in component:
            for index in predecessors[member]:
                if not assigned[index]:
                    assigned[index] = True
                    component.append(index)
        if len(component) > 1:
            for member in component:
                nodes[member].in_leaf_loop = True


def _postorder(successors: list[list[int]]) -> list[int]:
    order: list[int] = []
    seen = [False] * len(successors)
    stack = [(index, False) for index in reversed(range(len(successors)))]
    while stack:
        index, is_done = stack.pop()
        if is_done:
            order.append(index)
        elif not seen[index]:
            seen[index] = True
            stack.append((index, True))
            stack += [(each, False) for each in successors[index]]
    return order
