"""The incumbent, and the rounds of proposals that improve it.

Progress is this scheduler's concern, and no lever's. It repeats no trial while the incumbent stays,
and sets aside a lever that only repeats itself or has long found nothing, until there is a new one.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.protocol import Steps
from mlcompopt.optimizers.search.choices import (
    Change,
    Choices,
    Key,
    changed,
    describe,
    difference,
)
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, SearchProblem, Solution
from mlcompopt.optimizers.search.repairing import Repairer
from mlcompopt.optimizers.search.trials import Trials

_PRESSING = 0.003
"""Candidates that promise this share of the program are confirmed at once."""
_MAX_WAIT = 4
"""The others wait for at most so many proposals."""
_AGEING = 0.15
"""How much a lever's expected gain grows for each round that passes it over."""
_WORTH_ANOTHER_TRY = 0.0005
_DOUBT = 0.25
"""What is left of the promises of a group that fell short, with none of them to blame."""
_MAX_REPAIRS = 8
_MAX_REPEATS, _MAX_FRUITLESS = 20, 400
"""How many proposals of a lever may be nothing new, and how many it may make, on one incumbent."""

_log = logging.getLogger(__name__)


class Searcher:
    """`width` is the number of proposals that keeps the workers busy."""

    def __init__(self, problem: SearchProblem, levers: Mapping[str, Lever], width: int) -> None:
        self.best = Solution({}, problem.start)
        self.trials = Trials(problem)
        self.gains = Counter[str]()
        """What each sort of choice has saved of the start's cost."""
        self.found: dict[Key, float] = {}
        """What each choice was expected to save when it was made."""
        self.barred: list[tuple[Key, Any]] = []
        self.refusals: dict[str, str] = {}
        """What smaller builds have done that a guard forbids, each with that guard."""
        self._repairer = Repairer(problem.start, problem.empty.config)
        self._problem, self._levers, self._pace, self._width = problem, levers, problem.pace, width
        self._candidates: list[Candidate] = []
        self._doubtful: list[Sequence[Candidate]] = []
        self._waited = 0
        self._passed_over, self._repeats, self._proposed = (
            Counter[str](),
            Counter[str](),
            Counter[str](),
        )
        self._counted_for = self.best

    def start_from(
        self, starts: Sequence[Choices], origin: str, deadline: float = math.inf
    ) -> Steps[None]:
        """Takes the best of these, if it beats the incumbent. Edits may have made some unsafe."""
        base, starts = self.best, [self._without_barred(start) for start in starts]
        for _ in range(_MAX_REPAIRS):
            results, tried = (yield from self.trials.measure(starts, base, deadline)), starts
            for choices, result in zip(tried, results, strict=True):
                self.best = self._better(self.best, choices, result.build)
            self.balance(origin)
            pairs = zip(tried, results, strict=True)
            repaired = (self._repaired(base, choices, result.build) for choices, result in pairs)
            if not (starts := [choices for choices in repaired if choices]):
                return
            deadline = min(deadline, self._pace.budget.cutoff)

    def step(self, closing: bool = False) -> Steps[bool]:
        """Runs a round of proposals, or if `closing` only confirms. False if nothing was left."""
        base = self.best
        proposals = [] if closing else self._proposals(self._width - self._is_due())
        confirming = self._take_candidates() if self._is_due() or not proposals else []
        changes = [proposal.change for _, proposal in proposals]
        if confirming:
            changes.append({key: v for each in confirming for key, v in each.change.items()})
        if not changes:
            return False
        tried = [self._tried_for(lever, proposal) for lever, proposal in proposals]
        tried += [self._with(changes[-1])] if confirming else []
        deadline = math.inf if confirming else self._pace.budget.deadline
        rough = [proposal.is_rough for _, proposal in proposals]
        results = yield from self.trials.measure(tried, base, deadline, rough)
        builds = [result.build for result in results]
        seconds = [self._pace.seconds(result, base.build) for result in results]

        credited: Sequence[Candidate] = ()
        for number, build in enumerate(builds):
            is_own = number < len(proposals)
            is_whole = is_own and proposals[number][1].whole
            if not is_own or (is_whole and _view(proposals[number][0], base) is base):
                before, self.best = self.best, self._better(self.best, tried[number], build)
                if self.best is not before:
                    gain = max(self._problem.objective.gain(base.build, self.best.build), 1)
                    credited = [Candidate(changes[number], gain)] if is_own else confirming
        if credited:
            self._credit(credited, base)
        for (lever, proposal), build, spent in zip(proposals, builds, seconds, strict=False):
            found = lever.judge(proposal, seen := _view(lever, base), build, spent)
            if build and any(each.reach for each in found):
                spoiled = self._problem.spoiled(build)
                if not all(spoiled.isdisjoint(each.reach) for each in found):
                    self._note_refusals(build)
                found = [each for each in found if spoiled.isdisjoint(each.reach)]
            self._candidates += found
            _trace(proposal.change, seen, build, _promise(found), spent)
        if confirming:
            self._review(confirming, base, tried[-1], builds[-1])
            _trace(changes[-1], base, builds[-1], _promise(confirming), seconds[-1])
        self._candidates = [each for each in self._candidates if self._is_new(each.change)]
        self._waited = self._waited + len(proposals) if self._candidates else 0
        return True

    def bar(self, key: Key, value: Any, fallback: Solution) -> Steps[None]:
        """Never makes this choice again, and goes back on it. `fallback` is known to be sound."""
        self.barred.append((key, value))
        choices = changed(self.best.choices, {key: fallback.choices.get(key)})
        self.best = fallback  # In case the time runs out.
        self.balance(key[0])
        (result,) = yield from self.trials.measure([choices], fallback, self._pace.budget.cutoff)
        self.best = self._better(fallback, choices, result.build)
        self.balance(key[0])

    def balance(self, sort: str) -> None:
        """Gives `sort` whatever it takes for the gains to add up."""
        gain = self._problem.objective.gain(self._problem.start, self.best.build)
        self.gains[sort] += gain - self.gains.total()

    @property
    def _cost(self) -> int:
        return self._problem.objective.metric.cost(self.best.build)

    def _with(self, change: Change) -> Choices:
        return changed(self.best.choices, self._without_barred(change))

    def _tried_for(self, lever: Lever, proposal: Proposal) -> Choices:
        return changed(_view(lever, self.best).choices, self._without_barred(proposal.change))

    def _better(self, incumbent: Solution, choices: Choices, build: Build | None) -> Solution:
        problem = self._problem
        if build and problem.objective.improves(problem.baseline, incumbent.build, build):
            return Solution(choices, build)
        return incumbent

    def _proposals(self, count: int) -> list[tuple[Lever, Proposal]]:
        if self._counted_for is not self.best:
            self._counted_for, self._repeats, self._proposed = self.best, Counter(), Counter()
        proposals: list[tuple[Lever, Proposal]] = []
        spent = set()
        self._passed_over.update(self._levers.keys())
        while len(proposals) < count:
            rates = {
                name: lever.expected_gain_per_second(_view(lever, self.best))
                * (1 + _AGEING * self._passed_over[name])
                for name, lever in self._levers.items()
                if name not in spent
                and self._repeats[name] < _MAX_REPEATS
                and self._proposed[name] < _MAX_FRUITLESS
            }
            if not any(rate > 0 for rate in rates.values()):
                break
            lever = self._levers[name := max(rates, key=rates.__getitem__)]
            self._passed_over[name] = 0
            proposed = lever.propose(seen := _view(lever, self.best))
            for proposal in proposed:
                self._proposed[name] += 1
                if self.trials.is_new(
                    self._tried_for(lever, proposal), self.best, proposal.is_rough
                ):
                    proposals.append((lever, proposal))
                else:
                    self._repeats[name] += 1
                    lever.judge(proposal, seen, None, self._pace.build_seconds)
            if not proposed:
                self._repeats[name] += 1
                spent |= {name} if proposals else set()
        return proposals

    def _is_due(self) -> bool:
        pressing = _promise(self._candidates) >= _PRESSING * self._cost
        return bool(self._doubtful) or pressing or self._waited >= _MAX_WAIT

    def _take_candidates(self) -> Sequence[Candidate]:
        self._doubtful.sort(key=_promise)
        if self._doubtful and _promise(self._doubtful[-1]) >= _promise(self._candidates):
            return self._doubtful.pop()
        # A candidate that overlaps a better one is dropped. Its lever tries it again after that.
        candidates, taken = [], set[str]()
        for candidate in sorted(self._candidates, key=lambda candidate: -candidate.gain):
            if taken.isdisjoint(candidate.reach):
                candidates.append(candidate)
                taken |= candidate.reach
        self._candidates, self._waited = [], 0
        return candidates[::-1]  # Where two disagree, the later one wins.

    def _review(
        self, candidates: Sequence[Candidate], before: Solution, tried: Choices, after: Build | None
    ) -> None:
        """Keeps for another try what was good in a confirmation that didn't become the best."""
        if after is self.best.build:
            touched = set[str]().union(*(candidate.reach for candidate in candidates))
            self._candidates = [
                candidate for candidate in self._candidates if touched.isdisjoint(candidate.reach)
            ]
            return
        if (repaired := self._repaired(before, tried, after)) is not None:
            self._doubtful += filter(None, [self._remainder(candidates, tried, repaired)])
            return
        saved = self._problem.objective.savings(before.build, after) if after else {}
        kept = [
            f
            for f in candidates
            if not (after and f.reach) or math.fsum(saved.get(n, 0) for n in f.reach) > 0
        ]
        if self.best is not before and self._better(before, {}, after) is not before:
            self._candidates += kept
            return
        groups = [kept]
        if len(kept) == len(candidates):
            is_short = after and self._problem.objective.gain(before.build, after) <= 0
            kept = [replace(f, gain=f.gain * _DOUBT) for f in kept] if is_short else kept
            groups = [kept[::2], kept[1::2]] if kept[1:] else []
        least = _WORTH_ANOTHER_TRY * self._cost
        self._doubtful += (group for group in groups if group and _promise(group) >= least)

    def _repaired(self, before: Solution, tried: Choices, build: Build | None) -> Choices | None:
        """If only a guard keeps these choices from winning, the same less what breaks it."""
        objective = self._problem.objective
        if build is None or objective.gain(self.best.build, build) <= 0:
            return None
        violations, broken = self._note_refusals(build), Solution(tried, build)
        return self._repairer.repaired(before.choices, broken, violations) if violations else None

    def _note_refusals(self, build: Build) -> Sequence[Violation]:
        violations = self._problem.objective.violations(self._problem.baseline, build)
        for each in violations:
            self.refusals.setdefault(each.message, each.guard)
        return violations

    def _remainder(
        self, candidates: Sequence[Candidate], tried: Choices, repaired: Choices
    ) -> list[Candidate]:
        """The candidates that a repair has left, and what it has added."""
        remedy = difference(tried, repaired)
        left = [each for each in candidates if remedy.keys().isdisjoint(each.change)]
        for each in candidates:
            rest = {key: value for key, value in each.change.items() if key not in remedy}
            if 0 < len(rest) < len(each.change):
                left.append(Candidate(rest, each.gain * len(rest) / len(each.change), each.reach))
        own = {key for each in candidates for key in each.change}
        added = {key: value for key, value in remedy.items() if key not in own}
        return [*left, Candidate(added, 1)] if added else left

    def _is_new(self, change: Change) -> bool:
        own = self.best.choices
        return any(own.get(key) != value for key, value in self._without_barred(change).items())

    def _without_barred(self, change: Change) -> Change:
        if refused := self._repairer.refused:
            change = {key: value for key, value in change.items() if (key, value) not in refused}
        if not self.barred:
            return change
        # An option that broke the program is kept from single files and from compiles too.
        options = [v for _, v in self.barred if isinstance(v, str) and v.startswith("-")]
        return {k: v for k, v in change.items() if (k, v) not in self.barred and v not in options}

    def _credit(self, candidates: Sequence[Candidate], before: Solution) -> None:
        """Shares the real gain among the sorts of choice, as each was expected to give."""
        shares = Counter[str]()
        for candidate in candidates:
            shares[next(reversed(list(candidate.change)))[0]] += max(math.ceil(candidate.gain), 1)
            self.found |= dict.fromkeys(candidate.change, candidate.gain / len(candidate.change))
        gain = self._problem.objective.gain(before.build, self.best.build)
        for sort, share in shares.items():
            self.gains[sort] += gain * share // shares.total()
        self.balance(shares.most_common(1)[0][0])


def _view(lever: Lever, solution: Solution) -> Solution:
    return solution if lever.sees_outlining else solution.as_compiled


def _promise(candidates: Sequence[Candidate]) -> float:
    return sum(candidate.gain for candidate in candidates)


def _trace(
    change: Change, before: Solution, after: Build | None, found: float, seconds: float
) -> None:
    what = describe(*next(iter(change.items())))[:60]
    saved = "fails" if after is None else f"saves {before.build.size - after.size}"
    more = len(change) - 1
    _log.debug(
        "Trying %s and %d more: %s, promises %.0f, in %.1f s", what, more, saved, found, seconds
    )
