"""`train --optimizer=imitation`, on a real program."""

import dataclasses
import json

import pytest

from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.policy import Policy, empty_policy
from tests.optimizers.gradient.runs import lines, train
from tests.programs import small_helpers
from tests.projects import Project, size

COLD = ["WarmStart.thresholds=[]", "WarmStart.last_call_bonus=0", "WarmStart.builtin=False"]


@pytest.mark.thorough
def test_it_learns_the_answers_of_a_search_and_keeps_its_options(built, clang22, tmp_path):
    original, root = built("full", more_c=small_helpers()), tmp_path / "run"
    found = Configuration(
        Kind.FULL, ("-disable-machine-licm",), {f"help{n}": True for n in range(16)}
    )
    start = dataclasses.replace(empty_policy(clang22.version, Kind.FULL), config=found)
    start.save(tmp_path / "found")
    flags = root, original.corpus.path, "--clang_path=clang-22"
    # With no probes, the search's answers are all that there is to learn from.
    settings = [*COLD, "Collection.explored_share=0"]
    for rounds in (0, 1, 6):  # Only a run's last round is sure to be validated.
        train(*flags, f"--policy_path={tmp_path / 'found'}", rounds=rounds, bindings=settings)
    assert json.loads((root / "run.json").read_text())["optimizer"] == "imitation"

    policy, reports = Policy.load(root / "best_policy"), lines(root / "validation.jsonl")
    assert (policy.config.options, policy.config.answers) == (found.options, {})
    assert [report["role"] for report in reports[:4]] == ["no policy", "builtin", "start", ""]
    cold, best = reports[3], [report for report in reports if report["best"]][-1]
    assert cold["step"] == 0 and best["linked_reduction"] > cold["linked_reduction"] + 0.02
    project = Project(tmp_path / "source", "full", more_c=original.more_c)
    project.build(root / "best_policy")
    assert size(project.app) == best["policy_linked_size"]
    assert project.result() == original.result()
    refused = train(*flags, "--optimizer=gradient", check=False)
    assert "isn't one of --optimizer=gradient" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "imitation"), (["--optimizer=gradient"], "gradient")]
)
@pytest.mark.thorough
def test_it_is_the_default_but_a_resumed_run_keeps_its_own(train_corpus, tmp_path, flags, expected):
    train(tmp_path, train_corpus, *flags, rounds=1)
    train(tmp_path, train_corpus, rounds=2)
    assert json.loads((tmp_path / "run.json").read_text())["optimizer"] == expected
    assert lines(tmp_path / "training.jsonl")[-1]["step"] == 2
