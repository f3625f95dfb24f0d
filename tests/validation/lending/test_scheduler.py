"""The scheduler on real processes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mlcompopt.pool import (
    CpuPlan,
    LocalWorkerPool,
    WorkerStartError,
    local_worker,
    plan_cpus,
)
from mlcompopt.validation.lending import LoanEndedError, Scheduler
from tests.support import wait_until
from tests.validation.kit import Probe, count_of, release, task


@pytest.fixture(scope="module")
def probes():
    with LocalWorkerPool(Probe, count=2) as pool:
        yield pool


def is_stopped(worker):
    process = psutil.Process(worker.pid)
    return all(p.status() == psutil.STATUS_STOPPED for p in [process, *process.children()])


def grows(path, by=20):
    start = count_of(path)
    return wait_until(lambda: count_of(path) > start + by)


def test_every_task_is_answered_once_on_a_pinned_worker(probes):
    def broken(worker):
        raise KeyError("before the submit")

    scheduler = Scheduler(probes, plan_cpus(pin=True))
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
        with pytest.raises(LoanEndedError):
            list(scheduler.run_on_loan([task(Probe.cpus)]))


def test_work_moves_off_a_worker_that_is_given_up_and_fails_after_the_last(tmp_path, monkeypatch):
    def factory():
        assert not (tmp_path / "broken").exists(), "broken for good"
        return Probe()

    def give_up(worker):
        psutil.Process(worker.pid).kill()
        wait_until(lambda: worker not in pool.workers)

    def overtaken(worker):
        give_up(pool.workers[0])
        return worker.submit(Probe.echo, "moved")

    monkeypatch.setattr(local_worker, "_MAX_FACTORY_FAILURES", 1)
    with LocalWorkerPool(factory, count=2) as pool:
        scheduler = Scheduler(pool, None)
        (tmp_path / "broken").touch()
        calls = dict(scheduler.run([overtaken, *[task(Probe.echo, "left")] * 2]))
        assert [calls[index].result() for index in range(3)] == ["moved", "left", "left"]
        give_up(pool.workers[0])
        errors = [call.exception() for _, call in scheduler.run([task(Probe.cpus)] * 3)]
    assert [type(error) for error in errors] == [WorkerStartError] * 3
    assert "broken for good" in str(errors[0])
