"""Measures what each choice of a policy saves, by leaving it out, and drops those that save
nothing.

Choices that reach different functions are left out in the same build.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlcompopt.measure.trial import Build
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.optimizers.protocol import Steps
from mlcompopt.optimizers.search.choices import ADVISORS, FOR_FUNCTIONS, OUTLINING, Key, changed
from mlcompopt.optimizers.search.lever import SearchProblem, Solution, twins_of
from mlcompopt.optimizers.search.reach import CallGraph
from mlcompopt.optimizers.search.trials import Trials
from mlcompopt.toolchains.gcc.callees import source_name

_MAX_DROPPING_TRIALS = 8


class AuditedChoice(NamedTuple):
    """One choice as a reader sees it. It has a key for each clone of its function."""

    keys: tuple[Key, ...]
    reach: frozenset[str] | None
    """None if it can change any function."""


class Audit:
    def __init__(self, problem: SearchProblem, trials: Trials, width: int) -> None:
        self.savings: dict[AuditedChoice, float | None] = {}
        """For each that has been measured. None for one without which a guard breaks."""
        self._problem, self._trials, self._width = problem, trials, width

    def rounds_for(self, best: Solution) -> int:
        """About how many it would take."""
        return -(-len({key[-1] for key in best.choices if key[0] != "answer"}) // self._width) + 2

    def run(self, best: Solution) -> Steps[Solution]:
        """What is measured before the time is up counts. The last trials may go past it."""
        compiled, budget = best.as_compiled, self._problem.pace.budget
        self.savings, packs = {}, _packs(entries_of(compiled))
        if compiled is not best:
            saved = self._problem.objective.gain(compiled.build, best.build)
            self.savings[AuditedChoice((OUTLINING,), None)] = saved
        with contextlib.suppress(OutOfTimeError):
            for start in range(0, len(packs) or 1, self._width):  # A round always has a batch.
                group = packs[start : start + self._width]
                tried = [_without(compiled, pack) for pack in group]
                probe = Solution(best.choices, best.build)  # So that none is answered from memory.
                results = yield from self._trials.measure(tried, probe, budget.deadline)
                for pack, result in zip(group, results, strict=True):
                    self._judge(pack, compiled.build, result.build)
        idle = [entry for entry, saved in self.savings.items() if saved is not None and saved <= 0]
        pending = [idle] if idle else []
        with contextlib.suppress(OutOfTimeError):
            for _ in range(_MAX_DROPPING_TRIALS):
                if not pending:
                    break
                choices = _without(best, together := pending.pop(0))
                probe = Solution(best.choices, best.build)
                (result,) = yield from self._trials.measure([choices], probe, budget.cutoff)
                if result.build and self._is_as_good(best.build, result.build):
                    best = Solution(choices, result.build)
                elif together[1:]:  # Some stand in for each other.
                    pending += together[::2], together[1::2]
        return best

    def _judge(self, pack: Sequence[AuditedChoice], before: Build, after: Build | None) -> None:
        if after is None:
            return
        objective, spoiled = self._problem.objective, self._problem.spoiled(after)
        saved = objective.savings(after, before)
        for entry in pack:
            if entry.reach is None or not pack[1:]:
                is_needed = bool(objective.violations(self._problem.baseline, after))
                self.savings[entry] = None if is_needed else objective.gain(after, before)
            elif spoiled.isdisjoint(entry.reach):
                self.savings[entry] = sum(saved.get(name, 0) for name in entry.reach)
            else:
                self.savings[entry] = None

    def _is_as_good(self, before: Build, after: Build) -> bool:
        objective, pairs = self._problem.objective, zip(before.each, after.each, strict=True)
        is_no_larger = all(objective.metric.cost(a) <= objective.metric.cost(b) for b, a in pairs)
        return is_no_larger and not objective.violations(self._problem.baseline, after)


def entries_of(best: Solution) -> list[AuditedChoice]:
    grouped: defaultdict[Key, list[Key]] = defaultdict(list)
    twins, graph = twins_of(build := best.build.as_compiled), CallGraph(build)
    for key in best.choices:
        is_own = key[0] in FOR_FUNCTIONS and key[1]
        sort = ADVISORS[0] if key[0] in ADVISORS else key[0]
        name = min(twins.get(source_name(key[1]), [source_name(key[1])])) if is_own else ""
        grouped[(sort, name, *key[2:]) if is_own or key[0] in ADVISORS else key].append(key)
    return [AuditedChoice(tuple(keys), _reach(key, build, graph)) for key, keys in grouped.items()]


def _reach(key: Key, build: Build, graph: CallGraph) -> frozenset[str] | None:
    if key[0] == "file" and (own := build.objects.get(key[1])):
        return frozenset(own.survey.functions) or None
    if key[0] == "answer":
        return graph.reach([key[1]])
    return frozenset(graph.twins(key[1])) if key[0] in FOR_FUNCTIONS and key[1] else None


def _packs(entries: Sequence[AuditedChoice]) -> list[list[AuditedChoice]]:
    """The fullest first."""
    packs: list[tuple[list[AuditedChoice], set[str]]] = []
    for entry in sorted((e for e in entries if e.reach), key=lambda e: -len(e.reach or ())):
        assert entry.reach is not None
        pack = next((each for each in packs if each[1].isdisjoint(entry.reach)), None)
        if pack is None:
            packs.append(pack := ([], set()))
        pack[0].append(entry)
        pack[1].update(entry.reach)
    alone: Iterator[list[AuditedChoice]] = ([each] for each in entries if not each.reach)
    return sorted([*alone, *(each for each, _ in packs)], key=len, reverse=True)


def _without(best: Solution, entries: Sequence[AuditedChoice]) -> dict[Key, object]:
    return changed(best.choices, dict.fromkeys(key for entry in entries for key in entry.keys))
