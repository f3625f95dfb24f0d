"""The builds of a search that no other beats in both size and speed."""

from mlcompopt.measure.speed import SPEED
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Choices
from mlcompopt.optimizers.search.lever import SearchProblem, Solution

_KEPT, _PLOTTED = 8, 500


class Front:
    """It stays empty without a workload. All of its builds keep every guard but that on speed."""

    def __init__(self, problem: SearchProblem) -> None:
        self.solutions: list[Solution] = []
        """The smallest first."""
        self.tried: list[tuple[int, int]] = []
        """The bytes and the instructions of real builds."""
        self._problem = problem
        self.offer({}, problem.start)

    def offer(self, choices: Choices, build: Build | None) -> None:
        objective = self._problem.objective
        if not objective.workload or build is None or build.is_rough:
            return
        size, count = point = self.point(build)
        self.tried = [*self.tried[1 - _PLOTTED :], point]
        points = [self.point(each.build) for each in self.solutions]
        if any(other_size <= size and other <= count for other_size, other in points):
            return
        if any(each.guard != SPEED for each in objective.violations(self._problem.baseline, build)):
            return
        rivals = zip(self.solutions, points, strict=True)
        kept = [each for each, (other_size, other) in rivals if other_size < size or other < count]
        self.solutions = sorted([*kept, Solution(choices, build)], key=lambda s: s.build.size)
        if len(self.solutions) > _KEPT:
            del self.solutions[min(range(1, _KEPT), key=self._area)]

    def point(self, build: Build) -> tuple[int, int]:
        return build.size, self._problem.objective.others["instructions"].cost(build)

    def _area(self, at: int) -> int:
        """What only this point adds to the front."""
        smaller, own, faster = (self.point(s.build) for s in self.solutions[at - 1 : at + 2])
        return (faster[0] - own[0]) * (smaller[1] - own[1])
