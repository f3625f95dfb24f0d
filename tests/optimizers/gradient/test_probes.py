"""Planned exploration, on real compiles."""

import dataclasses

import numpy as np
import pytest

from mlcompopt.corpus import open_corpus
from mlcompopt.measure.worker import BuildWorker, Exploration
from mlcompopt.optimizers.gradient.credit import assign_credit
from mlcompopt.optimizers.gradient.probes import plan
from mlcompopt.optimizers.gradient.settings import Collection
from mlcompopt.pool import SharedFile
from tests.optimizers.gradient.runs import default_settings
from tests.programs import cost_policy
from tests.validation.kit import job_of


@pytest.fixture(scope="module")
def explore(train_corpus, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    cost_policy(40).save(folder)
    corpus = open_corpus(train_corpus)
    job = job_of(corpus, wheel, max(corpus.modules, key=lambda module: module.byte_size()))
    worker, policy = BuildWorker(), SharedFile(folder / "policy.json")
    return lambda exploration: worker.explore(job, policy, exploration, None)


@pytest.fixture(scope="module")
def greedy(explore):
    return explore(Exploration())


def planned(greedy, count, seed=0, **settings):
    settings = dataclasses.replace(default_settings(Collection), **settings)
    return plan(greedy, count, settings, np.random.default_rng(seed))


def test_probes_of_one_compile_are_judged_apart(explore, greedy):
    """Each outcome then has flips of one answer only, so none takes the blame for its opposite."""
    compiles, answers = planned(greedy, 3), []
    for exploration in compiles:
        explored = explore(exploration)
        for outcome in assign_credit(greedy, explored):
            answers.append(set(explored.decisions.actions[outcome.flips].tolist()))
    assert len(answers) > len(compiles) == 3
    assert {True} in answers and {False} in answers and {True, False} not in answers


def test_a_plan_depends_on_its_seed_alone(greedy):
    assert planned(greedy, 2, seed=1) == planned(greedy, 2, seed=1) != planned(greedy, 2, seed=2)


def test_no_compile_is_planned_once_the_probes_are_used_up(greedy):
    assert 0 < len(planned(greedy, 10_000)) <= len(greedy.decisions)
    assert planned(greedy, 5, explored_share=0) == []


def test_dropped_code_and_vetoed_calls_are_left_alone(greedy):
    assert planned(dataclasses.replace(greedy, functions={}), 5) == []
    assert planned(dataclasses.replace(greedy, logits=np.full_like(greedy.logits, -99)), 5) == []
