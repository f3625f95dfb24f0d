"""Policy gradients and imitation on made-up modules, whose best answers are known."""

import dataclasses
import types

import numpy as np
import pytest

from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.optimizer import CostSensitiveTrainer
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.imitation.optimizer import Imitation
from tests.optimizers.gradient.runs import default_settings
from tests.optimizers.made_up import Calls, budget, measure, run
from tests.validation.kit import corpus_of


@pytest.fixture(params=[CostSensitiveTrainer, Imitation])
def trainer(tmp_path, request):
    corpus = corpus_of(tmp_path / "corpus", {f"m{n}": bytes([n]) * 99 for n in range(4)})
    toolchain = types.SimpleNamespace(features=Calls.FEATURES, identity="made up", version="")

    def make(rounds):
        cold = {"thresholds": [], "last_call_bonus": 0, "builtin": False}
        settings = (
            dataclasses.replace(default_settings(WarmStart), **cold),
            dataclasses.replace(default_settings(Collection), rounds=rounds, samples_per_module=1),
            default_settings(Learning),
        )
        return request.param([corpus], toolchain, budget(), 0, settings)

    return make


def inlined_costs(policy):
    rows = np.array([(cost, 2, number) for number, cost in enumerate(Calls.COSTS)])
    return rows[policy.logits(rows, Calls.FEATURES) > 0, 0].tolist()


def test_it_goes_from_the_heuristic_to_the_best_answers(trainer, tmp_path):
    run(start := trainer(rounds=0), Calls())
    assert inlined_costs(start.best()) == [-10, -5, 0]

    start.state().save(tmp_path)
    (resumed := trainer(rounds=25)).restore(Checkpoint.load(tmp_path))
    reason, rounds = run(resumed, Calls())
    assert (reason, rounds[-1].step) == ("rounds", 25)
    assert inlined_costs(resumed.best()) == [c for c in Calls.COSTS if c < Calls.BREAK_EVEN]


def test_a_round_that_runs_out_of_time_teaches_nothing(trainer):
    run(calm := trainer(rounds=1), Calls())
    cut = trainer(rounds=1)
    while not cut.tell(measure(Calls(), cut.ask().trials)):
        pass
    cut.tell(measure(Calls(), cut.ask().trials))
    assert cut.ask().trials and cut.tell(None) is None and cut.best().step == 0
    run(cut, Calls())
    assert cut.best().to_bytes() == calm.best().to_bytes()


def test_a_resumed_run_repeats_an_unbroken_one(trainer, tmp_path):
    run(unbroken := trainer(rounds=4), Calls())
    run(first := trainer(rounds=2), Calls())
    first.state().save(tmp_path)
    (resumed := trainer(rounds=4)).restore(Checkpoint.load(tmp_path))
    run(resumed, Calls())
    assert resumed.best().to_bytes() == unbroken.best().to_bytes()
