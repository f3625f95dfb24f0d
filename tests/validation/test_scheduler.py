"""The scheduler on real processes, and on a cluster whose calls the test settles by hand."""

import json
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from mlcompopt.lending import Scheduler, dispatcher
from mlcompopt.pool import (
    Call,
    CpuPlan,
    LocalWorkerPool,
    NodeLostError,
    WorkerStartError,
    plan_cpus,
)
from tests.support import wait_until
from tests.validation.kit import Probe, count_of, release, task


def is_stopped(worker):
    process = psutil.Process(worker.pid)
    return all(p.status() == psutil.STATUS_STOPPED for p in [process, *process.children()])


def grows(path, by=20):
    start = count_of(path)
    return wait_until(lambda: count_of(path) > start + by)


def test_every_task_is_answered_once_on_a_pinned_worker(probes):
    def broken(worker):
        raise KeyError("before the submit")

    scheduler = Scheduler(probes, plan_cpus())
    tasks = [task(Probe.echo, ValueError("in the worker")), broken, *[task(Probe.cpus)] * 20]
    results = list(scheduler.run(tasks))
    calls = dict(results)
    assert len(results) == len(calls) == len(tasks)
    assert [type(calls.pop(index).exception()) for index in (0, 1)] == [ValueError, KeyError]
    assert all(call.result() in [{w.home_cpu} for w in probes.workers] for call in calls.values())
    assert list(scheduler.run([])) == []
    assert json.loads(json.dumps(scheduler.timeline()))["seconds"]["training"] > 0


def test_work_goes_on_without_the_consumer_and_leaving_cancels_it(probes, tmp_path):
    paths = [tmp_path / str(number) for number in range(4)]
    scheduler = Scheduler(probes, plan_cpus())
    running = scheduler.run([task(Probe.cpus)] * 5 + [task(Probe.count, p) for p in paths])
    next(running)
    assert grows(paths[0]) and grows(paths[1])
    running.close()
    assert [call.result() for _, call in scheduler.run([task(Probe.echo, 1)] * 4)] == [1] * 4
    assert not paths[2].exists() and not paths[3].exists()


def test_a_cpu_is_lent_and_taken_back(tmp_path):
    borrowed, trained = tmp_path / "validation", tmp_path / "training"
    with (
        ThreadPoolExecutor() as threads,
        LocalWorkerPool(Probe, count=1) as training,
        LocalWorkerPool(Probe, count=1) as validation,
    ):
        cpu, guest = training.workers[0].home_cpu, validation.workers[0]
        scheduler = Scheduler(training, CpuPlan((cpu,), (cpu,), (cpu,)))
        stopped_at_start = []

        def train(worker):
            stopped_at_start.append(is_stopped(guest))
            return worker.submit(Probe.count, trained)

        with scheduler.lending(validation):
            loan = threads.submit(list, scheduler.run_on_loan([task(Probe.count, borrowed)]))
            assert grows(borrowed) and os.sched_getaffinity(guest.pid) == {cpu}

            round_ = threads.submit(list, scheduler.run([train]))
            assert grows(trained, 1) and stopped_at_start == [True]
            frozen = count_of(borrowed)
            assert grows(trained) and count_of(borrowed) == frozen
            release(trained)
            round_.result()
            assert grows(borrowed)

            with scheduler.trainer_busy():
                assert is_stopped(guest)
            assert grows(borrowed)

            scheduler.set_limits(0.5, None)
            scheduler.set_behind(True)
            assert scheduler.timeline()["seconds"]["share"] == 0
            grows(borrowed, 50)
            list(scheduler.run([train]))  # Only the share's deadline can start this.
            assert scheduler.timeline()["seconds"]["share"] > 0 and stopped_at_start[1]
            release(borrowed)
            ((_, call),) = loan.result()
            assert call.result() == 0 and call.timing.paused_seconds > 0
        with pytest.raises(dispatcher.LoanEndedError):
            list(scheduler.run_on_loan([task(Probe.cpus)]))


class Remote:
    def __init__(self, node):
        self.node, self.home_cpu, self.cpus, self.calls = node, 0, None, queue.Queue()

    def submit(self, method, value):
        self.calls.put((value, call := Call()))
        return call

    def set_affinity(self, cpus):
        self.cpus = cpus

    def answer(self, error=None):
        value, call = self.calls.get(timeout=60)
        call.set_exception(error) if error else call.set_result(value)
        return value


def test_lost_work_runs_again_and_a_new_machine_is_used():
    first, second = Remote("a"), Remote("b")
    cluster = SimpleNamespace(workers=[first])
    scheduler = Scheduler(cluster, CpuPlan((0,), (0,), (0,)))
    with ThreadPoolExecutor() as threads:
        results = threads.submit(list, scheduler.run([task(Probe.echo, n) for n in range(3)]))
        assert [first.answer(), first.answer(NodeLostError())] == [0, 1]
        cluster.workers = [second]
        assert [second.answer(), second.answer()] == [1, 2]
    assert [(index, call.result()) for index, call in results.result()] == [(0, 0), (1, 1), (2, 2)]
    assert second.cpus == [0]


@pytest.mark.parametrize("error", [NodeLostError("gone"), WorkerStartError("keeps dying")])
def test_tasks_fail_when_no_worker_is_left(error, monkeypatch):
    def refused(worker):
        raise error

    if isinstance(error, NodeLostError):
        monkeypatch.setattr(dispatcher, "REJOIN_SECONDS", 0)
    scheduler = Scheduler(SimpleNamespace(workers=[Remote("a"), Remote("b")]), None)
    assert [call.exception() for _, call in scheduler.run([refused] * 3)] == [error] * 3
