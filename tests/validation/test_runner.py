import dataclasses
import errno
import shutil
import threading

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.measure import store
from mlcompopt.toolchains import faults as blaming
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.evaluation import evaluate
from tests.programs import make_corpus
from tests.support import wait_until
from tests.validation.kit import (
    calls_so_far,
    corpus_of,
    files_of,
    lines,
    snapshot,
    take_calls,
    validate,
)

# Cost limits. Inlining everything is far worse than inlining what is cheap.
GOOD, BAD = 10, 10**6


def best_step(folder):
    return Policy.load(folder / "run/best_policy").step


def test_keeps_the_best_and_runs_out_of_patience(running, held, tmp_path):
    with running([held], patience=2) as runner:
        runner.set_threshold(25)
        stops = []
        for step, limit in enumerate([BAD, GOOD, BAD, GOOD]):
            validate(runner, snapshot(limit, step))
            stops.append(runner.should_stop)
        assert stops == [False, False, False, True]
        assert runner.best.step == best_step(tmp_path) == 1
    log = lines(tmp_path)
    assert [line["best"] for line in log] == [True, True, False, False]
    for line in log:
        assert line["threshold"] == 25 and line["threshold_linked_size"] > 0
        assert line["reduction"] == pytest.approx(1 - line["policy_size"] / line["default_size"])
        assert line["cpu_seconds"] > 0 and line["active_seconds"] > 0
    assert take_calls(tmp_path).count("plain") == 2 * len(held.modules)
    assert not list((tmp_path / "run/validation_cache").glob("scratch-*"))


def test_a_gain_under_the_least_uses_up_patience(running, held):
    with running([held], patience=1, min_gain=0.9) as runner:
        validate(runner, snapshot(BAD, 1))
        assert not runner.should_stop
        assert validate(runner, snapshot(GOOD, 2)).best and runner.should_stop


def test_replayed_decisions_give_the_figures_of_a_compile(running, pool, wheel, held, tmp_path):
    reused = []
    with running([held]) as runner:
        for step, limit in enumerate([BAD, BAD + 1, 150, 100, 70, 60]):
            take_calls(tmp_path)
            report = validate(runner, snapshot(limit, step))
            calls = take_calls(tmp_path)
            assert calls.count("policy") == report.compiled == 4 - report.reused
            assert ("link" in calls) == bool(report.compiled)
            reused.append(report.reused)
            if report.reused:
                assert report.corpora == evaluate(pool, wheel, [held], snapshot(limit, 0)).corpora
        scratch = list((tmp_path / "run/validation_cache").glob("scratch-*/*"))
        assert len(scratch) == 2 * len(held.modules)
    assert reused[:2] == [0, 4] and any(0 < count < 4 for count in reused), reused


def test_a_skipped_compile_is_no_recording_of_a_steered_one(running, wheel, tmp_path):
    corpus = open_corpus(make_corpus(tmp_path / "c", wheel, [], c_seeds=[1]))
    with running([corpus]) as runner:
        skipped = validate(runner, dataclasses.replace(snapshot(500, 0), skips_c=True))
        steered = validate(runner, snapshot(500, 1))
    assert skipped.reduction == 0 > steered.reduction


def test_the_start_is_never_passed_over_and_every_snapshot_is_kept(running, held, tmp_path):
    (tmp_path / "hold").touch()
    with running([held], rivals={"builtin": snapshot(BAD, 0)}) as runner:
        for step, limit in enumerate([GOOD, 70, 100], 1):
            runner.submit(snapshot(limit, step))
        (tmp_path / "hold").unlink()
        runner.finish()
        first, last = runner.poll()
    assert [(a["step"], a["role"]) for a in lines(tmp_path)] == [
        (0, "builtin"),
        (1, "start"),
        (3, ""),
    ]
    assert (first.lag_steps, last.skipped) == (2, 1)
    assert last.against.keys() == {"no policy", "builtin", "start", "best so far"}
    assert last.against["start"].value == pytest.approx(last.score - first.score)
    for report, limit in ((first, GOOD), (last, 100)):
        kept = Policy.load(tmp_path / "run" / report.snapshot)
        assert kept.to_bytes() == snapshot(limit, report.step).to_bytes()


