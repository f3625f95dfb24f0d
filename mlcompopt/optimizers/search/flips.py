"""Judging many changes to single functions in one build.

A trial makes as many flips as reach different functions, and each is judged by the functions that
it reaches. The search then confirms the good ones together, by a real link.
"""

import abc
import math
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlcompopt.measure.programs import ProgramBuild, ProgramBuilder
from mlcompopt.optimizers.search.choices import Change
from mlcompopt.optimizers.search.lever import Candidate, Find, Trial, savings
from mlcompopt.optimizers.search.reach import CallGraph

_FIRST_HOPE = 0.01
"""The share of the program that the first trial is expected to save."""
_MEMORY = 0.7
_WORST_GUESS = -1500
_MAX_GROWTH = 0.2
"""How much a trial may be expected to grow the program, since that slows its build."""
_RETRY_PENALTY = 15
_LEAST_GAIN = 2
_PROMOTED = ".llvm."
"""ThinLTO adds this and a hash of the module to a local name. The next build has another hash."""


@dataclass(frozen=True)
class Flip:
    name: str
    change: Change
    reach: frozenset[str]
    guess: float
    stamp: int
    """Stands for the sizes of the functions that it reaches."""


class FlipLever(abc.ABC):
    def __init__(
        self, builder: ProgramBuilder, plain: ProgramBuild, frozen: Collection[str]
    ) -> None:
        self._frozen = frozen
        # Forcing these could break the build, or overrule what their source asks for.
        self._bound = set(plain.survey.bound)
        for each in plain.objects.values():
            self._bound |= each.survey.bound
        self._tried: dict[str, tuple[float, int, int]] = {}
        """For each flip: its last gain, its stamp then, and how often it was tried."""
        self._rate = _FIRST_HOPE * plain.size / builder.seconds
        self._suspects: deque[Sequence[Flip]] = deque()
        self._busy: set[str] = set()
        self._best: Candidate | None = None
        self._graph = CallGraph(plain)
        self._flips: list[Flip] = []

    def promise(self, best: Candidate) -> float:
        return max(self._rate, 1e-3) if self._suspects or any(self._open(best)) else 0.0

    def propose(self, best: Candidate) -> list[Trial]:
        flips = self._suspects.popleft() if self._suspects else self._pack(best)
        self._busy.update(flip.name for flip in flips)
        change = {key: value for flip in flips for key, value in flip.change.items()}
        return [Trial(change, whole=False, notes=flips)] if flips else []

    def judge(
        self, trial: Trial, before: Candidate, after: ProgramBuild | None, seconds: float
    ) -> list[Find]:
        flips: Sequence[Flip] = trial.notes
        if after is None and flips[1:]:
            self._suspects += flips[::2], flips[1::2]
            return []
        self._busy.difference_update(flip.name for flip in flips)
        if after is None:
            self._bound.update(key[1] for key in trial.change)
            self._best = None
            return []
        finds = []
        for flip, gain in zip(flips, self._share(flips, before.build, after), strict=True):
            tries = self._tried.get(flip.name, (0, 0, 0))[2]
            self._tried[flip.name] = gain, flip.stamp, tries + 1
            if gain >= _LEAST_GAIN:
                if back := self._undoing(flip):  # That has just been measured too.
                    self._tried[back] = -gain, _stamp(flip.reach, after), tries + 1
                finds.append(Find(flip.change, gain, flip.reach))
        rate = sum(find.gain for find in finds) / max(seconds, 0.01)
        self._rate = _MEMORY * self._rate + (1 - _MEMORY) * rate
        return finds

    def state(self) -> Any:
        return {"rate": self._rate, "tried": self._tried}

    def restore(self, state: Any) -> None:
        self._rate = float(state["rate"])
        self._tried = {name: (g, stamp, n) for name, (g, stamp, n) in state["tried"].items()}

    def _open(self, best: Candidate) -> Iterator[tuple[float, Flip]]:
        """The flips that may do something that hasn't been seen, and what to expect of each."""
        if best is not self._best:
            self._best, self._graph = best, CallGraph(best.build)
            self._flips = list(self._list(best))
        for flip in self._flips:
            gain, stamp, tries = self._tried.get(flip.name, (flip.guess, -1, 0))
            if stamp != flip.stamp and flip.name not in self._busy and gain > _WORST_GUESS:
                yield gain - _RETRY_PENALTY * tries**2, flip

    @abc.abstractmethod
    def _changes(self, best: Candidate) -> Iterator[tuple[str, Change, float]]:
        """Each possible flip's name, its change, and the bytes that it may save."""

    @abc.abstractmethod
    def _reach(self, change: Change) -> frozenset[str]: ...

    def _undoing(self, flip: Flip) -> str | None:
        """The name of the flip that leads straight back, if there is one."""
        return None

    def _list(self, best: Candidate) -> Iterator[Flip]:
        for name, change, guess in self._changes(best):
            if any(_PROMOTED in key[1] for key in change):
                continue
            if (reach := self._reach(change)).isdisjoint(self._frozen):
                yield Flip(name, change, reach, guess, _stamp(reach, best.build))

    def _pack(self, best: Candidate) -> list[Flip]:
        """The most hopeful flips that reach no common function. A wide one has to wait longer."""
        ranked = sorted(self._open(best), key=lambda each: _rank(*each), reverse=True)
        chosen: list[Flip] = []
        taken: set[str] = set()
        room = _MAX_GROWTH * best.build.size
        for hope, flip in ranked:
            if taken.isdisjoint(flip.reach) and (room := room + min(hope, 0)) > 0:
                chosen.append(flip)
                taken |= flip.reach
        return chosen or [flip for _, flip in ranked[:1]]

    def _share(
        self, flips: Sequence[Flip], before: ProgramBuild, after: ProgramBuild
    ) -> list[float]:
        """What each flip saved. A function that none reaches counts for the flips near it."""
        saved, graphs = savings(before, after), (self._graph, CallGraph(after))
        gains = [sum(saved.get(name, 0) for name in flip.reach) for flip in flips]
        strays = saved.keys() - set().union(*(flip.reach for flip in flips))
        claims: defaultdict[str, list[int]] = defaultdict(list)
        for number, flip in enumerate(flips):
            for name in strays.intersection(_near(flip, graphs)):
                claims[name].append(number)
        for name, claimants in claims.items():
            for number in claimants:
                gains[number] += saved[name] / len(claimants)
        return gains


def _stamp(reach: Iterable[str], build: ProgramBuild) -> int:
    return zlib.crc32(repr(sorted(round(build.bytes_of(name)) for name in reach)).encode())


def _rank(hope: float, flip: Flip) -> float:
    width = math.sqrt(len(flip.reach))
    return hope / width if hope > 0 else hope - 2 * width


def _near(flip: Flip, graphs: Iterable[CallGraph]) -> set[str]:
    """What the flipped callees call, and what is folded with a function that the flip reaches."""
    near: set[str] = set()
    for graph in graphs:
        callees = {name for key in flip.change for name in graph.callees(key[1])}
        near |= callees | graph.reach(key[1] for key in flip.change)
        near.update(twin for name in flip.reach | callees for twin in graph.twins(name))
    return near
