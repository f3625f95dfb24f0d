"""Scoring policies on held-out corpora, during training and on the CPUs that it leaves idle.

ValidationRunner ─▶ Scorer ─▶ Builder ─▶ Scheduler ─▶ workers
      │                ▲                     │
      ▼            evaluate()                ▼
   History                                Planner
"""

from mlcompopt.lending import Scheduler, Task
from mlcompopt.validation.history import current_reports, read_reports
from mlcompopt.validation.overlap import without_overlap
from mlcompopt.validation.report import ModuleSizes, Problem, Report, Sizes
from mlcompopt.validation.runner import ValidationRunner
from mlcompopt.validation.scoring import evaluate

__all__ = [
    "ModuleSizes",
    "Problem",
    "Report",
    "Scheduler",
    "Sizes",
    "Task",
    "ValidationRunner",
    "current_reports",
    "evaluate",
    "read_reports",
    "without_overlap",
]
