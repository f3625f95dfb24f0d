"""The lever of register allocation: a (1+1) evolution strategy for each function, all in one build.

A proposal gives every function mutated weights for both advisors, and each is judged by its own
cost in the linked binary. Once the advisors are on, they answer for all functions, and their start
is only close to LLVM's own allocation. So until it beats the incumbent as a whole, the lever climbs
by itself.
"""

import random
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import ADVISORS, Change
from mlcompopt.optimizers.search.lever import (
    Candidate,
    Lever,
    Proposal,
    SearchProblem,
    Solution,
    twins_of,
)
from mlcompopt.toolchains.configuration import ANY_FUNCTION, PROMOTED
from mlcompopt.toolchains.llvm.allocator import SIZES, STEPS

_PRIOR_GAIN = 0.004
"""The share of the program that the first proposal is expected to save."""
_PUT_OFF = 0.002
"""Any other change to a function undoes what its allocation has gained, so those go first."""
_MEMORY = 0.8
_MUTATED, _BORROWED = 0.35, 0.2
"""The odds that a weight changes, and that a function tries the weights of another."""
_LEAST_LENGTH, _LEAST_GAIN = 24, 1
_FRAME_MARGIN, _FRAME_TOLL = 32, 50
_PATIENCE, _LEAST_SHARE = 12, 5e-5
"""It ends after so many proposals in a row that each found less than this share."""

Weights = tuple[tuple[float, ...], ...]
"""For each of the `ADVISORS`."""
_ZEROS: Weights = tuple((0.0,) * SIZES[name] for name in ADVISORS)


class _Found(NamedTuple):
    weights: Weights
    gain: float
    cost: float
    """That of the function in the incumbent that the gain is over."""


class _Progress(msgspec.Struct):
    rate: float
    proposals: int
    failures: int


