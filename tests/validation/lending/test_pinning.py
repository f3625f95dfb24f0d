"""Where the processes of a run really are, on this machine and on made-up ones."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mlcompopt.pool import Call, LocalWorkerPool, Machine, plan_cpus
from mlcompopt.pool.topology import Cpu
from mlcompopt.validation.lending import Scheduler
from tests.support import wait_until
from tests.validation.kit import Probe, task

ALL = os.sched_getaffinity(0)
FIRST = min(ALL)
GIB = 1 << 30


@pytest.fixture(scope="module")
def pools():
    with LocalWorkerPool(Probe, 1) as training, LocalWorkerPool(Probe, 1) as validation:
        yield training, validation


def _masks():
    return {frozenset(os.sched_getaffinity(each.native_id)) for each in threading.enumerate()}


@pytest.mark.parametrize(
    ("settings", "pinned"),
    [
        ({}, False),
        ({"pin": True}, True),
        ({"order": ALL}, True),
        ({"order": ALL, "pin": False}, False),
    ],
)
def test_a_run_that_leaves_cpus_over_is_pinned_only_on_request(pools, settings, pinned):
    training, validation = pools
    for pool in pools:
        pool.set_affinity(ALL)
    plan = plan_cpus(1, **settings)
    scheduler = Scheduler(training, plan)
    expected = {training.workers[0].home_cpu} if pinned else ALL
    with scheduler.lending(validation):
        for run in (scheduler.run, scheduler.run_on_loan):
            assert [call.result() for _, call in run([task(Probe.cpus)])] == [expected]
    with ThreadPoolExecutor(1) as born_inside, scheduler.lending(validation):
        with scheduler.trainer_busy(), scheduler.trainer_busy():
            born_inside.submit(int).result()
            assert _masks() == {frozenset(plan.trainer if pinned else ALL)}
        assert _masks() == {frozenset(ALL)}


class Recorded:
    """A worker of a machine that isn't there. Its calls run until they are cancelled."""

    def __init__(self, node, machine, home_cpu):
        self.node, self.machine, self.home_cpu = node, machine, home_cpu
        self.cpus, self.paused, self.busy = None, False, False

    def submit(self, method):
        self.busy = True
        return Call()

    def set_affinity(self, cpus):
        self.cpus = tuple(cpus)

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False


def _workers(node, cpus, homes=None, memory=1024 * GIB):
    boot_id = Machine.here().boot_id if node == "here" else node
    machine = Machine(boot_id, tuple(cpus), memory)
    return [Recorded(node, machine, cpu) for cpu in homes or cpus]


def _during_an_update(make_workers, plan):
    """The training workers, the validation workers that run, and the trainer's own CPUs."""
    training, validation = make_workers(), make_workers()
    scheduler = Scheduler(SimpleNamespace(workers=training), plan)
    with ThreadPoolExecutor() as threads, scheduler.lending(SimpleNamespace(workers=validation)):
        threads.submit(list, scheduler.run_on_loan([task(Probe.cpus)] * len(validation)))
        wait_until(lambda: any(worker.busy for worker in validation))
        with scheduler.trainer_busy():
            running = [worker for worker in validation if worker.busy and not worker.paused]
            return training, running, os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("core", "cache", "kept"),
    [
        (lambda n: n % 16, lambda n: n % 16 // 4, {0, 1, 2, 3, 16, 17, 18, 19}),
        (lambda n: n // 2, lambda n: 0, {0, 1}),
        (lambda n: n, lambda n: n % 2, {0}),
    ],
    ids=["four caches", "adjacent threads", "two sockets"],
)
def test_validation_leaves_the_trainers_core_and_cache(core, cache, kept):
    topology = [Cpu(FIRST + n, core(n), cache(n), 0) for n in range(32)]
    cpus = [cpu.id for cpu in topology]
    plan = plan_cpus(topology=topology)
    training, running, trainer = _during_an_update(lambda: _workers("here", cpus), plan)
    assert [worker.cpus for worker in training] == [(cpu,) for cpu in cpus]
    assert sorted(w.cpus for w in running) == [(FIRST + n,) for n in range(32) if n not in kept]
    assert trainer == {FIRST}


def test_each_node_is_pinned_and_lent_by_its_own_cpus_and_memory():
    def make():
        full, shared = _workers("full", range(4)), _workers("shared", range(64), range(4))
        return [*full, *shared, *_workers("small", range(4), memory=2 * GIB)]

    training, running, trainer = _during_an_update(make, plan_cpus())
    assert {worker.node for worker in training if worker.cpus is None} == {"shared"}
    assert sorted(w.node for w in running) == ["full"] * 4 + ["shared"] * 4 + ["small"] * 2
    assert trainer == ALL
