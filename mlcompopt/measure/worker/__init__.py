"""The worker that compiles one module under a policy, and what goes to and from it."""

from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.inlining import InliningCompiler
from mlcompopt.measure.worker.interface import Compiled, Compiler, Decisions, Episode, Job

__all__ = [
    "Compiled",
    "Compiler",
    "Decisions",
    "Episode",
    "Exploration",
    "InliningCompiler",
    "Job",
]