class RegisterLever(Lever):
    state_model = _Progress

    def __init__(self, problem: SearchProblem, seed: int) -> None:
        self._problem, self._pace, self._seed = problem, problem.pace, seed
        self._total = problem.objective.metric.cost(problem.start)
        self._state = _Progress(0, 0, 0)
        self._apart: dict[str, _Found] = {}
        """The best weights of each function, while the incumbent has no advisors."""
        self._is_under_way = False

    def expected_gain_per_second(self, best: Solution) -> float:
        if self._state.failures >= _PATIENCE:
            return 0.0
        if not self._state.proposals:
            self._state.rate = _PRIOR_GAIN * self._total / self._pace.build_seconds
        return max(self._state.rate, 1e-3) * (1 if self._pace.is_late else _PUT_OFF)

    def propose(self, best: Solution) -> list[Proposal]:
        """A rough build takes half as long, so two go beside a real one."""
        return [self._proposal(best) for _ in range(2 if best.build.optimized else 1)]

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        tried: Mapping[str, Weights] = proposal.notes
        self._is_under_way = False
        gains = self._gains(tried, before.build, after) if after else {}
        if _is_on(before):
            twins = twins_of(before.build)
            candidates = [
                Candidate(_change(dict.fromkeys(twins[name], tried[name])), gain, twins[name])
                for name, gain in gains.items()
                if gain >= _LEAST_GAIN
            ]
            progress = sum(each.gain for each in candidates)
        else:
            progress = self._climb_apart(tried, gains, before.build)
            total = sum(found.gain for name, found in self._apart.items() if name in gains)
            own = {name: found.weights for name, found in self._apart.items()}
            whole = self._whole({n: w for n, w in own.items() if n in tried}, before.build)
            candidates = [Candidate(whole, total)] if total > 0 else []
        state = self._state
        state.rate = _MEMORY * state.rate + (1 - _MEMORY) * progress / seconds
        state.failures = state.failures + 1 if progress < _LEAST_SHARE * self._total else 0
        return candidates

    def state(self) -> _Progress:
        return self._state

    def restore(self, state: _Progress) -> None:
        self._state = state

    def _proposal(self, best: Solution) -> Proposal:
        """A function whose cost under its weights isn't known keeps them, in a round's first."""
        is_later, self._is_under_way = self._is_under_way, True
        self._state.proposals += 1
        rng, build = random.Random(f"{self._seed} {self._state.proposals}"), best.build
        costs, tried = self._problem.objective.metric.by_function(build), {}
        names = [name for name, twins in twins_of(build).items() if name == min(twins)]
        current = {name: self._weights(name, best) for name in names}
        proven = [weights for weights in current.values() if weights != _ZEROS]
        for name, weights in current.items():
            found = self._apart.get(name)
            is_known = is_later or _is_on(best) or (found and found.cost == costs.get(name, 0))
            is_free = costs.get(name) and self._problem.is_open(_key(name))
            if is_known and is_free and build.weights[name].size >= _LEAST_LENGTH:
                is_borrowed = proven and rng.random() < _BORROWED
                weights = rng.choice(proven) if is_borrowed else _mutated(weights, rng)
            tried[name] = weights
        return Proposal(self._whole(tried, build), whole=False, notes=tried, is_rough=True)

    def _weights(self, name: str, best: Solution) -> Weights:
        if not _is_on(best):
            return self._apart[name].weights if name in self._apart else _ZEROS
        tables = (
            best.choices.get((each, _key(name))) or best.choices.get((each, ANY_FUNCTION)) or zeros
            for each, zeros in zip(ADVISORS, _ZEROS, strict=True)
        )
        return tuple(tables)

    def _whole(self, weights: Mapping[str, Weights], build: Build) -> Change:
        """Folded functions get the same weights, or they would no longer fold."""
        twins = twins_of(build)
        own = {twin: each for name, each in weights.items() for twin in twins[name]}
        general = {} if build.policy and build.policy.config.allocates else {ANY_FUNCTION: _ZEROS}
        return _change(general | {name: each for name, each in own.items() if each != _ZEROS})

    def _gains(self, tried: Mapping[str, Weights], before: Build, after: Build) -> dict[str, float]:
        objective, twins = self._problem.objective, twins_of(before)
        saved, frames = objective.savings(before, after), self._problem.start.survey.frames
        gains, spoiled = {}, self._problem.spoiled(after)
        for name in tried:
            gain = sum(saved.get(twin, 0) for twin in twins[name])
            room = max(frames.get(name, 0) + _FRAME_MARGIN, before.survey.frames.get(name, 0))
            if after.survey.frames.get(name, 0) > room or name in spoiled:
                gain = min(gain - _FRAME_TOLL, -1 if name in spoiled else gain)
            gains[name] = gain - objective.toll(before, after, twins[name])
        return gains

    def _climb_apart(
        self, tried: Mapping[str, Weights], gains: Mapping[str, float], before: Build
    ) -> float:
        costs, progress = self._problem.objective.metric.by_function(before), 0.0
        for name, gain in gains.items():
            old, cost = self._apart.get(name), costs.get(name, 0)
            if old is None or old.cost != cost or gain > old.gain:
                progress += max(gain - (old.gain if old and old.cost == cost else 0), 0)
                self._apart[name] = _Found(tried[name], gain, cost)
        return progress


def _is_on(solution: Solution) -> bool:
    return any((name, ANY_FUNCTION) in solution.choices for name in ADVISORS)


def _key(symbol: str) -> str:
    return symbol.partition(PROMOTED)[0]


def _change(weights: Mapping[str, Weights]) -> Change:
    return {
        (advisor, _key(name)): own
        for name, both in weights.items()
        for advisor, own in zip(ADVISORS, both, strict=True)
    }


def _mutated(weights: Weights, rng: random.Random) -> Weights:
    def mutated(weight: float, step: float) -> float:
        return round(weight + rng.gauss(0, step), 1) if rng.random() < _MUTATED else weight

    return tuple(
        tuple(mutated(weight, STEPS[name]) for weight in own)
        for name, own in zip(ADVISORS, weights, strict=True)
    )
