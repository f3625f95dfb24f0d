"""Who gets which CPU: one pool's tasks come first, and another borrows what they leave idle.

Scheduler ─▶ Dispatcher ─▶ workers
                 │
              Planner ─▶ Timeline
"""

from mlcompopt.run.lending.dispatcher import LoanEndedError, Task
from mlcompopt.run.lending.scheduler import Scheduler

__all__ = ["LoanEndedError", "Scheduler", "Task"]