def test_the_newest_snapshot_wins(running, held, tmp_path):
    (tmp_path / "hold").touch()
    with running([held]) as runner:
        runner.submit(snapshot(BAD, 1))
        wait_until(lambda: "policy" in calls_so_far(tmp_path))
        for step in (2, 3, 4):
            runner.submit(snapshot(GOOD, step))
        assert runner.poll() == []
        (tmp_path / "hold").unlink()
        runner.finish()
        found = [(report.step, report.lag_steps, report.skipped) for report in runner.poll()]
    assert found == [(1, 3, 0), (4, 0, 2)]


@pytest.mark.parametrize("fault", ["fail", "crash"])
def test_a_failing_snapshot_is_never_the_best(running, held, tmp_path, caplog, fault):
    (tmp_path / f"{fault}-2-unit101").touch()
    with running([held]) as runner:
        first = validate(runner, snapshot(BAD, 1))
        failed = validate(runner, snapshot(GOOD, 2))
        assert failed.linked_reduction > first.linked_reduction
        assert failed.sizes.default_size == first.sizes.default_size
        assert (failed.failed, failed.failures[0].module) == (1, "unit101")
        assert runner.best.step == best_step(tmp_path) == 1
        assert "held/unit101 fails under the policy of round 2" in caplog.text
        assert validate(runner, snapshot(GOOD, 3)).best


def test_failed_links(running, held, tmp_path, caplog):
    with running([held]) as runner:
        validate(runner, snapshot(BAD, 1))
        (tmp_path / "no-link").touch()
        report = validate(runner, snapshot(GOOD, 2))
        assert (report.failed, report.best, report.linked_reduction) == (1, False, 0)
    shutil.rmtree(tmp_path / "run")
    with running([held]) as runner:
        report = validate(runner, snapshot(GOOD, 2))
    assert report.best and report.unlinked == ["held"]
    assert report.linked_reduction == report.reduction
    assert "object sizes stand in" in caplog.text


def test_a_resume_compiles_no_baseline_and_repeats_no_line(running, held, tmp_path):
    with running([held]) as runner:
        runner.set_threshold(25)
        validate(runner, snapshot(GOOD, 1))
        validate(runner, snapshot(BAD, 2))
    take_calls(tmp_path)
    with running([held], patience=2) as runner:
        runner.set_threshold(25)
        runner.submit(snapshot(BAD, 2))
        runner.finish()
        assert (runner.best.step, runner.poll(), take_calls(tmp_path)) == (1, [], [])
        validate(runner, snapshot(BAD, 3))
        assert runner.should_stop
    assert [line["step"] for line in lines(tmp_path)] == [1, 2, 3]


def test_a_resume_mends_what_a_kill_left(running, held, tmp_path):
    with running([held]) as runner:
        validate(runner, snapshot(BAD, 1))
        validate(runner, snapshot(GOOD, 2))
    whole = lines(tmp_path)
    log = tmp_path / "run/validation.jsonl"
    log.write_bytes(log.read_bytes()[:-100])
    cache = tmp_path / "run/validation_cache"
    next(cache.glob("*.o")).write_bytes(b"\x7fELF")
    next(cache.glob("*.linked")).write_bytes(b"")
    with running([held]) as runner:
        runner.finish()
        assert runner.best.step == best_step(tmp_path) == 2
    kept = ["step", "best", "corpora", "basis"]
    *mended, start = lines(tmp_path)
    assert [[a[key] for key in kept] for a in mended] == [[a[key] for key in kept] for a in whole]
    assert (start["role"], start["best"], start["corpora"]) == ("start", False, whole[0]["corpora"])


def test_a_stored_policy_without_a_line_is_scored_beside_the_threshold(running, held, tmp_path):
    snapshot(GOOD, 5).save(tmp_path / "run/best_policy")
    with running([held]) as runner:
        wait_until(lambda: list((tmp_path / "run/validation_cache").glob("*.linked")))
        runner.set_threshold(25)
        validate(runner, snapshot(GOOD, 5))
    assert [(a["step"], a["threshold"], a["best"]) for a in lines(tmp_path)] == [(5, 25, True)]


