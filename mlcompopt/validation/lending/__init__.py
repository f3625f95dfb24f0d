"""Who gets which CPU: one pool's tasks come first, and another borrows what they leave idle.

Scheduler ─▶ Dispatcher ─▶ workers
                 │
              Planner ─▶ Timeline
"""

from mlcompopt.toolchains.faults import Task
from mlcompopt.validation.lending.dispatcher import LoanEndedError
from mlcompopt.validation.lending.scheduler import Scheduler

__all__ = ["LoanEndedError", "Scheduler", "Task"]
