"""`api.Validation` beside a loop that is not ours, with real compilers."""

import dataclasses
import functools
import json
import re
import runpy
import sys
import threading
from pathlib import Path

import psutil
import pytest

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.policy import Policy
from tests import programs
from tests.optimizers.gradient.runs import lines
from tests.support import wait_until
from tests.validation.kit import corpus_of, files_of

ONE = api.Workers(count=1)


def under(limit):
    """As a function, what `cost_policy` is as a network."""
    return lambda features: features["cost_estimate"] < limit


@pytest.fixture
def validating(held_out_corpus, tmp_path):
    def make(data_path=held_out_corpus, **options):
        options = {"workers": ONE, "clang_path": "wheel"} | options
        return api.Validation(data_path, tmp_path / "run", **options)

    return make


def scored(validation, snapshot, step):
    validation.submit(snapshot, step)
    (report,) = wait_until(validation.reports)
    return report


def test_functions_and_paths_compete_with_the_rivals(validating, tmp_path, capsys, caplog):
    programs.cost_policy(30).save(tmp_path / "policy")
    with validating(patience=2, start=under(10)) as validation:
        by_function = scored(validation, under(30), 1)
        by_path = scored(validation, tmp_path / "policy", 2)
        assert not validation.should_stop
        scored(validation, under(10**6), 3)
        assert validation.should_stop
        best = validation.finish()
    assert by_function.corpora == by_path.corpora and by_path.linked_reduction > 0
    assert by_function.against["start"].value > 0 > by_function.against["builtin"].value
    assert (best.role, validation.best_policy) == ("builtin", tmp_path / "run/best_policy")
    assert Policy.load(validation.best_policy).config == Policy.load("builtin").config
    assert by_function.snapshot == "" and Policy.load(tmp_path / "run" / by_path.snapshot).step == 2
    assert not caplog.text

    api.report(tmp_path / "run", quiet=False)
    said = " ".join(capsys.readouterr().out.split())
    assert "Training has added nothing: no snapshot beat the untrained `builtin`" in said
    assert "stopped early" in said and "There is no 95% interval" in said
    with pytest.raises(api.UserError, match="inside its `with` block"):
        validation.submit(under(5), 4)


class ObjectBytes:
    def cost(self, build):
        return build.object_size


class Inlined:
    """A metric by which the largest code wins, and so no rival does."""

    name = "room to spare"

    def cost(self, build):
        return sum(5000.5 - each.size for each in build.objects.values())


def test_a_users_metric_ranks_and_a_function_can_be_the_best(
    validating, train_corpus, tmp_path, capsys
):
    six = corpus_of(tmp_path / "six", dict([*files_of(open_corpus(train_corpus)).items()][:6]))
    limits = [0]

    def changing(features):
        return features["cost_estimate"] < limits[0]

    with validating(six.path, metric=Inlined()) as validation:
        first = scored(validation, changing, 1)
        limits[0] = -(10**6)
        validation.submit(changing, 2)
        limits[0] = 0  # It was copied as it was.
        best = validation.finish()
    assert (best.step, best.metric, best.role) == (2, "room to spare", "")
    assert best.costs == (6 * 5000.5 - best.sizes.default_size, 6 * 5000.5 - best.sizes.policy_size)
    lead = best.against["start"]
    assert 0 <= lead.low < lead.value == pytest.approx(best.score - first.score)
    assert validation.best_policy({"cost_estimate": -50}) is False
    assert not (tmp_path / "run/best_policy").exists()
    api.report(tmp_path / "run", quiet=False)
    assert "lowers the room to spare of the 6" in " ".join(capsys.readouterr().out.split())

    before = lines(tmp_path / "run/validation.jsonl")
    with validating(six.path, metric=Inlined()) as resumed:
        assert resumed.finish() == best and resumed.best_policy is None
    assert lines(tmp_path / "run/validation.jsonl") == before
    with validating(six.path, metric=ObjectBytes()) as other:
        assert other.finish().role == "builtin"


def _waiting(folder, features):
    """Counts in a file for as long as it runs, until the test lets it answer."""
    while not (folder / "go").exists():
        with (folder / "ticks").open("a") as ticks:
            ticks.write(".")
    return False


