"""The contract, on a cluster that was started with `ray start`."""

import contextlib
import os
import threading

import pytest

from mlcompopt.pool import PoolClosedError, RayWorkerPool
from tests.pool.contract.calls import *  # noqa: F403
from tests.pool.contract.failures import *  # noqa: F403
from tests.pool.contract.owner import *  # noqa: F403
from tests.pool.contract.pausing import *  # noqa: F403
from tests.pool.toolbox import Toolbox
from tests.pool.watching import PATIENCE, dead, family
from tests.support import wait_until


@pytest.fixture(scope="module")
def address(cluster):
    cluster.add(cpus=8)
    return cluster.address


@pytest.fixture(scope="module")
def kept_pools(cluster, address):
    """An actor takes a second or two to start, so tests share pools where they can."""
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()
    assert not [thread for thread in threading.enumerate() if "mlcompopt" in thread.name]
    wait_until(lambda: not cluster.nodes[0].leftovers(), PATIENCE)


@pytest.fixture
def make_pool(address, kept_pools):
    own = []

    def make(factory=Toolbox, count=2, timeout=None, fresh=False):
        if (2, None) not in kept_pools:  # It also keeps the connection to Ray open.
            kept_pools[2, None] = RayWorkerPool(Toolbox, 2, address=address)
        if fresh or factory is not Toolbox:
            own.append(RayWorkerPool(factory, count, timeout, address=address))
            return own[-1]
        if (count, timeout) not in kept_pools:
            kept_pools[count, timeout] = RayWorkerPool(factory, count, timeout, address=address)
        return kept_pools[count, timeout]

    yield make
    for pool in own:
        processes = []
        with contextlib.suppress(PoolClosedError):
            pool.cancel_all()
            pool.resume()
            for worker in pool.workers:
                if worker.submit(Toolbox.pid).exception() is None:
                    processes += family(worker)
        pool.close()
        assert dead(processes)
    for pool in kept_pools.values():
        pool.cancel_all()
        pool.resume()
        pool.set_affinity(os.sched_getaffinity(0))
        for worker in pool.workers:
            worker.submit(Toolbox.pid).result()
            assert len(family(worker)) == 1
