"""The closing tables and verdict, on standard output."""

import re
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlcompopt.measure.ladder import MeasuredRung
from mlcompopt.measure.report import ProgramReport, Report
from mlcompopt.run.reporting import findings, standings, tables
from mlcompopt.run.reporting.record import RunRecord

_WIDTH = 88
_NAME_WIDTH = 72
_SHOWN_FUNCTIONS, _SHOWN_CHOICES = 3, 25
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_summary(root_dir: Path, last_words: Sequence[str] = ()) -> None:
    """Prints what the run in `root_dir` has found so far."""
    run = RunRecord.read(root_dir)
    if advice := findings.larger_win(run):
        print()
        _say(advice)
    if run.best:
        for program in run.best.programs.values():
            _print_functions(program)
        if not run.best.fitted:
            _print_growth(run.best)
        print()
        print_report(run.best, findings.title(run.best))
    for title, table in (tables.part_tables(run.best) if run.best else []) + tables.search_tables(
        run
    ):
        print()
        print_table(title, table, "<>><")
    if run.best and (choices := tables.choice_table(run, _SHOWN_CHOICES)):
        print()
        print_table(*choices, "<>><")
    if rivals := standings.rivals_of(run):
        print()
        print_comparison("The best policy and its rivals", rivals)
    if run.facts.command != "shrink" and (pools := tables.pool_table(run)):
        print()
        print_table(*pools, "<>>>>>>>")
    if run.test:
        print()
        print_report(run.test, "Test size in bytes")
    print()
    _say([*findings.verdict(run), *findings.run_remarks(run), *last_words])
    sys.stdout.flush()


def print_comparison(title: str, reports: Mapping[str, Report]) -> None:
    print_table(title, standings.comparison(reports), "<>>>>>")


def print_runs(root_dirs: Sequence[Path]) -> None:
    """Prints their best policies in one table."""
    runs = {str(root): RunRecord.read(root) for root in root_dirs}
    scored = {name: run.best for name, run in runs.items() if run.best}
    if scored:
        print_comparison("The best policy of each run", scored)
    for name, run in runs.items():
        if run.best is None:
            _say([f"{name} has no validated policy, so it is left out."])
        else:
            _say([f"{name}: {each}" for each in standings.nothing_added(run)])


def print_next_step(root_dir: Path) -> None:
    """Names a finished run's policy, and the command that its figures call for."""
    run = RunRecord.read(root_dir)
    policy = shlex.quote(str(run.folder.best_policy.absolute()))
    if run.best and run.best.gain > 0 and (run.best.fitted or standings.lead(run.best).is_proven):
        advice = "build with it, and have the program verified"
        command = f"mlcompopt run --policy_path={policy} -- make"
    else:
        advice = "see whether it helps your code before you build with it"
        command = f"mlcompopt evaluate --policy_path={policy} --data_path=CORPUS"
    print(f"\nPolicy: {_plain(policy)}\nNext, {advice}:\n  {_plain(command)}", flush=True)


def print_ladder(rows: Sequence[MeasuredRung], is_checked: bool) -> None:
    print()
    print_table(*tables.ladder_table(rows, is_checked), "<>><")
    print(flush=True)


def print_build_lines(root_dir: Path, build_command: Sequence[str] = ()) -> None:
    """Says how to build with the policy that `shrink` has found."""
    run = RunRecord.read(root_dir)
    path = shlex.quote(str(run.folder.best_policy.absolute()))
    lines = [f"Policy: {path}", f"Report: {run.folder.report.absolute()}"]
    if run.best and run.best.gain > 0:
        lines += [
            "Next, run your build as",
            f"  mlcompopt run --policy_path={path} -- {shlex.join(build_command) or 'COMMAND'}",
            "Or put the policy in the build, with --format=make, cmake or flags:",
            f"  mlcompopt export --policy_path={path} --output_dir=size --format=make",
        ]
    print("", *map(_plain, lines), sep="\n", flush=True)


def print_report(report: Report, title: str) -> None:
    """Prints one report's table."""
    table = [["corpus", "inliner", "objects", "saved", "linked", "saved"]] + [
        [
            row.corpus,
            row.inliner,
            f"{row.size or 0:,}",
            findings.saving(row.reduction),
            f"{row.linked_size:,}",
            findings.saving(row.linked_reduction),
        ]
        for row in findings.rows(report)
    ]
    if findings.is_real(report):
        table = [["program", "build", "bytes", "saved"], *([*r[:2], *r[4:]] for r in table[1:])]
    print_table(title, table, "<<>>>>")
    for each in tables.region_tables(report):
        print_table(*each, "<>><")
    _say(findings.remarks(report))


def print_table(title: str, table: Sequence[Sequence[str]], sides: str) -> None:
    """`sides` aligns each column. No table is cut to fit, as a figure could lose digits."""
    table = [[_plain(cell) for cell in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(_plain(title))
    for line in table:
        cells = zip(line, sides, widths, strict=False)
        print("".join(f"  {cell:{side}{width}}" for cell, side, width in cells).rstrip())
    sys.stdout.flush()


def _print_functions(program: ProgramReport) -> None:
    for title, group in findings.function_groups(program):
        table = [["before", "after", ""]]
        for each in group[:_SHOWN_FUNCTIONS]:
            table.append([f"{each.before:,}", f"{each.after:,}", _short(each.name)])
            table += [["", "", _short(f"  with {name} inlined")] for name in each.inlined[:1]]
        print()
        print_table(f"{title}, in bytes", table, ">><")


def _print_growth(report: Report) -> None:
    table = [["before", "after", ""]]
    for module in (each for each in report.grew_most[:_SHOWN_FUNCTIONS] if each.functions):
        name = _short(f"{module.corpus}/{module.module}")
        table.append([f"{module.default_size:,}", f"{module.policy_size:,}", name])
        for each in module.functions[:_SHOWN_FUNCTIONS]:
            table.append([f"{each.before:,}", f"{each.after:,}", _short(f"  {each.name}")])
    if table[1:]:
        print()
        print_table("Objects that grew most, and their functions, in bytes", table, ">><")


def _short(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 13]}...{name[-10:]}"


def _say(sentences: list[str]) -> None:
    for sentence in sentences:
        text = _plain(sentence)
        print(textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False))


def _plain(text: str) -> str:
    """A file's name may hold a terminal's control codes, or bytes that aren't text."""
    return _CONTROLS.sub("?", text).encode(errors="backslashreplace").decode()
