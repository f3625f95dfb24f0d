import functools

import pytest

from mlcompopt.corpus import open_corpus
from mlcompopt.pool import LocalWorkerPool, plan_cpus
from mlcompopt.validation.lending.scheduler import Scheduler
from tests.validation.kit import Borrowed, Faulty, Probe, runner_on


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """A link to the current test's folder, where `Faulty` workers look for their faults."""
    return tmp_path_factory.mktemp("faults") / "current"


@pytest.fixture(scope="module")
def compilers(faults):
    with LocalWorkerPool(functools.partial(Faulty, faults), count=2) as pool:
        yield pool


@pytest.fixture
def pool(compilers, faults, tmp_path):
    faults.unlink(missing_ok=True)
    faults.symlink_to(tmp_path)
    return compilers


@pytest.fixture(scope="module")
def probes():
    with LocalWorkerPool(Probe, count=2) as pool:
        yield pool


@pytest.fixture
def running(probes, pool, wheel, tmp_path):
    """Makes a runner whose folder is `run` in the test's."""

    def make(corpora, training=(), **settings):
        scheduler = Scheduler(probes, plan_cpus())
        root = tmp_path / "run"
        return runner_on(
            scheduler, lambda: Borrowed(pool), wheel, corpora, root, training, **settings
        )

    return make


@pytest.fixture
def held(held_out_corpus):
    return open_corpus(held_out_corpus)
