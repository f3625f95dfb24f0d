"""Ways to run trials and optimizers without a run around them."""

import contextlib
import dataclasses
import functools

from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.tools import toolchain_of
from mlcompopt.measure import fitting
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.work import Executor
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool
from mlcompopt.toolchains.configuration import Verification
from mlcompopt.validation.lending import Scheduler


@functools.cache
def shared_pool():
    """A worker takes longer to start than most trials do, so a file's tests share one."""
    return LocalWorkerPool(BuildWorker, 1)


def close_shared_pool():
    if shared_pool.cache_info().currsize:
        shared_pool().close()
        shared_pool.cache_clear()


def evaluators_on(pool, corpus, toolchain, scratch):
    return Evaluators([corpus], toolchain, scratch, Executor(Scheduler(pool, None).run))


@contextlib.contextmanager
def measuring(corpus, toolchain, scratch):
    """Yields a function from trials to their measurements, on a real worker."""
    yield evaluators_on(shared_pool(), corpus, toolchain, scratch).measure


@contextlib.contextmanager
def builds_of(corpus, *policies):
    """Yields the program's build under each policy. None stands for the baseline."""
    with scratch_folder() as scratch:
        with measuring(corpus, toolchain_of(corpus.graph), scratch) as measure:
            results = measure([Trial(corpus.path, each) for each in policies])
        assert not [failure for result in results for failure in result.failures]
        yield [result.build for result in results]


def fitted(policy, corpus, is_verified=False):
    """The same choices, in a policy that knows this program and its sources as `shrink`'s does.

    With `is_verified` it also knows the binary, which `run` then takes to have passed the guards.
    """
    with builds_of(corpus, policy.start()) as (start,):
        units = fitting.units_of(corpus, start, policy.config.has_lto)
    own = dataclasses.replace(policy, config=fitting.rebased(policy.config, corpus, units))
    own = fitting.fitted_to(own, [(corpus, units)], Verification())
    if not is_verified:
        return own
    with builds_of(corpus, None, own) as (baseline, build):
        return fitting.with_results(own, [baseline], [build])


def drive(steps, measure):
    """Runs a part of an optimizer to its end, and returns its result."""
    results = None
    try:
        while True:
            results = measure(steps.send(results).trials)
    except StopIteration as end:
        return end.value
