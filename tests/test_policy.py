import json

import numpy as np
import pytest

from mlcompopt.errors import UserError
from mlcompopt.policy import Policy
from tests.programs import random_policy

FEATURES = ("callee_users", "cost_estimate", "num_loops")
ROWS = np.random.default_rng(0).integers(-20000, 20000, (50, 3))


def test_a_stored_policy_gives_the_same_logits(tmp_path):
    policy = random_policy(FEATURES)
    policy.save(tmp_path / "policy")
    loaded = Policy.load(tmp_path / "policy")
    assert np.array_equal(loaded.logits(ROWS, FEATURES), policy.logits(ROWS, FEATURES))
    assert (loaded.features, loaded.compiler) == (FEATURES, policy.compiler)


def test_features_are_bound_by_name_and_extra_ones_ignored():
    policy = random_policy(FEATURES)
    logit = policy.bind({"num_loops": 0, "extra": 8, "cost_estimate": 16, "callee_users": 24})
    raws = [np.array([loops, 7, cost, users]).tobytes() for users, cost, loops in ROWS]
    np.testing.assert_allclose([logit(raw) for raw in raws], policy.logits(ROWS, FEATURES))


def test_an_observation_of_just_the_features_gives_the_same_logits():
    policy = random_policy(FEATURES)
    logit = policy.bind({name: 8 * column for column, name in enumerate(FEATURES)})
    np.testing.assert_allclose(
        [logit(row.tobytes()) for row in ROWS], policy.logits(ROWS, FEATURES)
    )


def test_a_missing_feature_is_named():
    with pytest.raises(UserError, match="lacks: num_loops"):
        random_policy(FEATURES).columns(FEATURES[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"version": "1"}, "not a whole policy"),
        ({"features": ["a"]}, "don't fit"),
        ({"features": "abc"}, "not a list"),
        ({"features": ["a", "a", "b"]}, "repeated"),
        ({"skips_c": "no"}, "neither true nor false"),
        ({"layers": []}, "one output"),
        ({"layers": [{"weights": [[1], [2], [float("nan")]], "biases": [0]}]}, "not finite"),
        ({"layers": [{"biases": [0]}]}, "no 'weights'"),
    ],
)
def test_a_damaged_policy_is_refused(tmp_path, change, message):
    stored = json.loads(random_policy(FEATURES).to_bytes())
    (tmp_path / "policy.json").write_text(json.dumps(stored | change))
    with pytest.raises(UserError, match=message):
        Policy.load(tmp_path)
