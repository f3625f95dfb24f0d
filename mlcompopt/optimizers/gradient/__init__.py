"""Training: a warm start that imitates the heuristic, then rounds of exploration and updates."""

from mlcompopt.optimizers.gradient.loop import train
from mlcompopt.optimizers.gradient.run import Run

__all__ = ["Run", "train"]
