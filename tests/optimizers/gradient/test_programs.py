"""Training on a real program, which is then its own judge."""

import json

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.optimizers.gradient.links import kind_of
from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import lines, train
from tests.programs import small_helpers
from tests.projects import Project, size


@pytest.mark.parametrize(
    ("kind", "more_c", "gain"),
    [("plain", "", 0.05), ("full", small_helpers(), 0.02)],
    ids=["no LTO", "full LTO"],
)
@pytest.mark.thorough(after=1)
def test_rounds_learn_what_shrinks_the_real_binary(built, tmp_path, kind, more_c, gain):
    original, root = built(kind, more_c=more_c), tmp_path / "run"
    # The warm start only clones -Oz, so any gain is the rounds' own.
    settings = ["WarmStart.thresholds=[]", "WarmStart.last_call_bonus=0", "WarmStart.builtin=False"]
    settings += ["Collection.temperature=1.3", "Collection.samples_per_module=4"]
    done = train(root, original.corpus.path, "--clang_path=clang-22", rounds=5, bindings=settings)
    assert "fitted to this program, not held out" in done.stdout

    reports = lines(root / "validation.jsonl")
    best = [report for report in reports if report["best"]][-1]
    assert reports[0]["best"] and reports[0]["policy_linked_size"] == size(original.app)
    assert reports[2]["role"] == "start"
    assert reports[2]["policy_digest"] != reports[0]["policy_digest"]
    assert best["step"] > 0 and best["linked_reduction"] > gain
    assert Policy.load(root / "best_policy").config.build == kind
    project = Project(tmp_path / "source", kind, more_c=original.more_c)
    project.build(root / "best_policy")
    assert size(project.app) == best["policy_linked_size"]
    assert project.result() == original.result()

    learnt = json.loads((root / "run.json").read_text())["explanation"]
    assert sum(band["only_policy"] for band in learnt["departures"]) > 0
    assert f">{learnt['drivers'][0]['feature']}<" in (root / "report.html").read_text()


def test_a_policy_is_for_one_kind_of_build(built):
    with pytest.raises(UserError, match=r"one kind of build, but .* full LTO, .* no LTO"):
        kind_of([built("full").corpus, built("plain").corpus])
