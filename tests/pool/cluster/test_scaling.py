"""A cluster whose head has no CPUs, and whose other nodes come and go."""

import signal
import tomllib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from mlcompopt.base.errors import UserError
from mlcompopt.pool import NodeLostError, RayWorkerPool
from mlcompopt.pool.cluster import internals, worker
from mlcompopt.pool.cluster.runtime import Connection
from mlcompopt.validation.lending import Scheduler
from tests.pool.contract.owner import ROOT
from tests.pool.toolbox import Toolbox
from tests.support import wait_until


def _demand(cluster):
    """The CPUs that an autoscaler would now set out to find."""
    demands = get_cluster_status(cluster.address).resource_demands.placement_group_demand
    return sum(each.bundle["CPU"] * each.count for d in demands for each in d.bundles_by_count)


@pytest.mark.thorough
def test_missing_cpus_are_asked_for_and_retries_have_a_limit(cluster, monkeypatch, tmp_path):
    def kill_the_agent():
        with (tmp_path / "attempts").open("a") as log:
            log.write(".")
        psutil.Process().parent().parent().kill()
        signal.pause()

    monkeypatch.setattr(worker, "_MAX_ATTEMPTS", 2)
    cluster.add(cpus=0)
    connection = Connection.acquire(cluster.address, 1)
    try:
        with ThreadPoolExecutor() as threads:
            starting = threads.submit(RayWorkerPool, Toolbox, 2, address=cluster.address)
            wait_until(lambda: _demand(cluster) == 2)
            cluster.add(cpus=2)
        with starting.result() as pool:
            assert len(pool.workers) == 2
            wait_until(lambda: _demand(cluster) == 0)

            # Each death leaves no worker, and the node gets a new agent.
            scheduler = Scheduler(pool, None)
            ((_, call),) = scheduler.run([lambda each: each.submit(Toolbox.run, kill_the_agent)])
            assert isinstance(call.exception(), NodeLostError)
            assert (tmp_path / "attempts").read_text() == ".."
            ((_, call),) = scheduler.run([lambda each: each.submit(Toolbox.echo, "still there")])
            assert call.result() == "still there"
        assert {each["state"] for each in ray.util.placement_group_table().values()} == {"REMOVED"}
    finally:
        connection.release()


def test_only_tested_versions_of_ray_are_declared():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    declared = {each for extra in extras.values() for each in extra if each.startswith("ray")}
    assert declared == {f"ray{internals.TESTED_VERSIONS}"}


def test_a_ray_whose_internals_have_moved_is_not_started(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    with pytest.raises(UserError, match=r"not supported.*pip install 'ray>=2"):
        internals.load_ray()
