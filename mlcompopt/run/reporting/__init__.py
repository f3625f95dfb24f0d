"""Showing a run: progress, TensorBoard scalars, the closing summary and report.html.

The summary and the report are made from the run's folder alone, so they work during a run too.
"""

from mlcompopt.run.reporting.page import write_report
from mlcompopt.run.reporting.progress import Progress
from mlcompopt.run.reporting.scalars import Scalars
from mlcompopt.run.reporting.scores import write_scores
from mlcompopt.run.reporting.summary import (
    print_comparison,
    print_next_step,
    print_report,
    print_summary,
)

__all__ = [
    "Progress",
    "Scalars",
    "print_comparison",
    "print_next_step",
    "print_report",
    "print_summary",
    "write_report",
    "write_scores",
]
