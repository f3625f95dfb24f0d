"""The lever of options for single functions. One build turns an option over in all of them."""

from collections.abc import Iterator, Mapping

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Change, name_of
from mlcompopt.optimizers.search.lever import (
    Candidate,
    Lever,
    Proposal,
    Solution,
    Subject,
    twins_of,
)
from mlcompopt.toolchains.tuning import PROMOTED, RUNTIME_ROUTINE

_LEAST_LENGTH, _LEAST_GAIN = 24, 2
_AGAIN = 0.15
"""The share of its last gain that an option is expected to give anew, once others have changed."""
_LEAST_SHARE = 2e-5


class FunctionOptionLever(Lever):
    state_model = dict[str, float]

    def __init__(self, subject: Subject, options: Mapping[str, float]) -> None:
        """`options` has the percent that each may save."""
        self._subject, self._seconds = subject, subject.build_seconds
        self._expected = {option: percent / 100 for option, percent in options.items()}
        gcc = subject.empty.tuning.gcc
        self._reachable = None
        if gcc and not subject.kind.has_lto:  # The compile of a source must know its functions.
            self._reachable = {name for names in gcc.sources.values() for name in names}

    def expected_gain_per_second(self, best: Solution) -> float:
        share = max(self._expected.values(), default=0)
        cost = self._subject.objective.metric.cost(best.build)
        return share * cost / self._seconds if share > _LEAST_SHARE else 0.0

    def propose(self, best: Solution) -> list[Proposal]:
        option = max(self._expected, key=self._expected.__getitem__)
        self._expected[option] = 0.0
        flips = dict(self._flips(option, best))
        change = {key: value for flip in flips.values() for key, value in flip.items()}
        return [Proposal(change, whole=False, notes=(option, flips))] if flips else []

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        if after is None:  # This compiler can't do without that pass, or lacks the attribute.
            return []
        (option, flips), objective = proposal.notes, self._subject.objective
        saved, candidates = objective.savings(before.build, after), []
        for twins, change in flips.items():
            gain = sum(saved.get(name, 0) for name in twins)
            gain -= objective.toll(before.build, after, twins)
            # A function that went was inlined or folded, which isn't its own option's doing.
            if gain >= _LEAST_GAIN and twins <= after.weights.keys():
                candidates.append(Candidate(change, gain, twins))
        found = sum(each.gain for each in candidates) / objective.metric.cost(before.build)
        self._expected[option], self._seconds = _AGAIN * found, (self._seconds + seconds) / 2
        return candidates

    def state(self) -> dict[str, float]:
        return self._expected

    def restore(self, state: dict[str, float]) -> None:
        self._expected |= {
            option: each for option, each in state.items() if option in self._expected
        }

    def _flips(self, option: str, best: Solution) -> Iterator[tuple[frozenset[str], Change]]:
        build, costs = best.build, self._subject.objective.metric.by_function(best.build)
        for name, twins in twins_of(build).items():
            is_worthwhile = costs.get(name) and build.weights[name].size >= _LEAST_LENGTH
            if name == min(twins) and is_worthwhile and all(map(self._is_free, twins)):
                symbols = [
                    s for each in sorted(twins) for s in build.survey.clones.get(each, [each])
                ]
                keys = [("function", symbol, name_of(option)) for symbol in symbols]
                is_set = best.choices.get(keys[0]) == option
                yield twins, dict.fromkeys(keys, None if is_set else option)

    def _is_free(self, name: str) -> bool:
        if PROMOTED in name or RUNTIME_ROUTINE.fullmatch(name) or name in self._subject.frozen:
            return False
        return self._reachable is None or name in self._reachable
