"""The worker that compiles one module under a policy, and what goes to and from it."""

from mlcompopt.compilation.exploration import Exploration
from mlcompopt.compilation.inlining import InliningCompiler
from mlcompopt.compilation.interface import Compiled, Compiler, Decisions, Episode, Job

__all__ = [
    "Compiled",
    "Compiler",
    "Decisions",
    "Episode",
    "Exploration",
    "InliningCompiler",
    "Job",
]
