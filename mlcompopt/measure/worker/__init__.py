"""The worker that runs a corpus's steps under a policy, and what goes to and from it."""

from mlcompopt.measure.worker.building import BuildWorker
from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.interface import Builder, Decisions, Episode

__all__ = ["BuildWorker", "Builder", "Decisions", "Episode", "Exploration"]
