"""The commands as functions, for notebooks and scripts. docs/python.md shows them at work.

Their arguments are named after the flags. They raise `UserError` for bad input, and print nothing
but progress, unless `quiet` is False.
"""

from mlcompopt.api.corpora import check, extract, split
from mlcompopt.api.policies import evaluate, export, run
from mlcompopt.api.resources import Workers
from mlcompopt.api.runs import demo, report, shrink, train
from mlcompopt.base.errors import UserError

__all__ = [
    "UserError",
    "Workers",
    "check",
    "demo",
    "evaluate",
    "export",
    "extract",
    "report",
    "run",
    "shrink",
    "split",
    "train",
]
