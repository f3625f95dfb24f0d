"""Training: a warm start that imitates the heuristic, then rounds of exploration and updates."""

from mlcompopt.training.loop import train
from mlcompopt.training.run import Run

__all__ = ["Run", "train"]