@pytest.mark.parametrize("changed", ["modules", "command"])
def test_a_resume_on_other_terms_scores_the_best_again(running, held, tmp_path, changed):
    with running([held]) as runner:
        before = validate(runner, snapshot(GOOD, 1))
    files = files_of(held)
    if changed == "modules":
        other = corpus_of(tmp_path / "held", {"unit100": files["unit100"]})
    else:
        other = corpus_of(tmp_path / "held", files, ["-c", "-Oz", "-ffunction-sections"])
    with running([other]) as runner:
        after = validate(runner, snapshot(BAD, 2))
        assert runner.best.step == best_step(tmp_path) == 1
        assert runner.best.basis == after.basis != before.basis


def test_a_file_that_a_command_names_is_part_of_the_caches_key(running, held, tmp_path):
    """LLVM reads this table of attributes as it would a profile."""
    table, files = tmp_path / "attributes.csv", {"unit100": files_of(held)["unit100"]}
    command = ["-c", "-Oz", "-mllvm", f"-forceattrs-csv-path={table}"]
    corpus, sizes = corpus_of(tmp_path / "held", files, command), []
    for step in (0, 1):
        table.write_text("".join(f"_Z6h100_{n}ll,alwaysinline\n" for n in range(8 * step)))
        with running([corpus]) as runner:
            sizes.append(validate(runner, snapshot(GOOD, step)).sizes.default_size)
        assert take_calls(tmp_path).count("plain") == 1
    assert sizes[0] != sizes[1]


def test_the_earlier_best_wins_again_once_a_module_is_back(running, held, tmp_path, monkeypatch):
    corpus = corpus_of(tmp_path / "held", files_of(held))
    with running([corpus]) as runner:
        validate(runner, snapshot(GOOD, 1))
    monkeypatch.setattr(blaming, "ABSENT_SECONDS", 0)
    away = corpus.modules[0].bitcode.rename(tmp_path / "away")
    (tmp_path / "fail-1-unit101").touch()  # So that a worse policy wins meanwhile.
    with running([corpus]) as runner:
        assert validate(runner, snapshot(BAD, 2)).left_out == 1 and best_step(tmp_path) == 2
    (tmp_path / "fail-1-unit101").unlink()
    away.rename(corpus.modules[0].bitcode)
    for expected in ([2, 1], []):
        with running([corpus]) as runner:
            runner.finish()
            assert [report.step for report in runner.poll()] == expected
            assert runner.best.step == best_step(tmp_path) == 1


def test_our_own_bug_is_put_on_no_module(running, held, tmp_path):
    (tmp_path / "bug").touch()
    with running([held]) as runner:
        with pytest.raises(TypeError):
            validate(runner, snapshot(GOOD, 1))
        (tmp_path / "bug").unlink()
        assert validate(runner, snapshot(GOOD, 1)).left_out == 0


def test_a_full_disk_is_told_and_outlived(running, held, tmp_path, caplog, monkeypatch):
    def full(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with monkeypatch.context() as patch, running([held]) as runner:
        validate(runner, snapshot(BAD, 1))
        patch.setattr(store, "write_atomically", full)
        runner.set_threshold(25)
        runner.submit(snapshot(GOOD, 2))
        with pytest.raises(OSError, match="No space"):
            runner.finish()
        assert "Validation failed" in caplog.text and best_step(tmp_path) == 1
        patch.undo()
        runner.finish()
        assert best_step(tmp_path) == 2


def test_leaving_mid_report_ends_everything(running, held, tmp_path, caplog):
    (tmp_path / "hold").touch()
    with running([held]) as runner:
        runner.submit(snapshot(GOOD, 1))
        wait_until(lambda: "policy" in calls_so_far(tmp_path))
    names = {"validation", "scheduler"}
    wait_until(lambda: not any(thread.name in names for thread in threading.enumerate()))
    assert not (tmp_path / "run/best_policy").exists() and not caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        {"cpu_share": 1},
        {"cpu_share": -0.1},
        {"cpu_share": "0.1"},
        {"cpu_share": float("nan")},
        {"max_paused": 0},
        {"patience": 2.5},
        {"min_gain": -0.1},
    ],
)
def test_bad_settings_are_refused(running, held, setting):
    message = f"ValidationRunner.{next(iter(setting))} is"
    with pytest.raises(UserError, match=message), running([held], **setting):
        pass
