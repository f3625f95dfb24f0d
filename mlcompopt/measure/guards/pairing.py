"""Two builds of one program, function by function, in spite of inlining, outlining and folding."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.toolchains.symbols import demangle

_DEEPEST = 3
"""Through how many functions that both builds have a call is followed to where it has moved."""


class Breach(NamedTuple):
    """Why a candidate can't win, as the end of a sentence that starts with `it`."""

    message: str
    functions: frozenset[str] = frozenset()


class Host(NamedTuple):
    """A function of both builds. Clones, and statics of one name, make it several nodes."""

    old: tuple[int, ...]
    new: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Pairing:
    old: BinaryFacts
    new: BinaryFacts

    @functools.cached_property
    def reversed(self) -> "Pairing":
        return Pairing(self.new, self.old)

    def hosts_of(self, node: int) -> list[Host]:
        """What an old node is in the new build. Empty if it has gone."""
        shared = sorted(self.old.keys[node] & self.new.by_name.keys())
        found = (Host(tuple(self.old.by_name[k]), tuple(self.new.by_name[k])) for k in shared)
        return list(dict.fromkeys(found))

    def survives(self, node: int) -> bool:
        return any(key in self.new.by_name for key in self.old.keys[node])

    def heirs_of(self, node: int) -> list[Host]:
        """The functions that now hold an old node's code: itself, or else its callers."""
        found, seen, pending = list[Host](), {node}, [node]
        while pending:
            hosts = self.hosts_of(current := pending.pop())
            found += hosts
            callers = () if hosts else set(self.old.users[current]) - seen
            seen.update(callers)
            pending += callers
        return list(dict.fromkeys(found))

    def old_uses(self, host: Host) -> Counter[int]:
        """The old nodes that it used, with those of the callees that have gone."""
        uses, pending, seen = Counter[int](), [*host.old], set(host.old)
        while pending:
            for target, count in self.old.nodes[pending.pop()].uses.items():
                uses[target] += count
                if target not in seen and not self.survives(target):
                    seen.add(target)
                    pending.append(target)
        return uses

    def new_callees(self, host: Host) -> list[int]:
        """The new nodes that hold code which was inlined in it, and is now called."""
        before = {key for target in self.old_uses(host) for key in self.old.keys[target]}
        depths = dict.fromkeys(host.new, 0)
        found = [*host.new]
        for node in found:
            for target in self.new.nodes[node].uses:
                depth = depths[node] + self.reversed.survives(target)
                is_new = target not in depths and before.isdisjoint(self.new.keys[target])
                if is_new and depth <= _DEEPEST:
                    depths[target] = depth
                    found.append(target)
        return found[len(host.new) :]

    @functools.cached_property
    def _reached(self) -> dict[Host, frozenset[str]]:
        return {}

    def reached(self, host: Host) -> frozenset[str]:
        """The keys of all that it uses now, directly or through its `new_callees`."""
        if host not in self._reached:
            nodes = (self.new.nodes[node] for node in (*host.new, *self.new_callees(host)))
            keys = (self.new.keys[target] for node in nodes for target in node.uses)
            self._reached[host] = frozenset[str]().union(*keys)
        return self._reached[host]

    def lost_callers(self, callee: int, callers: Iterable[int] | None = None) -> Iterator[int]:
        """The old nodes that used `callee`, and whose code no longer does."""
        for caller in self.old.users[callee] if callers is None else callers:
            heirs = self.heirs_of(caller) if caller != callee else []
            if heirs and all(self.reached(h).isdisjoint(self.old.keys[callee]) for h in heirs):
                yield caller


def title(facts: BinaryFacts, node: int) -> str:
    names = facts.nodes[node].names
    return demangle(min(names, key=len)) if names else "an outlined function"


def symbols(facts: BinaryFacts, *nodes: int) -> frozenset[str]:
    return frozenset(name for node in nodes for name in facts.nodes[node].names)
