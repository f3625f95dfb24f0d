"""Scoring the models that people ship, and IR2Vec's embeddings from training to every export."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from mlcompopt import api
from mlcompopt.api.snapshots import policy_for
from mlcompopt.deploy.exporting import export
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.evaluation import evaluate_each
from tests import programs
from tests.deploy.helpers import LAUNCHER, run
from tests.optimizers.gradient.runs import train
from tests.support import require
from tests.validation.kit import Faulty, lines, validate, write_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore")


def save_model(folder, output="inlining_decision", signature="action", **changed):
    """As TF-Agents saves a policy: with variables, and inputs that only its training used."""
    import tensorflow as tf

    inputs = {"cost_estimate": tf.int64, "inlining_default": tf.int64, "step_type": tf.int32}
    inputs |= {"discount": tf.float32, "reward": tf.float32} | changed
    module = tf.Module()
    module.limit = tf.Variable(30.0)

    @tf.function(input_signature=[{n: tf.TensorSpec([1], t, n) for n, t in inputs.items()}])
    def action(given):
        cost = sum(tf.cast(each, tf.float32) for each in given.values())
        return {"a_score": cost, output: tf.cast(cost < module.limit, tf.int64)}

    tf.saved_model.save(module, str(folder), signatures={signature: action})
    return folder


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("shipped"))


def test_a_shipped_model_scores_as_its_rule_does_and_is_kept(
    shipped, running, pool, wheel, held, tmp_path
):
    model = policy_for(shipped, [held], wheel)
    with running([held]) as runner:
        report = validate(runner, dataclasses.replace(model, step=4))
        assert validate(runner, programs.cost_policy(30)).corpora == report.corpora
    assert report.linked_reduction > 0 and not report.failed
    for call in pool.broadcast(Faulty.modules):
        assert "tensorflow" not in call.result()
    assert any("ai_edge_litert" in call.result() for call in pool.broadcast(Faulty.modules))

    before, kept = lines(tmp_path), policy_for(tmp_path / "run/best_policy", [held], wheel)
    with running([held]) as runner:
        runner.finish()
        assert runner.best.step == kept.step == 4 and kept.content == model.content
    assert lines(tmp_path) == before
    with pytest.raises(api.UserError, match="can only be scored"):
        api.train(held.path, tmp_path / "other", policy_path=shipped, clang_path="wheel")


def test_a_model_that_breaks_the_contract_is_refused_by_the_tensors_name(
    shipped, wheel, held, tmp_path
):
    import tensorflow as tf

    for number, (changes, message) in enumerate(
        [
            ({"callee_user": tf.int64}, "action_callee_user:0 is no feature.*mean callee_users"),
            ({"callee_users": tf.float32}, "action_callee_users:0 is float32.*LLVM's is int64"),
            ({"callee_embedding": tf.float32}, "action_callee_embedding:0 needs a vocabulary"),
            ({"output": "decision"}, "LLVM reads inlining_decision"),
            ({"signature": "serving_default"}, "LLVM calls `action`"),
        ]
    ):
        with pytest.raises(api.UserError, match=message):
            policy_for(save_model(tmp_path / str(number), **changes), [held], wheel)

    policy_for(shipped, [held], wheel).save(lite := tmp_path / "lite")
    spec = (lite / "output_spec.json").read_text()
    for text, message in [
        (spec.replace('"port": 1', '"port": 0'), ":0 is float32"),
        (spec.replace('"port": 1', '"port": 7'), "names the output .*:7"),
        ("[]", "doesn't start with inlining_decision"),
    ]:
        (lite / "output_spec.json").write_text(text)
        with pytest.raises(api.UserError, match=message):
            policy_for(lite, [held], wheel)
    (lite / "output_spec.json").write_text(spec)
    (lite / "model.tflite").write_bytes(b"not a model")
    with pytest.raises(api.UserError, match="no TFLite model"):
        policy_for(lite / "model.tflite", [held], wheel)
    (lite / "model.tflite").rename(lite / "saved_model.pb")
    with pytest.raises(api.UserError, match="no SavedModel"):
        policy_for(lite, [held], wheel)


@pytest.mark.thorough
def test_every_route_gives_the_same_objects_under_embeddings(pool, wheel, held, tmp_path):
    """The rule inlines a callee with fewer calls than the caller has, which no scalar tells."""
    vocabulary = embeddings.read_vocabulary(write_vocabulary(tmp_path))
    features = ("caller_embedding[1]", "cost_estimate", "callee_embedding[1]")
    layer = np.array([[1.0], [0.0], [-1.0]]), np.array([-0.9])
    policy = Policy(features, (layer,), "clang version 22", vocabulary=vocabulary)
    policy.save(tmp_path / "policy")
    assert json.loads(policy.to_bytes())["version"] == 4

    def function(given):
        return np.arcsinh(given[features[0]]) - np.arcsinh(given[features[2]]) > 0.9

    routes = [Policy.load(tmp_path / "policy"), policy_for(function, [held], wheel, vocabulary)]
    for form in ("saved_model", "tflite"):
        export(policy, form, tmp_path / form)
        routes.append(policy_for(tmp_path / form, [held], wheel))
    blind = [programs.cost_policy(limit) for limit in (-(10**6), 10**6)]
    reports = evaluate_each(pool, wheel, HeldOut([held], ()), [*routes, *blind])
    sizes = [[each.policy_size for each in report.by_module] for report in reports]
    assert sizes[0] == sizes[1] == sizes[2] == sizes[3] not in sizes[4:]

    source = ["-Oz", "-c", held.path / "unit100.cpp"]
    run(LAUNCHER, "wheel", *source, cwd=tmp_path, policy=tmp_path / "policy")
    assert object_size((tmp_path / "unit100.o").read_bytes()) == sizes[0][0]
    export(policy, "plugin", tmp_path / "plugin")
    run(tmp_path / "plugin/build.sh", require("clang-22"), cwd=tmp_path)
    run("clang-22", "-fpass-plugin=plugin/plugin.so", *source, "-o", "plugin.o", cwd=tmp_path)
    run(LAUNCHER, "clang-22", *source, cwd=tmp_path, policy=tmp_path / "policy")
    assert (tmp_path / "plugin.o").read_bytes() == (tmp_path / "unit100.o").read_bytes()
    with pytest.raises(api.UserError, match="no IR2Vec embeddings"):
        api.evaluate(held.path, tmp_path / "policy", clang_path=require("clang-19"))


@pytest.mark.thorough
def test_training_reads_the_embeddings_that_the_commands_ask_for(train_corpus, tmp_path):
    path, root = write_vocabulary(tmp_path), tmp_path / "run"
    train(
        root, train_corpus, rounds=1, bindings=[f"FlagEdits.add={embeddings.flags_for(str(path))}"]
    )
    first = Policy.load(root / "latest_policy")
    assert first.vocabulary == embeddings.read_vocabulary(path)
    assert first.features[-6:] == embeddings.features_under(first.vocabulary)
    assert np.abs(first.layers[0][0][-6:]).sum(axis=1).all()
    path.unlink()  # The run has its own copy.
    train(root, train_corpus, rounds=2)
    assert Policy.load(root / "latest_policy").vocabulary == first.vocabulary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Opcodes": {"Ret": [1]}, "Types": {"VoidTy": [1]}}', "Arguments"),
        ('{"Opcodes": {"Ret": [1]}, "Types": {"A": [1]}, "Arguments": {"B": [1, 2]}}', "lengths"),
    ],
)
def test_a_bad_vocabulary_is_refused(tmp_path, text, message):
    (tmp_path / "words.json").write_text(text)
    with pytest.raises(api.UserError, match=message):
        embeddings.read_vocabulary(tmp_path / "words.json")


def test_the_launcher_reads_embeddings_without_numpy(tmp_path):
    vocabulary = embeddings.read_vocabulary(write_vocabulary(tmp_path))
    layer = np.array([[1.0], [2.0]]), np.array([0.25])
    Policy(("callee_embedding[2]", "x"), (layer,), vocabulary=vocabulary).save(tmp_path)
    code = """
import pathlib, struct, sys
from mlcompopt.deploy.inference import bind
from mlcompopt.toolchains.policy_file import read_policy
logit = bind(read_policy(pathlib.Path("policy.json"))[0], {"x": 0, "callee_embedding[2]": 16})
print(logit(struct.pack("=q3f", 3, 9, 9, -0.5)), "numpy" in sys.modules)
"""
    logit, has_numpy = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()
    assert float(logit) == pytest.approx(np.arcsinh(-0.5) + 2 * np.arcsinh(3) + 0.25)
    assert has_numpy == b"False"
