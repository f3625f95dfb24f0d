"""The incumbent, and the rounds of trials that improve it."""

import logging
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from mlcompopt.measure.programs import ProgramBuild, Settle
from mlcompopt.optimizers.search.bounds import BoundedScorer
from mlcompopt.optimizers.search.choices import (
    Change,
    Choices,
    Key,
    changed,
    describe,
    difference,
    policy_of,
)
from mlcompopt.optimizers.search.lever import Candidate, Find, Lever, Trial, savings
from mlcompopt.toolchains.policy import Policy

EARLIER, BUILTIN = "earlier", "builtin"
_PRESSING = 0.003
"""Finds that promise this share of the program are confirmed at once."""
_MAX_WAIT = 4
"""The others wait for at most so many trials."""
_AGEING = 0.15
"""How much a lever's promise grows for each round that passes it over."""
_WORTH_ANOTHER_TRY = 0.0005

_log = logging.getLogger(__name__)


class Searcher:
    """`width` is the number of trials that keeps the workers busy."""

    def __init__(
        self, scorer: BoundedScorer, levers: Mapping[str, Lever], settle: Settle, width: int
    ) -> None:
        assert scorer.default is not None
        self.best = Candidate({}, scorer.default)
        self.round = self.builds = 0
        self.gains = Counter[str]()
        """The bytes that each sort of choice has saved."""
        self.barred: list[tuple[Key, Any]] = []
        self._scorer, self._levers, self._settle, self._width = scorer, levers, settle, width
        self._finds: list[Find] = []
        self._doubtful: deque[Sequence[Find]] = deque()
        self._waited = 0
        self._passed_over = Counter[str]()

    def policy(self, choices: Choices | None = None) -> Policy:
        chosen = self.best.choices if choices is None else choices
        return policy_of(chosen, self._scorer.plain, self.round)

    def build(
        self, choices: Sequence[Choices], seconds: list[float] | None = None
    ) -> list[ProgramBuild | None]:
        """None for a build that fails."""
        self.builds += len(choices)
        builds = self._scorer.builder.build(list(map(self.policy, choices)), self._settle, seconds)
        return [build if isinstance(build, ProgramBuild) else None for build in builds]

    def start_from(self, starts: Sequence[Choices], origin: str = EARLIER) -> None:
        """Takes the best of these, if it is smaller than the incumbent."""
        starts = [self._without_barred(self._scorer.permitted(start)) for start in starts]
        for choices, build in zip(starts, self.build(starts), strict=True):
            if build and build.size < self.best.build.size and not self._scorer.disturbed(build):
                self.best = Candidate(choices, build)
        self._balance(origin)

    def step(self, closing: bool = False) -> bool:
        """Runs a round of trials, or if `closing` only confirms. False if nothing was left."""
        self.round += 1
        base = self.best
        trials = [] if closing else self._proposals(self._width - self._is_due())
        confirming = self._take_finds() if self._is_due() or not trials else []
        changes = [trial.change for _, trial in trials]
        if confirming:
            changes.append({key: v for find in confirming for key, v in find.change.items()})
        if not changes:
            return False
        candidates = [changed(base.choices, self._without_barred(change)) for change in changes]
        seconds = [0.0] * len(changes)
        builds = self.build(candidates, seconds)

        whole = [trial.whole for _, trial in trials] + [True]
        better = [
            (build.size, number, Candidate(candidates[number], build))
            for number, build in enumerate(builds)
            if build and whole[number] and build.size < base.build.size
            if not self._scorer.disturbed(build)
        ]
        if better:
            _, number, self.best = min(better, key=lambda each: each[:2])
            self._credit(confirming if number == len(trials) else [Find(changes[number], 1)], base)
        for (lever, trial), build, spent in zip(trials, builds, seconds, strict=False):
            self._finds += (finds := lever.judge(trial, base, build, spent))
            _trace(trial.change, base, build, sum(find.gain for find in finds), spent)
        if confirming:
            self._review(confirming, base, builds[-1])
            _trace(changes[-1], base, builds[-1], sum(f.gain for f in confirming), seconds[-1])
        self._finds = [find for find in self._finds if self._is_new(find.change)]
        self._waited = (self._waited + len(trials)) * bool(self._finds)
        return True

    def bar(self, key: Key, value: Any, fallback: Candidate) -> None:
        """Never makes this choice again, and goes back on it. `fallback` is known to be sound."""
        self.barred.append((key, value))
        choices = changed(self.best.choices, {key: fallback.choices.get(key)})
        (build,) = self.build([choices])
        sound = build and build.size < fallback.build.size and not self._scorer.disturbed(build)
        self.round += 1
        self.best = Candidate(choices, build) if build and sound else fallback
        self._balance(key[0])

    def _proposals(self, count: int) -> list[tuple[Lever, Trial]]:
        trials: list[tuple[Lever, Trial]] = []
        spent = set()
        self._passed_over.update(self._levers.keys())
        while len(trials) < count:
            promises = {
                name: lever.promise(self.best) * (1 + _AGEING * self._passed_over[name])
                for name, lever in self._levers.items()
                if name not in spent
            }
            if not any(promises.values()):
                break
            name = max(promises, key=promises.__getitem__)
            self._passed_over[name] = 0
            proposed = self._levers[name].propose(self.best)
            trials += [(self._levers[name], trial) for trial in proposed]
            spent |= set() if proposed else {name}
        return trials

    def _is_due(self) -> bool:
        pressing = sum(find.gain for find in self._finds) >= _PRESSING * self.best.build.size
        return bool(self._doubtful) or pressing or self._waited >= _MAX_WAIT

    def _take_finds(self) -> Sequence[Find]:
        if self._doubtful:
            return self._doubtful.popleft()
        # A find that overlaps a better one is dropped. Its lever tries it again after that.
        finds, taken = [], set[str]()
        for find in sorted(self._finds, key=lambda find: -find.gain):
            if taken.isdisjoint(find.reach):
                finds.append(find)
                taken |= find.reach
        self._finds, self._waited = [], 0
        return finds[::-1]  # Where two disagree, the later one wins.

    def _review(self, finds: Sequence[Find], before: Candidate, after: ProgramBuild | None) -> None:
        """Keeps for another try what was good in a confirmation that didn't become the best."""
        if after is self.best.build:
            touched = set[str]().union(*(find.reach for find in finds))
            self._finds = [find for find in self._finds if touched.isdisjoint(find.reach)]
            return
        saved = savings(before.build, after) if after else {}
        kept = [
            f for f in finds if not (after and f.reach) or sum(saved.get(n, 0) for n in f.reach) > 0
        ]
        if after and after.size < before.build.size and not self._scorer.disturbed(after):
            self._finds += kept
            return
        groups = [kept] if len(kept) < len(finds) else [kept[::2], kept[1::2]] * (len(kept) > 1)
        least = _WORTH_ANOTHER_TRY * self.best.build.size
        self._doubtful += (group for group in groups if sum(f.gain for f in group) >= least)

    def _is_new(self, change: Change) -> bool:
        change = self._without_barred(change)
        return bool(difference(self.best.choices, changed(self.best.choices, change)))

    def _without_barred(self, change: Change) -> Change:
        if not self.barred:
            return change
        # An option that broke the program is kept from single files and from compiles too.
        options = [v for _, v in self.barred if isinstance(v, str) and v.startswith("-")]
        return {k: v for k, v in change.items() if (k, v) not in self.barred and v not in options}

    def _credit(self, finds: Sequence[Find], before: Candidate) -> None:
        """Shares the real gain among the sorts of choice, as each was expected to give."""
        shares = Counter[str]()
        for find in finds:
            shares[next(reversed(list(find.change)))[0]] += math.ceil(find.gain)
        for sort, share in shares.items():
            self.gains[sort] += (before.build.size - self.best.build.size) * share // shares.total()
        self._balance(shares.most_common(1)[0][0])

    def _balance(self, sort: str) -> None:
        """Gives `sort` whatever it takes for the gains to add up."""
        assert self._scorer.default is not None
        self.gains[sort] += self._scorer.default.size - self.best.build.size - self.gains.total()


def _trace(
    change: Change, before: Candidate, after: ProgramBuild | None, found: float, seconds: float
) -> None:
    what = describe(*next(iter(change.items())))[:60]
    saved = "fails" if after is None else f"saves {before.build.size - after.size}"
    more = len(change) - 1
    _log.debug(
        "Trying %s and %d more: %s, finds %.0f, in %.1f s", what, more, saved, found, seconds
    )