def test_workers_stand_still_inside_paused_and_the_times_are_the_pools(validating, built, tmp_path):
    with validating(built("plain").corpus.path, clang_path=None) as validation:
        validation.submit(functools.partial(_waiting, tmp_path), 1)
        wait_until((tmp_path / "ticks").exists)
        with validation.paused():
            with validation.paused():
                family = psutil.Process().children(recursive=True)
            compilers = [each for each in family if each.name().startswith("clang")]
            assert compilers
            for compiler in compilers:
                assert compiler.status() == compiler.parent().status() == psutil.STATUS_STOPPED
            with pytest.raises(api.UserError, match="after the block"):
                validation.finish()
            validation.submit(under(30), 7)
            assert validation.reports() == []
            (tmp_path / "go").touch()
        first = wait_until(validation.reports)[0]
        validation.finish()
    assert first.programs and first.paused_seconds > 0 and first.lag_steps == 6
    assert first.lag_seconds > first.wall_seconds > first.active_seconds + first.paused_seconds
    reports, pool = (
        RunRecord.read(tmp_path / "run").reports,
        RunRecord.read(tmp_path / "run").pools(),
    )
    counted = dataclasses.astuple(pool["validation"])[1:5]
    names = ("active", "paused", "queued", "cpu")
    assert [sum(getattr(r, f"{n}_seconds") for r in reports) for n in names] == pytest.approx(
        counted
    )
    assert min(counted) > 0
    (cost,) = reports[-1].ranked.values()
    assert len(cost.shares) == 5
    assert [sum(side) for side in zip(*cost.shares, strict=True)] == pytest.approx(cost.pair)


def test_with_a_share_it_reports_beside_a_loop_that_never_leaves_paused(validating):
    with validating(cpu_share=0.9) as validation:
        validation.submit(under(30), 1)

        def train_a_little():
            with validation.paused():
                sum(range(1_000_000))
                return validation.reports()

        assert wait_until(train_a_little)[0].step == 1
        validation.submit(under(50), 2)
    wait_until(lambda: not any(each.name == "validation" for each in threading.enumerate()))


def test_a_function_that_misbehaves_has_failed(validating, caplog):
    with validating() as validation:
        raising = scored(validation, lambda features: features["cost"], 1)
        logit = scored(validation, lambda features: -0.3, 2)
        for wrong, message in [
            (functools.partial(print, threading.Lock()), "can't be pickled"),
            (7, "a path or a function"),
            ("nowhere", "no policy at nowhere"),
        ]:
            with pytest.raises(api.UserError, match=message):
                validation.submit(wrong, 3)
    assert "raised KeyError('cost')" in raising.failures[0].error and not raising.best
    assert "answered -0.3" in logit.failures[0].error and "Traceback" not in caplog.text


def test_bad_arguments_are_refused_before_anything_is_written(
    validating, held_out_corpus, tmp_path
):
    for options, message in [
        ({"patience": 0}, "patience is 0"),
        ({"metric": len}, "no method `cost`"),
        ({"trained_on": held_out_corpus}, "also in the training data"),
        ({"data_path": []}, "no corpus"),
    ]:
        with pytest.raises(api.UserError, match=message):
            validating(**options)
    assert not (tmp_path / "run").exists()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint.npz").touch()
    with pytest.raises(api.UserError, match="a run of `train`"), validating():
        pass


_WALK = """
struct Node { Node *next; int value; };
__attribute__((noinline)) int format(char *text, int value) { return *(volatile char *)text = value; }
inline int label(int value) { char text[512]; return format(text, value) + format(text + 9, value * 5) + format(text + 70, -value); }
int walk(const Node *node) { return node ? (walk(node->next) * 3 + label(node->value)) % 1000 : 0; }
int main(int n, char **) { Node one{nullptr, n}; return walk(&one); }
"""  # noqa: E501


def test_a_snapshot_that_breaks_a_guard_on_held_out_code_has_failed(validating, clang22, tmp_path):
    (tmp_path / "walk.cpp").write_text(_WALK)
    entry = {"directory": str(tmp_path), "file": "walk.cpp"}
    entry["command"] = "clang++-22 -Oz -c walk.cpp -o walk.o"
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    (tmp_path / "walk.o").touch()
    link = "clang++-22 -fuse-ld=lld walk.o -o app"
    corpus = api.extract(tmp_path, tmp_path / "held", link_command=link)
    eager = dataclasses.replace(programs.cost_policy(10**6), config=Configuration("plain"))
    with validating(corpus, clang_path=None) as validation:
        report = scored(validation, eager, 1)
        assert validation.finish().role in ("no policy", "builtin")
    assert report.failed and "recursi" in report.failures[0].module + report.failures[0].error
    kept = [Policy.load(tmp_path / "run" / name) for name in ("best_policy", report.snapshot)]
    assert not any(policy.config.answers for policy in kept)


def test_the_manuals_example_learns(train_corpus, held_out_corpus, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    (example,) = [
        code
        for code in re.findall(r"(?s)```python\n(.*?)```", manual)
        if "api.Validation" in code and "gymnasium.make" in code
    ]
    assert len(example.splitlines()) < 60
    (tmp_path / "example.py").write_text(example)
    arguments = [train_corpus, held_out_corpus, tmp_path / "run"]
    monkeypatch.setattr(sys, "argv", ["example.py", *map(str, arguments)])
    runpy.run_path(tmp_path / "example.py", run_name="__main__")
    run = RunRecord.read(tmp_path / "run")
    assert run.reports[-1].step == 12  # Its reward is in the objects' bytes.
    assert run.reports[-1].reduction > run.rivals["start"].reduction + 0.02
    assert f"{run.best.linked_reduction:.1%}" in capsys.readouterr().out
