"""The guards for recursion: none that is new, and no more stack for each level of an old one."""

import heapq
import weakref
from collections.abc import Callable, Iterable, Iterator

from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Breach, Pairing, symbols, title
from mlcompopt.toolchains.binary.branches import POINTER
from mlcompopt.toolchains.configuration import RUNTIME_ROUTINE

MARGIN_WORDS = 8
"""By how many machine words a frame in a recursive cycle may grow."""
POINTER_MARGIN_WORDS = 32
"""The same where the cycle only may exist, since it needs a call through a pointer."""

Cycles = dict[int, frozenset[int]]
"""For each node that is in a cycle, all the nodes that it shares one with."""
_known = weakref.WeakKeyDictionary[BinaryFacts, dict[bool, Cycles]]()


def self_calls(pair: Pairing) -> Iterator[Breach]:
    before = _cycles(pair.old, pointers=False)
    for node, cycle in _cycles(pair.new, pointers=False).items():
        is_routine = any(map(RUNTIME_ROUTINE.fullmatch, pair.new.nodes[node].names))
        if is_routine and pair.new.nodes[node].section and not _twins(pair, node) & before.keys():
            message = f"it makes {title(pair.new, node)} call itself"
            yield Breach(message, symbols(pair.new, *cycle))


def recursion(pair: Pairing) -> Iterator[Breach]:
    old, new = pair.old, pair.new
    direct, before = _cycles(new, pointers=False), _cycles(old, pointers=False)
    deepening = {node for node, cycle in before.items() if old.nodes[node].calls & cycle}
    deep = {node for cycle in {before[node] for node in deepening} for node in cycle}
    gone = [node for node in deep if not pair.survives(node)]
    for cycle in dict.fromkeys(direct.values()):
        holders = [node for node in sorted(cycle) if new.nodes[node].calls & cycle]
        twins = {twin for node in cycle for twin in _twins(pair, node)}
        # The cycle may have been there under other names, or behind a pointer.
        known = twins & deep or (gone and not twins)
        if holders and not known and not any(POINTER in old.nodes[t].calls for t in twins):
            message = f"it makes {title(new, holders[0])} recursive, which it isn't in your build"
            yield Breach(message, symbols(new, *cycle))
            continue
        for node in holders:
            others = (old.nodes[each].frame for each in (*twins, *gone))
            frame = None if _twins(pair, node) else max(others, default=0)
            yield from _growth(pair, node, cycle, MARGIN_WORDS, frame)
    cycle = _cycles(new, pointers=True).get(POINTER, frozenset())
    for node in sorted(cycle - direct.keys() - {POINTER}):
        if new.nodes[node].calls & cycle and _twins(pair, node):
            yield from _growth(pair, node, cycle, POINTER_MARGIN_WORDS)


def _growth(
    pair: Pairing, node: int, cycle: frozenset[int], words: int, before: int | None = None
) -> Iterator[Breach]:
    """A frame may also grow by those of the cycle's other functions that it has taken in."""
    old, new = pair.old, pair.new
    twins, now = _twins(pair, node), new.nodes[node]
    if len(twins) == 1 and _same_start(pair, min(twins), node):
        return
    if now.frame <= (margin := words * new.word):
        return
    before = max(old.nodes[twin].frame for twin in twins) if before is None else before
    if now.frame <= before + margin:
        return
    goals = [{POINTER} if each == POINTER else _twins(pair, each) for each in now.calls & cycle]
    held = min((_held(old, twins, goal) for goal in goals if goal), default=0)
    if now.frame > held + margin:
        yield Breach(
            f"it grows the stack frame of {title(new, node)}, which "
            f"{'is' if words == MARGIN_WORDS else 'may be'} recursive, "
            f"from {before:,} to {now.frame:,} bytes",
            symbols(new, node),
        )


def _same_start(pair: Pairing, old: int, new: int) -> bool:
    """Whether two prologues are equal, which spares their disassembly."""
    one, other = pair.old.nodes[old], pair.new.nodes[new]
    # Thumb code may take its frame's size from a constant further on.
    return one.isa != "thumb" and one.code[: one.prologue] == other.code[: other.prologue]


def _held(facts: BinaryFacts, starts: set[int], goals: set[int]) -> int:
    """The least stack that is held on the way from one function to another. 0 without a way."""
    pending, seen = [(0, False, start) for start in sorted(starts)], set[int]()
    while pending:
        held, has_moved, number = heapq.heappop(pending)
        if has_moved and number in goals:
            return held
        if number != POINTER and number not in seen:
            seen.add(number)
            node = facts.nodes[number]
            for target in node.calls | node.jumps:
                heapq.heappush(pending, (held + node.frame * (target in node.calls), True, target))
    return 0


def _twins(pair: Pairing, node: int) -> set[int]:
    """The baseline's nodes for one of the candidate."""
    return {each for key in pair.new.keys[node] for each in pair.old.by_name.get(key, ())}


def _cycles(facts: BinaryFacts, pointers: bool) -> Cycles:
    """With `pointers`, a call through one may reach any function whose address is taken."""
    known = _known.setdefault(facts, {})
    if pointers not in known:
        # The start-up code has its address in a table, and is never called.
        roots = [*facts.by_name.get("main", ())]
        for root in roots:
            roots += [user for user in facts.users[root] if user not in roots]
        taken = {n for n, node in enumerate(facts.nodes) if node.address_taken} - {*roots}

        def targets(number: int) -> Iterable[int]:
            if number == POINTER:
                return taken if pointers else ()
            return facts.nodes[number].calls | facts.nodes[number].jumps

        parts = components(range(len(facts.nodes)), targets)
        cycles = (part for part in parts if len(part) > 1 or min(part) in targets(min(part)))
        known[pointers] = {node: cycle for cycle in cycles for node in cycle}
    return known[pointers]


def components(
    nodes: Iterable[int], targets: Callable[[int], Iterable[int]]
) -> Iterator[frozenset[int]]:
    """The strongly connected components of a graph, by the path-based algorithm."""
    places: dict[int, int | None] = {}  # In `open_nodes`, until its component is complete.
    open_nodes, bounds = list[int](), list[int]()
    path: list[tuple[int | None, Iterator[int]]] = [(None, iter(nodes))]
    while path:
        node, rest = path[-1]
        for target in rest:
            if target not in places:
                places[target] = len(open_nodes)
                bounds.append(len(open_nodes))
                open_nodes.append(target)
                path.append((target, iter(targets(target))))
                break
            while (place := places[target]) is not None and bounds[-1] > place:
                bounds.pop()
        else:
            path.pop()
            if node is not None and bounds[-1] == places[node]:
                start = bounds.pop()
                yield frozenset(open_nodes[start:])
                places.update(dict.fromkeys(open_nodes[start:]))
                del open_nodes[start:]
