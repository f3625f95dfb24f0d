"""The commands as functions, for notebooks and scripts. docs/python.md shows them at work.

Their arguments are named after the flags. They raise `UserError` for bad input, and print nothing
but progress, unless `quiet` is False.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlcompopt.base.errors import UserError

if TYPE_CHECKING:
    from mlcompopt.api.building import run
    from mlcompopt.api.corpora import check, extract, split
    from mlcompopt.api.policies import evaluate, export
    from mlcompopt.api.resources import Workers
    from mlcompopt.api.runs import demo, report, shrink, train
    from mlcompopt.api.validation import Validation

__all__ = [
    "UserError",
    "Validation",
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

_HOMES = {
    "building": ("run",),
    "corpora": ("check", "extract", "split"),
    "policies": ("evaluate", "export"),
    "resources": ("Workers",),
    "runs": ("demo", "report", "shrink", "train"),
    "validation": ("Validation",),
}


def __getattr__(name: str) -> Any:
    """Each is imported when it is first used, since `run` must add little to a build's time."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
