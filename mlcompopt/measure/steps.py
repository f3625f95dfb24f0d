"""What evaluators share: rerunning only what changed, tracing the inliner, and the check."""

import dataclasses
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.store import Scratch
from mlcompopt.measure.trial import Build, Measurement, Problem, Trial
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.checking import Check
from mlcompopt.measure.worker.interface import Link
from mlcompopt.pool import Call, CallTimeoutError, Worker
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.tuning import Kind

K = TypeVar("K")
V = TypeVar("V")

_SLOWEST_STEP = 10
"""How many times its first CPU time a step may take. Some options hang a compiler."""
SLOWEST_CHECK = 10
"""How many times as long as on the user's own build a check may take, with a second to spare."""
_SLOWEST_LATE_CHECK = 2
"""The same once the run's time is up."""


class StepCache(Generic[K, V]):
    """A program's compiles, whose results are kept for as long as something holds them.

    The link goes by the name None. No step may take much longer than it did the first time, in
    that kind of build.
    """

    def __init__(self) -> None:
        self.cpu_limits: dict[tuple[K | None, Kind], int] = {}
        self._made = weakref.WeakValueDictionary[tuple[K, str], V]()

    def compile(
        self,
        keys: Mapping[K, str],
        work_of: Callable[[K], Work],
        result: Measurement,
    ) -> Plan[dict[K, V]]:
        """Runs those whose key is new. A work's `keep` gives what it made, or a `Problem`."""
        found = {name: self._made.get((name, key)) for name, key in keys.items()}
        missing = [name for name, each in found.items() if each is None]
        made = yield [dataclasses.replace(work_of(n), key=(id(self), n, keys[n])) for n in missing]
        for name, each in zip(missing, made, strict=True):
            if not isinstance(each, Problem):
                found[name] = self._made.setdefault((name, keys[name]), each)
            elif not result.failures:
                result.failures.append(each)
        return {name: each for name, each in found.items() if each is not None}

    def outcome(self, call: Call[Any], name: tuple[K | None, Kind], result: Measurement) -> Any:
        """The result of a step's call, or None if that failed."""
        result.cpu_seconds += call.timing.cpu_seconds
        if call.exception():
            return None
        self.cpu_limits.setdefault(name, int(_SLOWEST_STEP * (call.timing.cpu_seconds + 1)))
        return call.result()


class Checker:
    """Runs the user's check on builds of one program, the first of which is their own."""

    def __init__(self, corpus: str, program: str) -> None:
        self._corpus, self._program = corpus, program
        self._usual_seconds: float | None = None

    def check(self, check: Check, build: Build, result: Measurement) -> Plan[None]:
        assert build.image is not None
        image = build.image

        def start(worker: Worker) -> Call[float]:
            usual = self._usual_seconds
            limit = None if usual is None else _limit(check, usual)
            return task(Compiler.check, check, image, self._program, limit)(worker)

        (call,) = yield [Work(start, minds_pauses=time.monotonic() < check.cutoff)]
        if error := call.exception():
            result.failures.append(Problem.of(self._corpus, "the check", error))
            return
        result.check_seconds = float(call.timing.running_seconds)
        if self._usual_seconds is None:
            self._usual_seconds = result.check_seconds


def _limit(check: Check, usual_seconds: float) -> float:
    """The seconds that a run of the check may take, if it starts now."""
    least, most = (factor * (usual_seconds + 1) for factor in (_SLOWEST_LATE_CHECK, SLOWEST_CHECK))
    return min(max(check.cutoff - time.monotonic(), least), most)


def read_job(module: Module) -> tuple[Job, int] | Problem:
    """The module's job and a guess at its cost, or why it has none."""
    try:
        return faults.retry(lambda: (Job.of(module), max(module.byte_size(), 1)))
    except MachineError:
        raise
    except UserError as error:
        return Problem.of(module.layout.path.name, module.name, error)


def trace(trial: Trial, step: Job | Link, cost: int, scratch: Scratch) -> Plan[Measurement]:
    """Runs the step in which the inliner decides."""
    assert trial.trace is not None
    if trial.policy:
        policy = scratch.policy(trial.policy)
        (call,) = yield [Work(task(Compiler.explore, step, policy, trial.trace), cost=cost)]
    else:
        (call,) = yield [Work(task(Compiler.demonstrate, step, trial.threshold), cost=cost)]
    if error := call.exception():
        problem = Problem.of(trial.corpus.name, step.name if isinstance(step, Job) else None, error)
        return Measurement(failures=[problem], timed_out=isinstance(error, CallTimeoutError))
    episode = call.result() if trial.policy else None
    return Measurement(decisions=episode.decisions if episode else call.result(), episode=episode)
