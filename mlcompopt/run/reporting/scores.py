"""One report as a file: its totals in JSON, its modules in CSV, or a comment in Markdown."""

import csv
import io
import re
from pathlib import Path

from mlcompopt.base.files import write_atomically, write_json
from mlcompopt.measure.objective import reduction
from mlcompopt.measure.report import Report
from mlcompopt.run.reporting import findings

_COLUMNS = ("corpus", "module", "default_size", "policy_size", "reduction", "status")


def write_scores(report: Report, path: Path) -> None:
    """The suffix of `path` chooses the format."""
    if path.suffix.lower() == ".md":
        write_atomically(path, _markdown(report).encode(errors="backslashreplace"))
        return
    if path.suffix.lower() != ".csv":
        write_json(path, report.to_json())
        return
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    failed = {(problem.corpus, problem.module) for problem in report.failures}
    for entry in report.by_module:
        names = _cell(entry.corpus), _cell(entry.module)
        status = "failed" if (entry.corpus, entry.module) in failed else "ok"
        sizes = entry.default_size, entry.policy_size, f"{entry.reduction:.6f}"
        writer.writerow([*names, *sizes, status])
    for problem in report.left_out_modules:
        writer.writerow(
            [_cell(problem.corpus), _cell(problem.module or ""), "", "", "", "left out"]
        )
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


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
