"""The lever of options for single functions. One build tries something else in each of them.

At first that is the same option everywhere. Later each function gets a random set of its own.
"""

import random
from collections.abc import Iterator, Mapping, Sequence

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Change, name_of
from mlcompopt.optimizers.search.lever import (
    Candidate,
    Lever,
    Proposal,
    SearchProblem,
    Solution,
    twins_of,
)
from mlcompopt.toolchains.configuration import RUNTIME_ROUTINE

_LEAST_LENGTH, _LEAST_GAIN = 24, 2
_AGAIN = 0.15
"""The share of its last gain that an option is expected to give anew, once others have changed."""
_LEAST_SHARE = 2e-5
_RANDOM_SETS, _RANDOM_PERCENT, _MEMORY = "", 0.15, 0.6
_MOST_AT_ONCE = 4


class FunctionOptionLever(Lever):
    state_model = dict[str, float]

    def __init__(self, problem: SearchProblem, options: Mapping[str, float], seed: int) -> None:
        """`options` has the percent that each may save."""
        self._problem, self._options, self._rng = problem, options, random.Random(seed)
        self._seconds: float | None = None
        self._expected = {option: percent / 100 for option, percent in options.items()}
        if problem.empty.config.gcc and options:
            self._expected[_RANDOM_SETS] = _RANDOM_PERCENT / 100

    def expected_gain_per_second(self, best: Solution) -> float:
        share = max(self._expected.values(), default=0)
        cost = self._problem.objective.metric.cost(best.build)
        seconds = self._seconds or self._problem.pace.build_seconds
        return share * cost / seconds if share > _LEAST_SHARE else 0.0

    def propose(self, best: Solution) -> list[Proposal]:
        option = max(self._expected, key=self._expected.__getitem__)
        flips = dict(self._flips(option, best))
        if option != _RANDOM_SETS or not flips:
            self._expected[option] = 0.0
        change = {key: value for flip in flips.values() for key, value in flip.items()}
        return [Proposal(change, whole=False, notes=(option, flips))] if flips else []

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        (option, flips), objective = proposal.notes, self._problem.objective
        if after is None:  # This compiler can't do without that pass, or lacks the attribute.
            self._options = {name: n for name, n in self._options.items() if name != option}
            self._expected[option] *= _MEMORY
            return []
        saved, candidates = objective.savings(before.build, after), []
        for twins, change in flips.items():
            gain = sum(saved.get(name, 0) for name in twins)
            gain -= objective.toll(before.build, after, twins)
            # A function that went was inlined or folded, which isn't its own option's doing.
            if gain >= _LEAST_GAIN and twins <= after.weights.keys():
                candidates.append(Candidate(change, gain, twins))
        spoiled = self._problem.spoiled(after) if candidates else frozenset()
        gains = (each.gain for each in candidates if spoiled.isdisjoint(each.reach))
        found = sum(gains) / objective.metric.cost(before.build)
        if option == _RANDOM_SETS:
            self._expected[option] = _MEMORY * self._expected[option] + (1 - _MEMORY) * found
        else:
            self._expected[option] = _AGAIN * found
        self._seconds = ((self._seconds or seconds) + seconds) / 2
        return candidates

    def state(self) -> dict[str, float]:
        return self._expected

    def restore(self, state: dict[str, float]) -> None:
        self._expected |= {name: each for name, each in state.items() if name in self._expected}

    def _flips(self, option: str, best: Solution) -> Iterator[tuple[frozenset[str], Change]]:
        build, costs = best.build, self._problem.objective.metric.by_function(best.build)
        for name, twins in twins_of(build).items():
            is_worthwhile = costs.get(name) and build.weights[name].size >= _LEAST_LENGTH
            if name == min(twins) and is_worthwhile and all(map(self._is_free, twins)):
                symbols = [
                    s for each in sorted(twins) for s in build.survey.clones.get(each, [each])
                ]
                change: dict[tuple[str, ...], str | None] = {}
                for each in self._random_set() if option == _RANDOM_SETS else [option]:
                    keys = [("function", symbol, name_of(each)) for symbol in symbols]
                    change |= dict.fromkeys(
                        keys, None if best.choices.get(keys[0]) == each else each
                    )
                if change:
                    yield twins, change

    def _random_set(self) -> Sequence[str]:
        weights = [percent**0.5 for percent in self._options.values()]
        count = self._rng.randint(1, _MOST_AT_ONCE)
        return sorted({*self._rng.choices([*self._options], weights, k=count)}) if weights else ()

    def _is_free(self, name: str) -> bool:
        return self._problem.is_open(name) and not RUNTIME_ROUTINE.fullmatch(name)
