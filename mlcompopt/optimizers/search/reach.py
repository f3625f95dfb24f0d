"""Which functions of a build an answer for a callee can change, and what it is likely to save."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from mlcompopt.measure.trial import Build

_LAST_CALL_BONUS = 15000
_TRIVIAL_COST = -15
_CALL_BYTES = 9
"""What a call takes in its caller, with a typical argument or two."""
_KEPT = 0.75
"""The share of a function's length that is left once it is inlined."""


class CallGraph:
    """The calls of the functions that are in the binary, and of those that were inlined there."""

    def __init__(self, build: Build) -> None:
        self._build = build
        survey = build.survey
        self._inlined_in: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._called_by: defaultdict[str, set[str]] = defaultdict(set)
        self._callees: defaultdict[str, set[str]] = defaultdict(set)
        for (caller, callee), cost in survey.inlined.items():
            self._inlined_in[callee][caller] = cost
            self._callees[caller].add(callee)
        for caller, callee in survey.refused:
            self._called_by[callee].add(caller)
            self._callees[caller].add(callee)
        self._folded: defaultdict[int, list[str]] = defaultdict(list)
        self._uses = Counter[str]()
        for name, weight in sorted(build.weights.items()):
            self._folded[weight.address].append(name)
            self._uses.update(survey.functions[name].references)
            for callee in survey.functions[name].references.keys() & survey.bound:
                self._called_by[callee].add(name)  # A network leaves no remark on these.
        self.hosts = functools.cache(self._hosts)

    def twins(self, name: str) -> list[str]:
        """The functions that the link has folded with this one, itself included."""
        weight = self._build.weights.get(name)
        return self._folded[weight.address] if weight else [name]

    def callees(self, name: str) -> set[str]:
        return self._callees.get(name, set())

    def reach(self, callees: Iterable[str]) -> frozenset[str]:
        """The callees, and each function of the binary that has a call of one or its code."""
        found = set()
        for callee in callees:
            found.add(callee)
            for caller in (*self._called_by.get(callee, ()), *self._inlined_in.get(callee, ())):
                found |= self.hosts(caller)
        return frozenset(twin for name in found for twin in self.twins(name))

    def guesses(self) -> Iterator[tuple[str, bool, float]]:
        """Each callee with an answer that would change something, and the bytes that may save."""
        build = self._build
        for callee, callers in self._called_by.items():
            if not (live := [caller for caller in callers if self.hosts(caller)]):
                continue
            function = build.survey.functions.get(callee)
            if function is None or callee not in build.weights:  # Its body is a library's.
                yield callee, True, -4.0 * len(live)
                continue
            refused = sum(
                build.survey.functions[host].references.get(callee, 0)
                for host in set().union(*map(self.hosts, live))
            )
            calls, copies = max(refused, 1), build.weights[callee].copies
            goes = refused >= self._uses[callee]
            growth = calls * (function.length * _KEPT - _CALL_BYTES)
            yield callee, True, goes * build.weights[callee].size / copies - growth
        for callee, costs in self._inlined_in.items():
            cost = max(
                (_without_bonus(n) for by, n in costs.items() if self.hosts(by)), default=None
            )
            if cost is not None and (cost > _TRIVIAL_COST or callee in build.survey.bound):
                copies = sum(len(self.hosts(caller)) for caller in costs)
                body = cost + 2 * _CALL_BYTES
                yield callee, False, min(copies * cost * 0.6 - body, body) * (copies > 1) - 12

    def _hosts(self, name: str) -> frozenset[str]:
        """The functions of the binary that hold this one's code."""
        seen, pending = {name}, [name]
        while pending:
            new = self._inlined_in.get(pending.pop(), {}).keys() - seen
            seen |= new
            pending += new
        return frozenset(seen & self._build.weights.keys())


def _without_bonus(cost: int) -> int:
    return cost + _LAST_CALL_BONUS if cost < -_LAST_CALL_BONUS // 2 else cost
