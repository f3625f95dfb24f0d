"""Measures choices on the search's programs, and remembers what it has tried on the incumbent."""

import itertools
import math
from collections.abc import Sequence

from mlcompopt.measure.joining import joined
from mlcompopt.measure.store import digest, network_key
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.optimizers.protocol import Batch, Steps
from mlcompopt.optimizers.search.choices import Choices, policy_of
from mlcompopt.optimizers.search.front import Front
from mlcompopt.optimizers.search.lever import SearchProblem, Solution
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import StoredConfiguration


class Trials:
    def __init__(self, problem: SearchProblem) -> None:
        self.front = Front(problem)
        self.round = self.count = 0
        self._problem = problem
        self._incumbent: Solution | None = None
        self._tried: dict[str, Build | None] = {}
        """With its build, if that was an improvement."""
        self._announced: set[str] = set()

    def policy(self, choices: Choices) -> Policy:
        return policy_of(choices, self._problem.empty, self.round)

    def is_new(self, choices: Choices, incumbent: Solution, is_rough: bool = False) -> bool:
        """Whether they are yet to be tried. The caller is then taken to try them."""
        key = self._key(self.policy(choices), incumbent, is_rough)
        is_new = key not in self._tried and key not in self._announced
        self._announced.add(key)
        return is_new

    def measure(
        self,
        choices: Sequence[Choices],
        incumbent: Solution,
        deadline: float = math.inf,
        rough: Sequence[bool] = (),
    ) -> Steps[list[Measurement]]:
        """What has been tried on this incumbent has a build only if that was an improvement."""
        wanted = [(self.policy(c), bool(r)) for c, r in itertools.zip_longest(choices, rough)]
        keys = [self._key(policy, incumbent, is_rough) for policy, is_rough in wanted]
        due = {key: each for key, each in zip(keys, wanted, strict=True) if key not in self._tried}
        likes = [incumbent.build if is_rough else None for _, is_rough in due.values()]
        self._announced.clear()
        measured = yield from self._run([p for p, _ in due.values()], deadline, likes)
        results, objective = dict(zip(due, measured, strict=True)), self._problem.objective
        for key, each in zip(keys, choices, strict=True):
            if key in due:
                build = None if results[key].failures else results[key].build
                self.front.offer(each, build)
                is_kept = build and objective.gain(incumbent.build, build) > 0
                self._tried[key] = build if is_kept else None
        return [results.get(key) or Measurement(self._tried[key]) for key in keys]

    def passes(self, choices: Choices) -> Steps[bool]:
        """Whether these choices give programs that pass the user's check."""
        cutoff = self._problem.pace.budget.cutoff
        (result,) = yield from self._run([self.policy(choices)], cutoff, [None], is_checked=True)
        return not result.failures

    def _run(
        self,
        policies: Sequence[Policy],
        deadline: float,
        likes: Sequence[Build | None],
        is_checked: bool = False,
    ) -> Steps[list[Measurement]]:
        corpora, objective = self._problem.corpora, self._problem.objective
        check = objective.check if is_checked else None
        trials = [
            Trial(corpus, policy, like=like, check=check, workload=objective.workload)
            for policy, like in zip(policies, likes, strict=True)
            for corpus in corpora
        ]
        # A confirmation comes last and takes longest, so it is started first.
        results = (yield Batch(trials[::-1], "search", deadline))[::-1]
        self.count += len(policies)
        starts = range(0, len(results), len(corpora))
        return [joined(results[start : start + len(corpora)]) for start in starts]

    def _key(self, policy: Policy, incumbent: Solution, is_rough: bool) -> str:
        if incumbent is not self._incumbent:
            self._incumbent, self._tried, self._announced = incumbent, {}, set()
            self._tried[self._key(self.policy(incumbent.choices), incumbent, False)] = None
        config = policy.config
        choices = StoredConfiguration.of(config), config.outlining
        return digest(network_key(policy), choices, is_rough)
