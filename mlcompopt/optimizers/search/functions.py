"""The levers for single functions: whether to inline one, and at which size level to compile it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Change, name_of
from mlcompopt.optimizers.search.flips import Flip, FlipLever
from mlcompopt.optimizers.search.lever import SearchProblem, Solution

_AS_AT_OZ = ("-inline-threshold=3", "-inlinehint-threshold=3")
"""With these, a function at `-Os` inlines what it does at `-Oz`: calls whose cost is under 5."""


class AnswerLever(FlipLever):
    def _changes(self, best: Solution) -> Iterator[tuple[str, Change, float]]:
        """Folded functions are flipped together, since one alone would undo the folding."""
        graph, choices = self._graph, best.choices
        self._bound |= {name for name in best.build.survey.bound if ("answer", name) not in choices}
        groups: defaultdict[tuple[str, bool], dict[str, float]] = defaultdict(dict)
        for callee, answer, guess in self._guesses(best.build):
            if callee not in self._bound and choices.get(("answer", callee)) != answer:
                groups[graph.twins(callee)[0], answer][callee] = guess
        for (first, answer), guesses in sorted(groups.items()):
            change: Change = {("answer", callee): answer for callee in sorted(guesses)}
            yield f"{answer:d}{first}", change, math.fsum(guesses.values())
        for key, answer in choices.items():
            if key[0] == "answer":  # Clang's own choice for each call is a third answer.
                found = self._tried.get(f"{answer:d}{key[1]}", (0, 0, 0))[0]
                yield f"-{key[1]}", {key: None}, -abs(found) - 20

    def _reach(self, change: Change) -> frozenset[str]:
        return self._graph.reach(key[1] for key in change)

    def _guesses(self, build: Build) -> Iterator[tuple[str, bool, float]]:
        """For speed, only code that runs matters, and a short function that runs much is called."""
        counts = self._objective.metric.by_function(build)
        for callee, answer, guess in self._graph.guesses():
            if not self._objective.is_for_speed:
                yield callee, answer, guess
            elif answer and counts.get(callee):
                yield callee, answer, counts[callee] / math.sqrt(build.weights[callee].size or 1)
            elif not answer and any(map(counts.get, self._graph.hosts(callee))):
                yield callee, answer, 0.0


class LevelLever(FlipLever):
    """Some functions are smaller at `-Os` than at `-Oz`, whose tricks can cost unwind tables."""

    def __init__(self, problem: SearchProblem, level: str) -> None:
        """`level` is the flag that most of the build has."""
        super().__init__(problem)
        self._bound.clear()
        self._other = {"-Oz": "Os", "-Os": "Oz"}.get(level)

    def expected_gain_per_second(self, best: Solution) -> float:
        """One proposal takes in all functions, so the next is worth only as much as has changed."""
        share = sum(1 for _ in self._open(best)) / max(len(self._flips), 1)
        return super().expected_gain_per_second(best) * share**2 / (1 + 4 * bool(self._tried))

    def _changes(self, best: Solution) -> Iterator[tuple[str, Change, float]]:
        pins: Change = {
            key: option
            for option in (_AS_AT_OZ if self._other == "Os" else ())
            if (key := ("option", name_of(option))) not in best.choices
        }
        for name in sorted(best.build.weights) if self._other else ():
            twins = self._graph.twins(name)
            if name == twins[0] and self._bound.isdisjoint(twins):
                level = None if ("level", name) in best.choices else self._other
                change: Change = {**pins, **{("level", twin): level for twin in twins}}
                yield f"{'+' if level else '-'}{name}", change, 0.0

    def _undoing(self, flip: Flip) -> str:
        return {"+": "-", "-": "+"}[flip.name[0]] + flip.name[1:]

    def _reach(self, change: Change) -> frozenset[str]:
        return frozenset(key[1] for key in change if key[0] == "level")

    def _share(self, flips: Sequence[Flip], before: Build, after: Build) -> list[float]:
        """A function that went was inlined by another, which isn't its own level's doing."""
        saved = self._objective.savings(before, after)
        return [
            math.fsum(saved.get(n, 0) for n in flip.reach if n in after.weights) for flip in flips
        ]
