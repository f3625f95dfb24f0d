"""Carries out a plan: makes the outlined function, and puts calls or jumps in its places."""

from __future__ import annotations

from .instruction import END, Flow, Instruction
from .listing import Listing
from .model import PREFIX, Frame, Function, Node, Program, Section
from .planning import Plan
from .repeats import Place, first_of
from .target import Target


def body_of(plan: Plan, target: Target) -> list[Node]:
    entry = Frame(target.link if plan.link is None else plan.link)
    nodes = [Node(step.instruction, step.frame or entry) for step in plan.steps]
    if plan.link is not None and nodes[-1].instruction.flow is Flow.CALL:
        jump = target.tail_call_for(nodes[-1].instruction)
        nodes[-1].instruction = jump._replace(reads=nodes[-1].instruction.reads | 1 << plan.link)
    if plan.link is not None and plan.returns_at_end:
        nodes.append(Node(target.return_through(plan.link), entry))
    nodes.append(Node(END, nodes[-1].frame))
    for at, step in enumerate(plan.steps):
        nodes[at].target = step.exit if step.distance is None else nodes[at + step.distance]
    return nodes


def add_function(program: Program, plan: Plan, users: list[Function]) -> Function:
    """Makes the function for a plan that is neither shared nor in place."""
    host = plan.host
    assert host
    number = program.next_number()
    name = f"{PREFIX}{number}"
    section, run = host.section, host.run
    if not plan.joins_host:
        # `ld -r` would merge the sections of several files if they had one name.
        section_name = f".text.{name}.{users[0].origin}"
        directive = f'\t.section\t{section_name},"ax",{program.target.type_mark}progbits'
        roots = frozenset().union(*(user.section.roots for user in users))
        section, run = Section(section_name, directive, roots=roots), number
    function = Function(name, section, run, [], body_of(plan, program.target), [])
    function.is_outlined, function.origin = True, users[0].origin
    program.symbols.homes[name] = section
    function.has_exits = function.is_final = any(step.exit for step in plan.steps)
    function.unwinding = unwinding_of(users)
    if plan.falls_through:
        function.precedes = host
        host.ahead.append(function)
    elif plan.is_ahead or host.precedes:
        host.ahead.insert(0, function)
    else:
        host.behind.append(function)
    return function


def unwinding_of(users: list[Function]) -> str:
    """A function needs tables for unwinding if any of its users has them."""
    kinds = {user.unwinding for user in users}
    return next((kind for kind in ("eh_frame", "ehabi", "cantunwind") if kind in kinds), "")


def replace_places(listing: Listing, plan: Plan, function: Function, removed: set[Node]) -> None:
    target = listing.target
    exits = [step.exit for step in plan.steps if step.exit]
    for node in exits:
        node.is_entry = True
    call = None if plan.link is None else _call(plan, target.call(function.name, plan.link))
    ends_in_call = call and plan.steps[-1].instruction.flow is Flow.CALL
    for place in plan.places:
        anchor, top, _, _ = place
        last = listing.nodes[anchor]
        # A call that comes last keeps its place in the line table and the exception table.
        node = last if ends_in_call else listing.nodes[top + 1]
        function.always_live |= listing.owners[anchor].always_live
        if call:
            function.live_at_exit |= last.live_out | last.live_in & last.instruction.reads
            node.instruction = call._replace(fixed=True) if exits else call
        else:
            function.live_at_exit |= listing.owners[anchor].live_at_exit
            node.instruction = _jump(listing, place, function)
        node.target, node.exits = None, exits
        _take(listing, place, removed)
        removed.remove(node)


def merge_in_place(listing: Listing, plan: Plan, removed: set[Node]) -> None:
    kept, *others = plan.places
    _take(listing, kept, set())
    for place in others:
        node = listing.nodes[place[1] + 1]
        node.instruction, node.target = listing.target.jump(), listing.nodes[kept[1] + 1]
        _take(listing, place, removed)
        removed.remove(node)


def _take(listing: Listing, place: Place, removed: set[Node]) -> None:
    anchor, top, gathered, _ = place
    first = first_of(place)
    listing.taken[first : anchor + 1] = b"\1" * (anchor + 1 - first)
    removed.update(listing.nodes[top + 1 : anchor + 1])
    removed.update(listing.nodes[at] for at in range(first, top) if gathered >> top - at & 1)


def _jump(listing: Listing, place: Place, function: Function) -> Instruction:
    """The jump to a tail. It reads what was live there, which need not include the link."""
    live = 0
    for node in listing.nodes[first_of(place) : place[1] + 2]:
        live |= node.live_in
    return listing.target.tail_call(function.name)._replace(reads=live)


def _call(plan: Plan, call: Instruction) -> Instruction:
    """Gives the call of an outlined function the effects of the instructions in it."""
    reads = writes = kills = 0
    is_certain = True
    for step in plan.steps:
        instruction = step.instruction
        reads |= instruction.reads & ~kills
        writes |= instruction.writes
        is_certain &= instruction.flow in (Flow.NEXT, Flow.CALL)
        if is_certain:
            kills |= instruction.kills
    link = 1 << call.link
    return call._replace(reads=reads, writes=writes | link, kills=kills | link)
