"""The closing tables and verdict, on standard output."""

import re
import shlex
import sys
import textwrap
from pathlib import Path

from mlcompopt.reporting import findings
from mlcompopt.reporting.record import RunRecord
from mlcompopt.validation import Report

_WIDTH = 88
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_summary(root_dir: Path) -> None:
    """Prints what the run in `root_dir` has found so far."""
    run = RunRecord.read(root_dir)
    if run.best:
        print()
        print_report(
            run.best, f"Held-out size in bytes, for the best policy (round {run.best.step})"
        )
    if run.test:
        print()
        print_report(run.test, "Test size in bytes")
    print()
    _say(findings.verdict(run) + findings.run_remarks(run))
    sys.stdout.flush()


def print_next_step(root_dir: Path) -> None:
    """Names a finished run's policy, and the command that its figures call for."""
    run = RunRecord.read(root_dir)
    policy = shlex.quote(str(run.folder.best_policy.absolute()))
    if run.best and run.best.linked_reduction > 0:
        advice = "build with it, by putting this in front of your compiler"
        command = f"MLCOMPOPT_POLICY={policy} mlcompopt-cc"
    else:
        advice = "see whether it helps your code before you build with it"
        command = f"mlcompopt evaluate --policy_path={policy} --data_path=CORPUS"
    print(f"\nPolicy: {_plain(policy)}\nNext, {advice}:\n  {_plain(command)}", flush=True)


def print_report(report: Report, title: str) -> None:
    """Prints one report's table. It is never cut to fit, as a figure could lose digits."""
    table = [["corpus", "inliner", "objects", "saved", "linked", "saved"]] + [
        [
            _plain(row.corpus),
            row.inliner,
            f"{row.size:,}",
            findings.saving(row.reduction),
            f"{row.linked_size:,}",
            findings.saving(row.linked_reduction),
        ]
        for row in findings.rows(report)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(_plain(title))
    for line in table:
        cells = zip(line, "<<>>>>", widths, strict=True)
        print("".join(f"  {cell:{side}{width}}" for cell, side, width in cells).rstrip())
    _say(findings.remarks(report))


def _say(sentences: list[str]) -> None:
    for sentence in sentences:
        text = _plain(sentence)
        print(textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False))


def _plain(text: str) -> str:
    """A file's name may hold a terminal's control codes, or bytes that aren't text."""
    return _CONTROLS.sub("?", text).encode(errors="backslashreplace").decode()
