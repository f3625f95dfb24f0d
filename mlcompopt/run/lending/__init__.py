"""Who gets which CPU: one pool's tasks come first, and another borrows what they leave idle.

Scheduler ─▶ Dispatcher ─▶ workers
                 │
              Planner ─▶ Timeline
"""

from mlcompopt.run.lending.dispatcher import LoanEndedError
from mlcompopt.run.lending.scheduler import Scheduler
from mlcompopt.toolchains.faults import Task

__all__ = ["LoanEndedError", "Scheduler", "Task"]
