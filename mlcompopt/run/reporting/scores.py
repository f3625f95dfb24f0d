"""One report as a file: its totals in JSON, or its modules in CSV."""

import csv
import io
from pathlib import Path

from mlcompopt.base.files import write_atomically, write_json
from mlcompopt.measure.report import Report

_COLUMNS = ("corpus", "module", "default_size", "policy_size", "reduction", "status")


def write_scores(report: Report, path: Path) -> None:
    """The suffix of `path` chooses the format."""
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


def _cell(text: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
