"""Each round measures pairs of opposite perturbations of the weights, and moves to the better side.

This is the antithetic estimator of evolution strategies, with each step scaled by the spread of the
round's costs, as in augmented random search (arXiv 1803.07055).
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gin
import numpy as np

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.report import Report
from mlcompopt.measure.trial import Trial
from mlcompopt.optimizers.evolution.genomes import Genome
from mlcompopt.optimizers.protocol import Batch, Budget, InRounds, Round, Steps, Stop
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.policy import Policy

FILE_NAME = "evolution.json"
FORMAT_VERSION = 1
_ADVICE = "Train in a new --root_dir, from this one's best_policy with --policy_path."


@gin.configurable
@dataclass(frozen=True)
class Evolution:
    """`gin_configs/defaults.gin` gives and explains the values."""

    rounds: int | None
    pairs: int
    modules_per_round: int
    learning_rate: float
    halving_rounds: float

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            kinds = (int, float) if name in ("learning_rate", "halving_rounds") else (int,)
            is_valid = type(value) in kinds and (value > 0 or (name, value) == ("rounds", 0))
            if not is_valid and (name, value) != ("rounds", None):
                raise UserError(f"Evolution.{name} is {value!r}. Bind it to a positive number.")


@dataclass(frozen=True)
class EvolutionState:
    advisor: str
    weights: list[float]
    step: int = 0
    trials: int = 0
    elapsed_seconds: float = 0.0

    @classmethod
    def load(cls, root_dir: Path) -> Self | None:
        path = root_dir / FILE_NAME
        return records.load(cls, path, FORMAT_VERSION, _ADVICE) if path.exists() else None

    def save(self, root_dir: Path) -> None:
        faults.retry(lambda: records.save(self, root_dir / FILE_NAME, FORMAT_VERSION))


@dataclass
class EvolutionStrategies(InRounds):
    """An `Optimizer`. Its first snapshot is `base` itself, so a run's best is never worse."""

    advisor: str
    genome: Genome
    base: Policy
    corpora: Sequence[Corpus]
    objective: Objective
    settings: Evolution
    budget: Budget
    seed: int

    def __post_init__(self) -> None:
        self._state = EvolutionState(self.advisor, self.genome.start.tolist())
        self._best = self.base

    def best(self) -> Policy:
        return self._best

    def review(self, report: Report) -> bool:
        return False

    def facts(self) -> Mapping[str, Any]:
        return {"advisor": self.advisor, "optimizer": "evolution"}

    def state(self) -> EvolutionState:
        return dataclasses.replace(self._state, elapsed_seconds=self.budget.elapsed_seconds)

    def restore(self, state: EvolutionState) -> None:
        if (state.advisor, len(state.weights)) != (self.advisor, len(self.genome.start)):
            raise UserError(
                f"The run in --root_dir has {len(state.weights)} weights for "
                f"--advisor={state.advisor}, which don't fit this command. {_ADVICE}"
            )
        self._move_to(state)

    def _round(self) -> Steps[Round | Stop]:
        state, settings = self._state, self.settings
        if settings.rounds is not None and state.step >= settings.rounds:
            return Stop("rounds")
        if self.budget.left <= 0:
            return Stop("time budget")
        rng, weights = np.random.default_rng([self.seed, state.step]), np.array(state.weights)
        directions = rng.normal(0, self.genome.step, (settings.pairs, len(weights)))
        sample = self._sample(rng)
        policies = [self.genome.policy(weights + s * d) for d in directions for s in (1, -1)]
        trials = [dataclasses.replace(sample, policy=policy) for policy in policies]
        results = yield Batch(trials, "collect", self.budget.deadline)

        builds = [None if result.failures else result.build for result in results]
        known = [self.objective.metric.cost(build) for build in builds if build]
        if not known and not state.step:
            raise UserError(
                f"{results[0].failures[0].subject} fails under --advisor={self.advisor}: "
                f"{results[0].failures[0].error}\n`mlcompopt check` tests a corpus."
            )
        if spread := float(np.std(known or [0])):
            worst = max(known) + spread
            costs = np.array([self.objective.metric.cost(b) if b else worst for b in builds])
            rate = settings.learning_rate / (1 + state.step / settings.halving_rounds)
            weights += (
                rate * (costs[1::2] - costs[::2]) @ directions / (2 * settings.pairs * spread)
            )
        count = state.trials + len(trials)
        self._move_to(EvolutionState(self.advisor, weights.tolist(), state.step + 1, count))
        return Round(state.step + 1, count, {"cost": float(np.mean(known)) if known else None})

    def _move_to(self, state: EvolutionState) -> None:
        self._state = state
        if state.step:
            policy = self.genome.policy(np.array(state.weights))
            self._best = dataclasses.replace(policy, step=state.step)

    def _sample(self, rng: np.random.Generator) -> Trial:
        """One corpus: a program whole, and of other modules a few."""
        counts = np.array([len(corpus.modules) for corpus in self.corpora])
        corpus = self.corpora[rng.choice(len(counts), p=counts / counts.sum())]
        if corpus.program:
            workload = self.objective.workload if self.objective.is_for_speed else None
            return Trial(corpus.path, workload=workload)
        places = rng.permutation(len(corpus.modules))[: self.settings.modules_per_round]
        return Trial(corpus.path, modules=[corpus.modules[at] for at in places], linked=False)
