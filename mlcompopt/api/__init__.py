"""The commands as functions, for notebooks and scripts. docs/python.md shows them at work.

They print nothing but progress, and raise `mlcompopt.errors.UserError` for bad input.
"""

from mlcompopt.api.commands import evaluate, extract, shrink, train
from mlcompopt.api.resources import Workers

__all__ = ["Workers", "evaluate", "extract", "shrink", "train"]
