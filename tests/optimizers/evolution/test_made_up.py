"""Evolution strategies on a made-up corpus, whose best weights are known."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Build, Measurement, Problem
from mlcompopt.optimizers.evolution.genomes import genome_of
from mlcompopt.optimizers.evolution.optimizer import Evolution, EvolutionState, EvolutionStrategies
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.policy import empty_policy
from tests.optimizers.made_up import budget, run
from tests.programs import cost_policy

BEST = np.array([1.0, -1.0, 0.5, 0, 0, 0.8, 0])
BASE = empty_policy("", Kind.NO_LTO)


class Bowl:
    """Weights far to one side of the best crash the compiler."""

    def measure(self, trial):
        yield from ()
        weights = np.array(trial.policy.config.priority[""])
        if weights[0] > 1.5:
            return Measurement(failures=[Problem("made-up", "a", "it crashes")])
        return Measurement(Build(round(10_000 + 1000 * np.sum((weights - BEST) ** 2)), {}, 0))


def optimizer(rounds, advisor="priority", base=BASE):
    corpus = SimpleNamespace(path=Path("/made-up"), modules=["a", "b"], program=None)
    genome, settings = genome_of(advisor, base, cost_policy(5)), Evolution(rounds, 4, 1, 1.0, 10)
    return EvolutionStrategies(advisor, genome, base, [corpus], Objective(), settings, budget(), 0)


def test_it_starts_from_the_default_and_finds_the_best():
    evolution = optimizer(150)
    assert evolution.best() is BASE
    assert run(evolution, Bowl())[0] == "rounds"
    assert np.abs(evolution.best().config.priority[""] - BEST).max() < 0.2


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    whole, first, second = optimizer(6), optimizer(3), optimizer(6)
    run(whole, Bowl()), run(first, Bowl())
    first.state().save(tmp_path)
    second.restore(EvolutionState.load(tmp_path))
    run(second, Bowl())
    assert second.best().to_bytes() == whole.best().to_bytes()
    with pytest.raises(UserError, match="--advisor=priority"):
        optimizer(6, "eviction").restore(EvolutionState.load(tmp_path))


def test_one_policy_takes_all_three_advisors():
    policy = BASE
    for advisor in ("priority", "inliner", "eviction"):
        genome = genome_of(advisor, policy, cost_policy(5))
        policy = genome.policy(genome.start + 1)
    assert policy.layers[-1][0].tolist() == [[0.0]]
    assert {*policy.config.priority[""], *policy.config.eviction[""]} == {1.0}
