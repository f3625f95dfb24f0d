"""The stack that a binary takes: the deepest chain of direct calls, by its functions' frames."""

import math
import weakref
from collections.abc import Iterator, Mapping

from mlcompopt.measure.guards.builds import facts_of
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import symbols, title
from mlcompopt.measure.guards.recursion import components
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.binary.branches import POINTER

STACK = "stack"


class _Depths:
    """A recursive cycle counts once. A jump to a function holds no frame, and a call does."""

    def __init__(self, facts: BinaryFacts) -> None:
        self.facts, nodes = facts, facts.nodes
        targets = [(node.calls | node.jumps) - {POINTER} for node in nodes]
        self._parts = list(
            components(range(len(nodes)), targets.__getitem__)
        )  # Callees come first.
        self.overall, self.at_pointer = self._deepest(False), self._deepest(True)
        """For each function: its deepest chain, and the deepest that ends in a call of a
        pointer.
        """

    def on_chains_past(self, limits: Mapping[int, int], depths: Mapping[int, int]) -> set[int]:
        """The nodes of all chains that are deeper than the limit of the entry point they start
        at.
        """
        room, found = dict[int, float](limits), set[int]()
        for part in reversed(self._parts):
            least = min(room.get(node, math.inf) for node in part)
            if depths.get(min(part), 0) > least:
                found |= part
                for target, held in self._edges(part):
                    room[target] = min(room.get(target, math.inf), least - held)
        return found

    def _deepest(self, to_pointer: bool) -> dict[int, int]:
        found = {POINTER: 0}
        for part in self._parts:
            own = [] if to_pointer else [sum(self.facts.nodes[node].frame for node in part)]
            depths = own + [held + found[t] for t, held in self._edges(part) if t in found]
            found |= dict.fromkeys(part, max(depths)) if depths else {}
        del found[POINTER]
        return found

    def _edges(self, part: frozenset[int]) -> Iterator[tuple[int, int]]:
        """Each target outside the part, with the bytes that the part holds while that runs."""
        nodes = self.facts.nodes
        held = sum(nodes[number].frame for number in part)
        for node in (nodes[number] for number in part):
            for target in (node.calls | node.jumps) - part:
                yield target, held if target in node.calls else held - node.frame


class StackDepth:
    """A `Metric`, and a `Guard` that holds each entry point to `max_growth` more bytes.

    An entry point is a function that nothing calls directly, or whose address is taken. If
    `max_growth` is None, the policy's own limit counts, and failing that 0 on bare metal.
    """

    def __init__(self, max_growth: int | None = None) -> None:
        self._max_growth = max_growth
        self._known = weakref.WeakKeyDictionary[Build, _Depths]()

    def cost(self, build: Build) -> int:
        return max(max(self._depths(each).overall.values(), default=0) for each in build.each)

    def limit(self, build: Build) -> int | None:
        stored = build.policy.config.verification.max_stack_growth if build.policy else None
        usual = 0 if build.program and build.program.is_bare_metal else None
        return next((each for each in (self._max_growth, stored, usual) if each is not None), None)

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        if (growth := self.limit(candidate)) is None or candidate is baseline:
            return
        old, new = self._depths(baseline), self._depths(candidate)
        called = {target for node in new.facts.nodes for target in node.calls | node.jumps}
        entries = {
            number: twins
            for number, node in enumerate(new.facts.nodes)
            if (number not in called or node.address_taken) and (twins := _twins(old, new, number))
        }
        for before, after in ((old.overall, new.overall), (old.at_pointer, new.at_pointer)):
            known = {
                n: [before[twin] for twin in own if twin in before] for n, own in entries.items()
            }
            limits = {n: max(own) + growth for n, own in known.items() if own}
            if deeper := [n for n, limit in limits.items() if after.get(n, 0) > limit]:
                chains = new.on_chains_past(limits, after)
                blamed = [node for node in chains if _holds_more(old, new, node)] or chains
                message = f"it takes more stack under {title(new.facts, deeper[0])}"
                message += " than --max_stack_growth allows"
                yield Violation(STACK, message, symbols(new.facts, *blamed))

    def _depths(self, build: Build) -> _Depths:
        build = build.as_compiled  # The outliner saves nothing on the stack.
        if build not in self._known:
            self._known[build] = _Depths(facts_of(build))
        return self._known[build]


def _twins(old: _Depths, new: _Depths, node: int) -> list[int]:
    return [twin for key in new.facts.keys[node] for twin in old.facts.by_name.get(key, ())]


def _holds_more(old: _Depths, new: _Depths, node: int) -> bool:
    """Whether it is new, has a larger frame, or holds that across a call where it didn't."""
    twins, now = [old.facts.nodes[twin] for twin in _twins(old, new, node)], new.facts.nodes[node]
    before = {key for twin in twins for t in twin.calls - {POINTER} for key in old.facts.keys[t]}
    has_new_call = any(before.isdisjoint(new.facts.keys[t]) for t in now.calls - {POINTER})
    return not twins or has_new_call or now.frame > max(twin.frame for twin in twins)
