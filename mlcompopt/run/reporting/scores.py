"""Reports as a file: their totals in JSON, their modules in CSV, or a comment in Markdown."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlcompopt.base.files import write_atomically, write_json
from mlcompopt.measure.objective import reduction
from mlcompopt.measure.report import FORMAT_VERSION, Report
from mlcompopt.run.reporting import findings, standings

_COLUMNS = ("corpus", "module", "default_size", "policy_size", "reduction", "status", "grew")


def write_scores(reports: Mapping[str, Report], path: Path) -> None:
    """`reports` go by their policies' names. The suffix of `path` chooses the format."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        write_json(path, _json(reports))
    else:
        text = _csv(reports) if suffix == ".csv" else _comment(reports)
        write_atomically(path, text.encode(errors="backslashreplace"))


def _json(reports: Mapping[str, Report]) -> object:
    first, *others = reports.values()
    if not others:
        return first.to_json()
    policies = [
        {"policy": name, "lead": dataclasses.asdict(standings.lead(each, first)), **each.to_json()}
        for name, each in reports.items()
    ]
    return {"version": FORMAT_VERSION, "policies": policies}


def _csv(reports: Mapping[str, Report]) -> str:
    """Several policies get a column for their names."""
    text, is_named = io.StringIO(), len(reports) > 1
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, "policy"] if is_named else _COLUMNS)
    for name, report in reports.items():
        writer.writerows([*row, _cell(name)] if is_named else row for row in _rows(report))
    return text.getvalue()


def _rows(report: Report) -> Iterator[list[object]]:
    failed = {(problem.corpus, problem.module) for problem in report.failures}
    for entry in report.by_module:
        names = _cell(entry.corpus), _cell(entry.module)
        status = "failed" if (entry.corpus, entry.module) in failed else "ok"
        sizes = entry.default_size, entry.policy_size, f"{entry.reduction:.6f}"
        grew = "; ".join(f"{each.name} +{each.after - each.before}" for each in entry.functions)
        yield [*names, *sizes, status, _cell(grew)]
    for problem in report.left_out_modules:
        yield [_cell(problem.corpus), _cell(problem.module or ""), "", "", "", "left out", ""]


def _comment(reports: Mapping[str, Report]) -> str:
    if len(reports) == 1:
        return _markdown(*reports.values())
    head, *rows = (f"| {' | '.join(map(_literal, row))} |" for row in standings.comparison(reports))
    parts = ["\n".join([head, "| --- | --: | --: | --: | --: | --: |", *rows, ""])]
    parts += (f"With {_literal(name)}:\n\n{_markdown(each)}" for name, each in reports.items())
    return "\n".join(parts)


def _markdown(report: Report) -> str:
    """For a pull request: what the policy saved when it was made, and what it saves now."""
    lines = ["| program | without the policy | with it | saves now | saved when made |"]
    lines.append("| --- | --: | --: | --: | --: |")
    for name, sizes in report.corpora.items():
        program = report.programs.get(name)
        now = sizes.default_linked_size, sizes.policy_linked_size
        saved = [
            f"{pair[0] - pair[1]:,} ({findings.saving(reduction(*pair))})" if pair else ""
            for pair in (now, program.verified_sizes if program else None)
        ]
        cells = [_literal(program.name if program else name), *(f"{n:,}" for n in now), *saved]
        lines.append(f"| {' | '.join(cells)} |")
    remarks = (f"- {_literal(each)}" for each in findings.remarks(report))
    return "\n".join([*lines, "", *remarks, ""])


def _literal(text: str) -> str:
    """Markdown takes any punctuation as itself after a backslash."""
    return re.sub(r"[\\`*_[\]<>|#&!~@$]", r"\\\g<0>", " ".join(text.split()))


def _cell(text: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
