import dataclasses
import json
import re

import numpy as np
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.policy import Policy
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


def layer(weight, biases=(0,)):
    return {"layers": [{"weights": [[1], [2], [weight]], "biases": biases}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"version": "1"}, "\"version\" is '1': expected `int`"),
        ({"features": ["a"]}, '"layers[0]" doesn\'t fit: expected 1 rows'),
        ({"features": "abc"}, "\"features\" is 'abc': expected `array`"),
        ({"features": [["a"]]}, "\"features[0]\" is ['a']: expected `str`"),
        ({"features": ["a", "a", "b"]}, "repeated"),
        ({"step": None}, '"step" is None: expected `int`'),
        ({"skips_c": "no"}, "\"skips_c\" is 'no': expected `bool`"),
        ({"layers": []}, "one output"),
        (layer(3, [0, 0]), "doesn't fit"),
        (layer(float("nan")), "not finite"),
        (layer("x"), "\"layers[0].weights[2][0]\" is 'x': expected `float`"),
        (layer(10**400), '"layers[0].weights[2][0]"'),
        ({"layers": [{"biases": [0]}]}, '"layers[0]": object missing required field `weights`'),
        ({"build": "fat"}, "\"build\" is 'fat': expected `plain` or `thin` or `full`"),
        ({"build": ["full"]}, "\"build\" is ['full']: expected `plain`"),
        ({"options": "-a"}, "\"options\" is '-a': expected `array`"),
        ({"options": ["-a", "b"]}, "\"options[1]\" is 'b': expected an option, as in `-name`"),
        ({"answers": {"f": True}}, '"answers.f" is True: expected `inline` or `call`'),
        ({"answers": {"f": ["call"]}}, "\"answers.f\" is ['call']: expected `inline` or `call`"),
        ({"answers": ["f"]}, "\"answers\" is ['f']: expected `object`"),
        ({"answers": None}, '"answers" is None: expected `object`'),
        ({"levels": {"f": "O2"}}, "\"levels.f\" is 'O2': expected `Os` or `Oz`"),
        ({"file_options": {"a.c": "-a"}}, "\"file_options.a.c\" is '-a': expected `array`"),
        ({"priority": {"f": [1]}}, '"priority.f" is [1]: expected `array` of length >= 7'),
        ({"eviction": {"": [1e9] * 13}}, "expected `float` <= 1000"),
        ({"function_options": {"f": ["a,b"]}}, "expected an attribute or a pass"),
        (
            {"extra_flags": {"link": ["x.o"]}},
            "\"extra_flags.link[0]\" is 'x.o': expected an option",
        ),
        ({"pipeline": None}, '"pipeline" is None: expected a name'),
    ],
)
def test_a_wrong_edit_is_refused_with_its_key(tmp_path, change, message):
    policy = dataclasses.replace(random_policy(FEATURES), config=Configuration("full"))
    (tmp_path / "policy.json").write_text(json.dumps(json.loads(policy.to_bytes()) | change))
    with pytest.raises(UserError, match=re.escape(message)):
        Policy.load(tmp_path)


def test_edits_that_can_mean_only_one_thing_are_taken(tmp_path):
    policy = Policy((), (), "22", 3, config=Configuration("full"))
    edits = {"step": "3", "compiler": 22, "answers": []}
    (tmp_path / "policy.json").write_text(json.dumps(json.loads(policy.to_bytes()) | edits))
    assert Policy.load(tmp_path).to_bytes() == policy.to_bytes()


def test_a_misspelt_key_is_named(tmp_path):
    stored = json.loads(Policy((), (), config=Configuration("full")).to_bytes())
    (tmp_path / "policy.json").write_text(json.dumps(stored | {"answer": {"f": True}}))
    with pytest.raises(UserError, match="answer"):
        Policy.load(tmp_path)
