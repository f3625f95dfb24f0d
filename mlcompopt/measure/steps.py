"""What the two evaluators share: reading a module's job, and tracing the inliner in one step."""

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.store import Scratch
from mlcompopt.measure.trial import Measurement, Problem, Trial
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.pool import CallTimeoutError
from mlcompopt.toolchains import faults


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
