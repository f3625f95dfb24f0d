"""The guards for where code lies, and for how it is reached."""

from collections.abc import Collection, Iterator

from mlcompopt.measure.guards.pairing import Breach, Pairing, symbols, title
from mlcompopt.toolchains.configuration import RUNTIME_ROUTINE, stem
from mlcompopt.toolchains.symbols import demangle


def placement(pair: Pairing, inlined: Collection[tuple[str, str]] = ()) -> Iterator[Breach]:
    """`inlined` has the callers and callees that only the candidate's compiler says it inlined."""
    old, new = pair.old, pair.new
    for node in range(len(old.nodes)):
        if not (place := old.place(node)):
            continue
        name = title(old, node)
        for host in pair.hosts_of(node):
            if place not in map(new.place, host.new):
                yield Breach(f"it moves {name} out of {place}", symbols(old, node))
        outside = [user for user in old.users[node] if old.place(user) != place]
        callers = set(pair.lost_callers(node, outside))
        # One of a caller's several calls may have been inlined, which the others would hide.
        hosts = {stem(caller) for caller, callee in inlined if stem(callee) in old.keys[node]}
        callers.update(user for user in outside if old.keys[user] & hosts)
        for caller in sorted(callers) if old.nodes[node].names else ():
            message = f"it inlines {name}, which is in {place}, into {title(old, caller)}"
            yield Breach(message, symbols(old, node))
    for node in range(len(new.nodes)):
        if place := new.place(node):
            yield from _new_exits(pair, node, place)


def _new_exits(pair: Pairing, node: int, place: str) -> Iterator[Breach]:
    """Code in RAM must not come to call into flash, which may be off while it runs."""
    old, new = pair.old, pair.new
    own = [each for host in pair.reversed.hosts_of(node) for each in host.new]
    inside = [each for each in own or range(len(old.nodes)) if old.place(each) == place]
    if own and not inside:
        yield Breach(f"it moves {title(new, node)} into {place}", symbols(new, node))
        return
    allowed, seen = set[str](), set(inside)
    for each in inside:
        for target in old.nodes[each].uses.keys() - seen:
            seen.add(target)
            allowed |= old.keys[target]
            if old.place(target) == place:
                inside.append(target)
    for target in new.nodes[node].uses:
        if new.place(target) != place and allowed.isdisjoint(new.keys[target]):
            yield Breach(
                f"it makes {title(new, node)}, which is in {place}, call {title(new, target)}, "
                f"which is in {new.nodes[target].section or 'a shared library'}",
                symbols(new, node, target),
            )


def interposition(pair: Pairing, weak: Collection[str] = ()) -> Iterator[Breach]:
    """`weak` has the objects' weak functions, of which the link may have kept a strong one."""
    old, new = pair.old, pair.new
    for number, node in enumerate(old.nodes):
        if not node.section:
            is_open = node.names[0] in old.exported
        else:  # C++ makes every template weak too.
            is_open = all(
                (name in weak or (node.weak and not name.startswith("_Z")))
                and not RUNTIME_ROUTINE.fullmatch(name)
                for name in node.names
            )
        for caller in pair.lost_callers(number) if is_open and node.names else ():
            yield Breach(
                f"it makes {title(old, caller)} bypass the symbol {title(old, number)}, "
                "which another file may override",
                symbols(old, number),
            )
    for number, node in enumerate(new.nodes):
        name = "" if node.section else node.names[0]
        if name in new.exported and not name.startswith("_Z"):
            for caller in pair.reversed.lost_callers(number):
                yield Breach(
                    f"it lets another file override {name} in {title(new, caller)}, "
                    "where your build has inlined it",
                    symbols(new, number),
                )


def exports(pair: Pairing) -> Iterator[Breach]:
    for name in sorted(pair.old.exported ^ pair.new.exported):
        verb = "no longer exports" if name in pair.old.exported else "also exports"
        yield Breach(f"it {verb} {demangle(name)}", frozenset([name]))


def definitions(pair: Pairing) -> Iterator[Breach]:
    is_dynamic = any(not node.section for node in pair.new.nodes)
    for name in sorted(pair.new.undefined - pair.old.undefined):
        if not (is_dynamic and RUNTIME_ROUTINE.fullmatch(name)):
            yield Breach(f"it leaves {demangle(name)} undefined", frozenset([name]))
