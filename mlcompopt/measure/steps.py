"""What evaluators share: reading a module's job, tracing the inliner, and running the check."""

import time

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

SLOWEST_CHECK = 10
"""How many times as long as on the user's own build a check may take, with a second to spare."""
_SLOWEST_LATE_CHECK = 2
"""The same once the run's time is up."""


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
