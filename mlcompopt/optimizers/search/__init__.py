"""The search for the smallest binary of one program.

levers ─▶ trials ─▶ real builds ─▶ finds ─▶ one build that confirms them ─▶ the incumbent
(options, callees, network)                                                     │
                                   best_policy/ ◀─ validation runs the check ◀──┘
"""

from mlcompopt.optimizers.search.loop import shrink
from mlcompopt.optimizers.search.settings import Shrinking

__all__ = ["Shrinking", "shrink"]
