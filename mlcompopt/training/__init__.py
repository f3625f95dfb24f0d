"""Training: a warm start that imitates the heuristic, then rounds of exploration and PPO."""

from mlcompopt.training.session import train
from mlcompopt.training.trainer import Run

__all__ = ["Run", "train"]
