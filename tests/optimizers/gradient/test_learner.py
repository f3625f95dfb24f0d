import dataclasses

import numpy as np
import pytest

from mlcompopt.corpus import open_corpus
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.optimizers.gradient import rules as guards
from mlcompopt.optimizers.gradient.learner import Learner
from mlcompopt.optimizers.gradient.settings import Learning
from mlcompopt.optimizers.gradient.teacher import teacher_logits
from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import default_settings
from tests.programs import make_corpus
from tests.validation.kit import job_of


@pytest.fixture(scope="module")
def shown(train_corpus, wheel):
    corpus = open_corpus(train_corpus)
    return [BuildWorker().demonstrate(job_of(corpus, wheel, m, 25)) for m in corpus.modules]


@pytest.fixture(scope="module")
def clone(wheel, shown):
    settings = dataclasses.replace(
        default_settings(Learning), ignored_features=["num_loops"], max_cost=1e18
    )
    learner = Learner(settings, wheel, seed=0)
    learner.imitate(*teacher_logits(shown, last_call_bonus=0))
    return learner


def test_the_warm_start_clones_the_heuristic(clone, shown):
    policy = clone.policy(0)
    same = [(policy.logits(d.observations, d.features) > 0) == d.actions for d in shown]
    assert np.concatenate(same).mean() > 0.95


def test_an_adopted_network_keeps_what_no_example_contradicts(clone, shown, wheel):
    """Also after a resume. These examples are all one call, and a strong decay has long to act."""
    settings = dataclasses.replace(
        default_settings(Learning),
        ignored_features=["num_loops"],
        max_cost=1e18,
        weight_decay=10,
        epochs=1e6,
    )
    rows, names = np.concatenate([each.observations for each in shown]), shown[0].features
    before = clone.policy(0).logits(rows, names)
    first, resumed = Learner(settings, wheel, seed=0), Learner(settings, wheel, seed=0)
    assert first.adopt(clone.policy(0), rows)
    resumed.restore(first.state())
    resumed.update(np.arcsinh(rows[[before.argmax()]]), np.array([10.0]), step=1)
    assert np.abs(resumed.logits(np.arcsinh(rows)) - before).mean() < np.abs(before).mean() / 3


def test_numpy_agrees_with_tensorflow(clone, shown):
    policy, rows, names = clone.policy(0), shown[0].observations, shown[0].features
    expected = clone.logits(np.arcsinh(rows))
    np.testing.assert_allclose(policy.logits(rows, names), expected, atol=1e-4)
    logit = policy.bind({name: 8 * column for column, name in enumerate(names)})
    np.testing.assert_allclose([logit(row.tobytes()) for row in rows], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cost", "users", "allowed"),
    [
        *[(900, 2, True), (1500, 2, False), (200, 5, True), (70, 85, False), (-30, 5000, True)],
        *[(0, 500, True), (4, 10**9, True), (5, 500, False)],
    ],
)
@pytest.mark.parametrize("shapes", [[(2, 3), (3, 1)], [(2, 3), (3, 4), (4, 1)]])
def test_the_veto_overrules_a_network_that_always_inlines(shapes, cost, users, allowed):
    layers = [(np.zeros(shape), np.full(shape[1], 5.0)) for shape in shapes]
    policy = Policy(
        guards.FEATURES, tuple(guards.with_veto(layers, guards.FEATURES, max_cost=1000))
    )
    [logit] = policy.logits(np.array([[cost, users]]), guards.FEATURES)
    assert logit == 5 if allowed else logit < 0


def test_the_margin_leans_to_the_answers_of_oz(clone, wheel, tmp_path):
    corpus = open_corpus(make_corpus(tmp_path / "c", wheel, [], c_seeds=range(4)))
    by_oz = [BuildWorker().demonstrate(job_of(corpus, wheel, module)) for module in corpus.modules]
    rows = np.concatenate([each.observations for each in by_oz])
    answers = np.concatenate([each.actions for each in by_oz])
    assert 0 < answers.mean() < 1
    free, leaning = (clone.policy(0, c).logits(rows, wheel.features) for c in (False, True))
    margin = default_settings(Learning).c_margin
    np.testing.assert_allclose(leaning - free, np.where(answers, margin, -margin), atol=1e-9)


def test_the_bonus_only_adds_inlinings_of_callees_with_few_users(shown):
    rows, plain = teacher_logits(shown, last_call_bonus=0)
    _, amended = teacher_logits(shown, last_call_bonus=80)
    assert np.all(amended[plain > 0] > 0)
    users = rows[:, shown[0].features.index("callee_users")]
    assert set(users[(amended > 0) & (plain < 0)]) in ({2}, {2, 3})


def test_updates_follow_the_bytes_not_the_majority(clone, shown):
    """Inlining loses a byte at three sites in four, and saves twenty at the fourth."""
    start = clone.state()
    rows = np.repeat(np.arcsinh(shown[0].observations[~shown[0].actions]), 4, axis=0)
    savings = np.resize([-1.0, -1.0, -1.0, 20.0], len(rows))
    before = clone.logits(rows)
    try:
        for step in range(1, 40):
            clone.update(rows, savings, step)
        assert np.mean(clone.logits(rows) > 0) > 0.9 > 0.1 > np.mean(before > 0)
    finally:
        clone.restore(start)
    assert np.array_equal(clone.logits(rows), before)
