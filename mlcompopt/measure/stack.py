"""Stack as a metric: the deepest chain of direct calls in a binary, by its functions' frames."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.measure.guards.builds import facts_of
from mlcompopt.measure.guards.facts import Facts
from mlcompopt.measure.guards.pairing import symbols, title
from mlcompopt.measure.guards.recursion import components
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.binary.branches import POINTER


class _Chain(NamedTuple):
    size: int
    nodes: tuple[int, ...]


class _Depths(NamedTuple):
    """For each function: its deepest chain, and the deepest that ends in a call of a pointer."""

    facts: Facts
    overall: dict[int, _Chain]
    at_pointer: dict[int, _Chain]


class StackDepth:
    """A `Metric`, and a `Guard` that holds each entry point to `max_growth` more bytes.

    An entry point is a function that nothing calls directly, or whose address is taken.
    """

    def __init__(self, max_growth: int) -> None:
        self._max_growth = max_growth
        self._known = weakref.WeakKeyDictionary[Build, _Depths]()

    def cost(self, build: Build) -> int:
        return max(self._depths(build).overall.values()).size

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        old, new = self._depths(baseline), self._depths(candidate)
        called = {target for node in new.facts.nodes for target in node.calls | node.jumps}
        for number, node in enumerate(new.facts.nodes):
            twins = [n for key in new.facts.keys[number] for n in old.facts.by_name.get(key, ())]
            if not twins or (number in called and not node.address_taken):
                continue
            for before, after in ((old.overall, new.overall), (old.at_pointer, new.at_pointer)):
                sizes = [before[twin].size for twin in twins if twin in before]
                if sizes and number in after and after[number].size > max(sizes) + self._max_growth:
                    name = title(new.facts, number)
                    message = f"it takes more stack under {name} than --max_stack_growth allows"
                    yield Violation("stack", message, symbols(new.facts, *after[number].nodes))
                    break

    def _depths(self, build: Build) -> _Depths:
        if build not in self._known:
            facts = facts_of(build)
            if not (facts.isa and any(node.section for node in facts.nodes)):
                raise UserError(
                    "--max_stack_growth needs a program with its symbols, for x86, Arm or RISC-V. "
                    "Leave the flag out."
                )
            self._known[build] = _Depths(facts, _deepest(facts, False), _deepest(facts, True))
        return self._known[build]


def _deepest(facts: Facts, to_pointer: bool) -> dict[int, _Chain]:
    """A recursive cycle counts once. A jump to a function holds no frame, and a call does."""
    nodes, found = facts.nodes, {POINTER: _Chain(0, ())}
    targets = [(node.calls | node.jumps) - {POINTER} for node in nodes]
    for part in components(range(len(nodes)), targets.__getitem__):  # Callees come first.
        own, held = tuple(sorted(part)), sum(nodes[number].frame for number in part)
        chains = [] if to_pointer else [_Chain(held, own)]
        for number in own:
            for target in (nodes[number].calls | nodes[number].jumps) & found.keys():
                released = 0 if target in nodes[number].calls else nodes[number].frame
                below = found[target]
                chains.append(_Chain(held - released + below.size, own + below.nodes))
        found |= dict.fromkeys(part, max(chains)) if chains else {}
    del found[POINTER]
    return found
