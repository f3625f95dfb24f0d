"""Speed as a metric: the instructions that a program executes under the user's workload."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlcompopt.corpus import Corpus
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.steps import SLOWEST_CHECK
from mlcompopt.measure.trial import Build, Evaluator, Measurement, Problem, Trial
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiler
from mlcompopt.measure.worker.checking import Check

WORKLOAD = "the workload"


@dataclass(frozen=True)
class Instructions:
    """A `Metric`, for builds whose trial had this workload. It is a `Guard` too."""

    workload: Check
    max_slowdown: float | None = None

    def cost(self, build: Build) -> int:
        return build.instructions[self.workload]

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        growth = self.cost(candidate) / self.cost(baseline) - 1
        if self.max_slowdown is not None and growth > self.max_slowdown:
            yield Violation("speed", "it executes more instructions than --max_slowdown allows")


class Counting:
    """An `Evaluator` that also runs a trial's workload, on what another evaluator has built."""

    def __init__(self, inner: Evaluator) -> None:
        self._inner = inner
        self._limit: float | None = None

    @property
    def corpus(self) -> Corpus:
        return self._inner.corpus

    def fingerprint(self, baseline: Build) -> str:
        return self._inner.fingerprint(baseline)

    def measure(self, trial: Trial) -> Plan[Measurement]:
        result = yield from self._inner.measure(trial)
        build, workload = result.build, trial.workload
        if not (workload and build and build.image) or workload in build.instructions:
            return result
        if build.size >= trial.size_to_beat:
            return result
        start = task(Compiler.count, workload, build.image, self.corpus.program_name, self._limit)
        (call,) = yield [Work(start, minds_pauses=True)]
        result.cpu_seconds += call.timing.cpu_seconds
        if error := call.exception():
            result.failures.append(Problem.of(self.corpus.name, WORKLOAD, error))
            result.build = None
        else:
            build.instructions[workload] = call.result()
            self._limit = self._limit or SLOWEST_CHECK * (call.timing.running_seconds + 1)
        return result
