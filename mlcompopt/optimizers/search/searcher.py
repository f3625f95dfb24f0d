"""The incumbent, and the rounds of proposals that improve it."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.protocol import Batch, Steps
from mlcompopt.optimizers.search.choices import (
    Change,
    Choices,
    Key,
    changed,
    describe,
    difference,
    policy_of,
)
from mlcompopt.optimizers.search.front import Front
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, Solution, Subject
from mlcompopt.optimizers.search.mending import Mender
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.toolchains.policy import Policy

_PRESSING = 0.003
"""Candidates that promise this share of the program are confirmed at once."""
_MAX_WAIT = 4
"""The others wait for at most so many proposals."""
_AGEING = 0.15
"""How much a lever's expected gain grows for each round that passes it over."""
_WORTH_ANOTHER_TRY = 0.0005
_DOUBT = 0.25
"""What is left of the promises of a group that fell short, with none of them to blame."""
_MAX_MENDS = 4

_log = logging.getLogger(__name__)


class Searcher:
    """`width` is the number of proposals that keeps the workers busy."""

    def __init__(
        self, subject: Subject, levers: Mapping[str, Lever], pace: Pace, width: int
    ) -> None:
        self.best = Solution({}, subject.start)
        self.front = Front(subject)
        self.round = self.builds = 0
        self.gains = Counter[str]()
        """What each sort of choice has saved of the start's cost."""
        self.barred: list[tuple[Key, Any]] = []
        self.refusals: dict[str, str] = {}
        """What smaller builds have done that a guard forbids, each with that guard."""
        self._mender = Mender(subject.start, per_file=not subject.kind.has_lto)
        self._subject, self._levers, self._pace, self._width = subject, levers, pace, width
        self._candidates: list[Candidate] = []
        self._doubtful: list[Sequence[Candidate]] = []
        self._waited = 0
        self._passed_over = Counter[str]()

    def policy(self, choices: Choices) -> Policy:
        return policy_of(choices, self._subject.empty, self.round)

    def start_from(
        self, starts: Sequence[Choices], origin: str, deadline: float = math.inf
    ) -> Steps[None]:
        """Takes the best of these, if it beats the incumbent. Edits may have made some unsafe."""
        base, starts = self.best, [self._without_barred(start) for start in starts]
        for _ in range(_MAX_MENDS):
            results, tried = (yield from self._measure(starts, deadline)), starts
            for choices, result in zip(tried, results, strict=True):
                self.best = self._better(self.best, choices, result.build)
            self._balance(origin)
            mended = (self._mended(base, c, r.build) for c, r in zip(tried, results, strict=True))
            if not (starts := [choices for choices in mended if choices]):
                return
            deadline = min(deadline, self._pace.budget.cutoff)

    def step(self, closing: bool = False) -> Steps[bool]:
        """Runs a round of proposals, or if `closing` only confirms. False if nothing was left."""
        base = self.best
        proposals = [] if closing else (yield from self._proposals(self._width - self._is_due()))
        confirming = self._take_candidates() if self._is_due() or not proposals else []
        changes = [proposal.change for _, proposal in proposals]
        if confirming:
            changes.append({key: v for each in confirming for key, v in each.change.items()})
        if not changes:
            return False
        tried = [changed(base.choices, self._without_barred(change)) for change in changes]
        deadline = math.inf if confirming else self._pace.budget.deadline
        likes = [base.build if proposal.is_rough else None for _, proposal in proposals]
        results = yield from self._measure(tried, deadline, likes)
        builds = [result.build for result in results]
        seconds = [self._pace.seconds(result, base.build) for result in results]
        credited: Sequence[Candidate] = ()
        for number, build in enumerate(builds):
            is_own = number < len(proposals)
            if not is_own or proposals[number][1].whole:
                before, self.best = self.best, self._better(self.best, tried[number], build)
                if self.best is not before:
                    credited = [Candidate(changes[number], 1)] if is_own else confirming
        if credited:
            self._credit(credited, base)
        for (lever, proposal), build, spent in zip(proposals, builds, seconds, strict=False):
            self._candidates += (found := lever.judge(proposal, base, build, spent))
            _trace(proposal.change, base, build, _promise(found), spent)
        if confirming:
            self._review(confirming, base, tried[-1], builds[-1])
            _trace(changes[-1], base, builds[-1], _promise(confirming), seconds[-1])
        self._candidates = [each for each in self._candidates if self._is_new(each.change)]
        self._waited = (self._waited + len(proposals)) * bool(self._candidates)
        return True

    def passes(self, choices: Choices) -> Steps[bool]:
        """Whether these choices give a program that passes the user's check."""
        check, cutoff = self._subject.objective.check, self._pace.budget.cutoff
        (result,) = yield from self._measure([choices], cutoff, check=check)
        return not result.failures

    def bar(self, key: Key, value: Any, fallback: Solution) -> Steps[None]:
        """Never makes this choice again, and goes back on it. `fallback` is known to be sound."""
        self.barred.append((key, value))
        choices = changed(self.best.choices, {key: fallback.choices.get(key)})
        self.best = fallback  # In case the time runs out.
        self._balance(key[0])
        (result,) = yield from self._measure([choices], self._pace.budget.cutoff)
        self.best = self._better(fallback, choices, result.build)
        self._balance(key[0])

    def _measure(
        self,
        choices: Sequence[Choices],
        deadline: float = math.inf,
        likes: Sequence[Build | None] = (),
        check: Check | None = None,
    ) -> Steps[Sequence[Measurement]]:
        corpus, workload = self._subject.corpus, self._subject.objective.workload
        trials = [
            Trial(corpus, self.policy(each), like=like, check=check, workload=workload)
            for each, like in itertools.zip_longest(choices, likes)
        ]
        # A confirmation comes last and takes longest, so it is started first.
        results = (yield Batch(trials[::-1], "search", deadline))[::-1]
        self.builds += len(trials)
        for each, result in zip(choices, results, strict=True):
            self.front.offer(each, None if result.failures else result.build)
        return results

    @property
    def _cost(self) -> int:
        return self._subject.objective.metric.cost(self.best.build)

    def _better(self, incumbent: Solution, choices: Choices, build: Build | None) -> Solution:
        subject = self._subject
        if build and subject.objective.improves(subject.baseline, incumbent.build, build):
            return Solution(choices, build)
        return incumbent

    def _proposals(self, count: int) -> Steps[list[tuple[Lever, Proposal]]]:
        proposals: list[tuple[Lever, Proposal]] = []
        spent = set()
        self._passed_over.update(self._levers.keys())
        while len(proposals) < count:
            rates = {
                name: lever.expected_gain_per_second(self.best)
                * (1 + _AGEING * self._passed_over[name])
                for name, lever in self._levers.items()
                if name not in spent
            }
            if not any(rates.values()):
                break
            name = max(rates, key=rates.__getitem__)
            self._passed_over[name] = 0
            yield from self._levers[name].prepare(self.best)
            proposed = self._levers[name].propose(self.best)
            proposals += [(self._levers[name], proposal) for proposal in proposed]
            spent |= set() if proposed else {name}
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
        if (mended := self._mended(before, tried, after)) is not None:
            self._doubtful += filter(None, [self._remainder(candidates, tried, mended)])
            return
        saved = self._subject.objective.savings(before.build, after) if after else {}
        kept = [
            f
            for f in candidates
            if not (after and f.reach) or math.fsum(saved.get(n, 0) for n in f.reach) > 0
        ]
        if self._better(before, {}, after) is not before:
            self._candidates += kept
            return
        groups = [kept]
        if len(kept) == len(candidates):
            is_short = after and self._subject.objective.gain(before.build, after) <= 0
            kept = [replace(f, gain=f.gain * _DOUBT) for f in kept] if is_short else kept
            groups = [kept[::2], kept[1::2]] * (len(kept) > 1)
        least = _WORTH_ANOTHER_TRY * self._cost
        self._doubtful += (group for group in groups if _promise(group) >= least)

    def _mended(self, before: Solution, tried: Choices, build: Build | None) -> Choices | None:
        """If only a guard keeps these choices from winning, the same less what breaks it."""
        objective = self._subject.objective
        if build is None or objective.gain(self.best.build, build) <= 0:
            return None
        violations = objective.violations(self._subject.baseline, build)
        for each in violations:
            self.refusals.setdefault(each.message, each.guard)
        broken = Solution(tried, build)
        return self._mender.mended(before.choices, broken, violations) if violations else None

    def _remainder(
        self, candidates: Sequence[Candidate], tried: Choices, mended: Choices
    ) -> list[Candidate]:
        """The candidates that a mending has left, and what it has added."""
        remedy = difference(tried, mended)
        left = [each for each in candidates if remedy.keys().isdisjoint(each.change)]
        for each in candidates:
            rest = {key: value for key, value in each.change.items() if key not in remedy}
            if 0 < len(rest) < len(each.change):
                left.append(Candidate(rest, each.gain * len(rest) / len(each.change), each.reach))
        own = {key for each in candidates for key in each.change}
        added = {key: value for key, value in remedy.items() if key not in own}
        return left + [Candidate(added, 1)] * bool(added)

    def _is_new(self, change: Change) -> bool:
        own = self.best.choices
        return any(own.get(key) != value for key, value in self._without_barred(change).items())

    def _without_barred(self, change: Change) -> Change:
        if refused := self._mender.refused:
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
            shares[next(reversed(list(candidate.change)))[0]] += math.ceil(candidate.gain)
        gain = self._subject.objective.gain(before.build, self.best.build)
        for sort, share in shares.items():
            self.gains[sort] += gain * share // shares.total()
        self._balance(shares.most_common(1)[0][0])

    def _balance(self, sort: str) -> None:
        """Gives `sort` whatever it takes for the gains to add up."""
        self.gains[sort] += (
            self._subject.objective.gain(self._subject.start, self.best.build) - self.gains.total()
        )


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
