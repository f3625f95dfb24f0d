import dataclasses
import json

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.measure.report import Sizes
from mlcompopt.measure.trial import Problem
from mlcompopt.run.reporting import print_next_step, print_summary
from tests.run.reporting.kit import by_module, report, write_run

FAILED = {"best": False, "failed": 1, "failures": [Problem("app", "a.c", "crash")]}


@pytest.fixture
def summary(tmp_path, capsys):
    def show(*reports, **options):
        print_summary(write_run(tmp_path, reports, **options))
        return " ".join(capsys.readouterr().out.split())

    return show


def test_the_table_has_each_corpus_and_the_total(summary):
    text = summary(report(7, 9_000, ["app", "lib"]), report(8, 9_500, best=False))
    assert "(round 7)" in text
    assert (
        "lib default 20,000 10,000 threshold 25 19,000 5.0% 9,700 3.0% "
        "policy 18,000 10.0% 9,000 10.0% total default 40,000 20,000"
    ) in text
    assert "held-out modules 10.0% smaller once linked" in text and "8.0% to 12.0%" in text


@pytest.mark.parametrize(
    ("reports", "said"),
    [
        ([], "There was no validation"),
        ([report(1, 10_200)], "No policy beat the default build"),
        ([report(1, 10_000)], "is the same size"),
        ([report(1, 9_800)], "3.0% smaller, and no policy has beaten that"),
        ([report(1, 9_000, **FAILED)], "There is no best policy"),
        ([report(1, 9_500), report(2, 9_000, **FAILED)], "1 of 2 snapshots could not be the best"),
        ([report(1, 5_000), report(2, 9_000, basis="other", **FAILED)], "There is no best policy"),
        ([report(n, 9_500 - 10 * n) for n in range(10)], "gained 0.3 points, so more may help"),
        ([report(n, 9_500, best=not n) for n in range(10)], "gained little or nothing"),
        ([report(1, 9_000, overlapping=3)], "in the training data: 3"),
    ],
)
def test_the_verdict_is_plain(summary, reports, said):
    assert said in summary(*reports)


STEADY, UNSTEADY = [90, 100, 110] * 3, [80, -60, 50, -40, 70, -50, 60, -30]
NOTHING = by_module(0, [0] * 9, role="no policy")


@pytest.mark.parametrize(
    ("reports", "said"),
    [
        (
            [by_module(1, STEADY)],
            "10.0% smaller once linked. The 95% interval for its linked saving is 9.",
        ),
        (
            [by_module(1, UNSTEADY)],
            "No gain is proven: the best policy makes the 8 held-out modules 1.0% smaller once "
            "linked, but the 95% interval for its linked saving is -4.",
        ),
        ([by_module(1, STEADY[:5])], "but too little is held out to tell that from chance"),
        ([by_module(1, STEADY[:5])], "takes 6 modules or programs and this figure has 5"),
        (
            [NOTHING, by_module(1, [-5] * 9, best=False)],
            "Training has added nothing: no snapshot beat the build without a policy.",
        ),
        (
            [NOTHING, by_module(0, STEADY, role="start"), by_module(4, [50] * 9, best=False)],
            "Training has added nothing: no snapshot beat the start.",
        ),
        (
            [NOTHING, by_module(0, STEADY, role="builtin"), by_module(4, [130, 80, 99] * 3)],
            "nothing that can be told from chance: the best policy leads the untrained `builtin` "
            "by 0.3%, with a 95% interval of -",
        ),
    ],
)
def test_the_verdict_says_whether_a_gain_is_real(summary, reports, said):
    assert said in summary(*reports)


def test_a_proven_lead_is_shown_beside_each_rival(summary):
    text = summary(NOTHING, by_module(0, STEADY, role="builtin"), by_module(4, [120, 130, 140] * 3))
    assert "builtin 8,100 10.0% 9.3% to 10.7% -3.0% -3.0% to -3.0%" in text
    assert "added nothing" not in text


def test_only_a_proven_gain_is_recommended(tmp_path, capsys):
    for savings, command in ((STEADY, "mlcompopt run"), (UNSTEADY, "mlcompopt evaluate")):
        print_next_step(write_run(tmp_path, [by_module(1, savings)]))
        assert command in capsys.readouterr().out


def test_a_corpus_that_grew_is_named(summary):
    best = report(1, 9_000)
    grown = {**best.corpora, "lib": Sizes(4, 20_000, 18_000, 19_000, 10_000, 10_150, 9_700)}
    assert "It makes lib 1.50% larger." in summary(dataclasses.replace(best, corpora=grown))


def test_several_runs_come_in_one_table(tmp_path, capsys):
    runs = {
        "a": [by_module(1, STEADY)],
        "b": [by_module(1, [110, 120, 130] * 3)],
        "elsewhere": [by_module(1, STEADY, basis="other")],
        "unvalidated": [],
    }
    roots = [write_run(tmp_path / name, reports) for name, reports in runs.items()]
    assert api.report(roots, quiet=False) == [root / "report.html" for root in roots]
    text = " ".join(capsys.readouterr().out.replace(f"{tmp_path}/", "").split())
    assert "lead over a 95% interval a 8,100 10.0%" in text
    assert "b 7,920 12.0% 11.3% to 12.7% 2.0% 2.0% to 2.0%" in text
    assert "scored on other code" in text and "unvalidated has no validated policy" in text


def test_a_test_figure_is_shown_only_for_the_policy_that_it_measured(summary):
    assert "code is 1.0% larger" in summary(report(1, 9_000), test=report(1, 10_100))
    stale = report(1, 10_100, policy_digest="earlier")
    assert "test" not in summary(report(2, 9_000), test=stale).lower()


def test_names_carry_no_control_codes(summary):
    assert "?[2J[bold]\\udcff" in summary(report(1, 9_000, ["\x1b[2J[bold]\udcff"]))


def test_torn_and_damaged_lines_are_passed_over(tmp_path, capsys, caplog):
    write_run(tmp_path, [report(1, 9_000)])
    for name in ("validation.jsonl", "training.jsonl"):
        with (tmp_path / name).open("ab") as log:
            log.write(b'[1]\n\xff\n{"version": 1, "st')
    print_summary(tmp_path)
    assert "10.0% smaller" in capsys.readouterr().out
    assert len(caplog.records) == 4


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no training run"):
        print_summary(tmp_path)
    (tmp_path / "validation.jsonl").write_text(json.dumps({"version": 99}) + "\n")
    with pytest.raises(UserError, match="Upgrade"):
        print_summary(tmp_path)
