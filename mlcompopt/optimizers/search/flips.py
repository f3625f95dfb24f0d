"""Judging many changes to single functions in one build.

A proposal makes as many flips as reach different functions, and each is judged by the functions
that it reaches. The search then confirms the good ones together, by a real link.
"""

import abc
import math
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Change
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, SearchProblem, Solution
from mlcompopt.optimizers.search.reach import CallGraph

_PRIOR_GAIN = 0.01
"""The share of the program that the first proposal is expected to save."""
_MEMORY = 0.7
_WORST_GUESS = -1500
_MAX_GROWTH = 0.2
"""How much a proposal may be expected to grow the program, since that slows its build."""
_RETRY_PENALTY = 15
_LEAST_GAIN = 2
_LEAST_SHARE = 1e-5
"""Of the instructions. Fewer aren't worth what a flip may add to the size."""


@dataclass(frozen=True)
class Flip:
    name: str
    change: Change
    reach: frozenset[str]
    guess: float
    stamp: int
    """Stands for the sizes of the functions that it reaches."""


class _Memory(msgspec.Struct):
    rate: float | None
    tried: dict[str, tuple[float, int, int]]


class FlipLever(Lever):
    state_model = _Memory

    def __init__(self, problem: SearchProblem) -> None:
        baseline, self._problem, self._objective = problem.start, problem, problem.objective
        cost = self._objective.metric.cost(baseline)
        self._least_gain = max(_LEAST_GAIN, _LEAST_SHARE * cost * self._objective.is_for_speed)
        # Forcing these could break the build, or overrule what their source asks for.
        self._bound = set(baseline.survey.bound)
        for each in baseline.objects.values():
            self._bound |= each.survey.bound
        self._tried: dict[str, tuple[float, int, int]] = {}
        """For each flip: its last gain, its stamp then, and how often it was tried."""
        self._prior_gain = _PRIOR_GAIN * cost
        self._measured_rate: float | None = None
        self._suspects: deque[Sequence[Flip]] = deque()
        self._busy: set[str] = set()
        self._best: Solution | None = None
        self._graph = CallGraph(baseline)
        self._flips: list[Flip] = []

    def expected_gain_per_second(self, best: Solution) -> float:
        return max(self._rate, 1e-3) if self._suspects or any(self._open(best)) else 0.0

    def propose(self, best: Solution) -> list[Proposal]:
        flips = self._suspects.popleft() if self._suspects else self._pack(best)
        self._busy.update(flip.name for flip in flips)
        change = {key: value for flip in flips for key, value in flip.change.items()}
        return [Proposal(change, whole=False, notes=flips)] if flips else []

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        flips: Sequence[Flip] = proposal.notes
        if after is None and flips[1:]:
            self._suspects += flips[::2], flips[1::2]
            return []
        self._busy.difference_update(flip.name for flip in flips)
        if after is None:
            self._bound.update(key[1] for key in proposal.change)
            self._best = None
            return []
        candidates = []
        for flip, gain in zip(flips, self._share(flips, before.build, after), strict=True):
            gain -= self._objective.toll(before.build, after, flip.reach)
            tries = self._tried.get(flip.name, (0, 0, 0))[2]
            self._tried[flip.name] = gain, flip.stamp, tries + 1
            if gain >= self._least_gain:
                if back := self._undoing(flip):  # That has just been measured too.
                    self._tried[back] = -gain, _stamp(flip.reach, after), tries + 1
                candidates.append(Candidate(flip.change, gain, flip.reach))
        rate = sum(candidate.gain for candidate in candidates) / seconds
        self._measured_rate = _MEMORY * self._rate + (1 - _MEMORY) * rate
        return candidates

    @property
    def _rate(self) -> float:
        if self._measured_rate is None:
            return self._prior_gain / self._problem.pace.build_seconds
        return self._measured_rate

    def state(self) -> _Memory:
        return _Memory(self._measured_rate, self._tried)

    def restore(self, state: _Memory) -> None:
        self._measured_rate, self._tried = state.rate, state.tried

    def _open(self, best: Solution) -> Iterator[tuple[float, Flip]]:
        """The flips that may do something that hasn't been seen, and what to expect of each."""
        if best is not self._best:
            self._best, self._graph = best, CallGraph(best.build)
            self._flips = list(self._list(best))
        for flip in self._flips:
            gain, stamp, tries = self._tried.get(flip.name, (flip.guess, -1, 0))
            if stamp != flip.stamp and flip.name not in self._busy and gain > _WORST_GUESS:
                yield gain - _RETRY_PENALTY * tries**2, flip

    @abc.abstractmethod
    def _changes(self, best: Solution) -> Iterator[tuple[str, Change, float]]:
        """Each possible flip's name, its change, and the bytes that it may save."""

    @abc.abstractmethod
    def _reach(self, change: Change) -> frozenset[str]: ...

    def _undoing(self, flip: Flip) -> str | None:
        """The name of the flip that leads straight back, if there is one."""
        return None

    def _list(self, best: Solution) -> Iterator[Flip]:
        for name, change, guess in self._changes(best):
            symbols = (key[1] for key in change if key[0] != "option")
            is_open = all(map(self._problem.is_open, symbols))
            if is_open and (reach := self._reach(change)).isdisjoint(self._problem.frozen):
                yield Flip(name, change, reach, guess, _stamp(reach, best.build))

    def _pack(self, best: Solution) -> list[Flip]:
        """The most promising flips that reach no common function. A wide one has to wait longer."""
        ranked = sorted(self._open(best), key=lambda each: _rank(*each), reverse=True)
        chosen: list[Flip] = []
        taken: set[str] = set()
        room = _MAX_GROWTH * best.build.size
        for expected_gain, flip in ranked:
            if taken.isdisjoint(flip.reach) and (room := room + min(expected_gain, 0)) > 0:
                chosen.append(flip)
                taken |= flip.reach
        return chosen or [flip for _, flip in ranked[:1]]

    def _share(self, flips: Sequence[Flip], before: Build, after: Build) -> list[float]:
        """What each flip saved. A function that none reaches counts for the flips near it."""
        saved, graphs = self._objective.savings(before, after), (self._graph, CallGraph(after))
        gains = [math.fsum(saved.get(name, 0) for name in flip.reach) for flip in flips]
        strays = saved.keys() - set().union(*(flip.reach for flip in flips))
        claims: defaultdict[str, list[int]] = defaultdict(list)
        for number, flip in enumerate(flips):
            for name in strays.intersection(_near(flip, graphs)):
                claims[name].append(number)
        # GCC limits how much a function may grow, so one callee's coming in can push another out.
        for name in strays & (before.weights.keys() ^ after.weights.keys()):
            hosts = graphs[name in before.weights].hosts(name)
            if owners := [n for n, flip in enumerate(flips) if not flip.reach.isdisjoint(hosts)]:
                claims[name] = owners
        for name, claimants in sorted(claims.items()):
            for number in claimants:
                gains[number] += saved[name] / len(claimants)
        return gains


def _stamp(reach: Iterable[str], build: Build) -> int:
    return zlib.crc32(repr(sorted(round(build.bytes_of(name)) for name in reach)).encode())


def _rank(expected_gain: float, flip: Flip) -> float:
    width = math.sqrt(len(flip.reach))
    return expected_gain / width if expected_gain > 0 else expected_gain - 2 * width


def _near(flip: Flip, graphs: Iterable[CallGraph]) -> set[str]:
    """What the flipped callees call, and what is folded with a function that the flip reaches."""
    near: set[str] = set()
    for graph in graphs:
        callees = {name for key in flip.change for name in graph.callees(key[1])}
        near |= callees | graph.reach(key[1] for key in flip.change)
        near.update(twin for name in flip.reach | callees for twin in graph.twins(name))
    return near
