"""Ways to run trials and optimizers without a run around them."""

import contextlib

from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.work import Executor
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool
from mlcompopt.validation.lending import Scheduler


def evaluators_on(pool, corpus, toolchain, scratch):
    return Evaluators([corpus], toolchain, scratch, Executor(Scheduler(pool, None).run))


@contextlib.contextmanager
def measuring(corpus, toolchain, scratch):
    """Yields a function from trials to their measurements, on a real worker."""
    with LocalWorkerPool(BuildWorker, 1) as pool:
        yield evaluators_on(pool, corpus, toolchain, scratch).measure


def drive(steps, measure):
    """Runs a part of an optimizer to its end, and returns its result."""
    results = None
    try:
        while True:
            results = measure(steps.send(results).trials)
    except StopIteration as end:
        return end.value
