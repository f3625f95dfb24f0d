"""Gives each corpus its evaluator, and each trial to that of its corpus."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mlcompopt.corpus import Corpus
from mlcompopt.measure.modules import ModulesEvaluator
from mlcompopt.measure.programs import ProgramEvaluator
from mlcompopt.measure.speed import Counting
from mlcompopt.measure.trial import Evaluator, Measurement, Trial
from mlcompopt.measure.watched import WatchedEvaluator
from mlcompopt.measure.work import Executor
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.protocols import Toolchain

Measure = Callable[[Sequence[Trial]], list[Measurement]]
"""Such as `Evaluators.measure`."""


def evaluator_for(
    corpus: Corpus, toolchain: Toolchain, scratch: Path, cache: Path | None = None
) -> Evaluator:
    if corpus.watched:
        return Counting(WatchedEvaluator(corpus, toolchain, scratch))
    assert isinstance(toolchain, Clang)  # The others hold bitcode.
    if corpus.program:
        return Counting(ProgramEvaluator(corpus, toolchain, scratch))
    return ModulesEvaluator(corpus, toolchain, scratch, cache)


class Evaluators:
    """Those of some corpora. Each is made when it is first needed."""

    def __init__(
        self, corpora: Iterable[Corpus], toolchain: Toolchain, scratch: Path, executor: Executor
    ) -> None:
        self.executor = executor
        self._corpora = {corpus.path: corpus for corpus in corpora}
        self._toolchain, self._scratch = toolchain, scratch
        self._made: dict[Path, Evaluator] = {}

    def __getitem__(self, path: Path) -> Evaluator:
        if path not in self._made:
            self._made[path] = evaluator_for(self._corpora[path], self._toolchain, self._scratch)
        return self._made[path]

    def measure(self, trials: Sequence[Trial], deadline: float = math.inf) -> list[Measurement]:
        """Measures them side by side. Raises `OutOfTimeError` at the deadline."""
        plans = [self[trial.corpus].measure(trial) for trial in trials]
        return self.executor.carry_out(plans, deadline)
