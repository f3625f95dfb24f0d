"""Random sequences of everything that a caller can do to a pool."""

import concurrent.futures
import contextlib
import os
import subprocess

import psutil
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mlcompopt.pool import LocalWorkerPool, WorkerCrashError
from tests.pool.toolbox import Toolbox
from tests.pool.watching import PATIENCE, dead, family, stopped, thread_settings
from tests.support import wait_until

workers = st.integers(0, 1)
cpu_sets = st.sets(st.sampled_from(sorted(os.sched_getaffinity(0))), min_size=1)


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.open()

    def open(self):
        self.pool = LocalWorkerPool(Toolbox, 2)
        self.paused = [False, False]
        self.cpus = [os.sched_getaffinity(0)] * 2
        self.expected = {}
        self.settled = []
        self.kills = 0

    def track(self, call, result):
        self.expected[call] = result
        call.add_done_callback(self.settled.append)

    def target(self, index):
        return self.pool if index is None else self.pool.workers[index]

    @rule(index=st.none() | workers, length=st.sampled_from([0, 3_000_000]))
    def submit(self, index, length):
        self.track(self.target(index).submit(Toolbox.echo, bytes(length)), bytes(length))

    @rule(index=st.none() | workers)
    def submit_a_child_that_never_ends(self, index):
        self.track(self.target(index).submit(Toolbox.run, subprocess.call, ["sleep", "1000"]), None)

    @rule(index=st.none() | workers, paused=st.booleans())
    def pause_or_resume(self, index, paused):
        (self.target(index).pause if paused else self.target(index).resume)()
        for each in range(2) if index is None else [index]:
            self.paused[each] = paused

    @rule(index=workers, cpus=cpu_sets)
    def repin(self, index, cpus):
        self.pool.workers[index].set_affinity(cpus)
        self.cpus[index] = cpus

    @precondition(lambda self: self.expected)
    @rule(position=st.integers(0, 100))
    def cancel(self, position):
        call = list(self.expected)[position % len(self.expected)]
        assert call.cancel() == call.cancelled()

    @rule()
    def cancel_all(self):
        self.pool.cancel_all()
        assert not concurrent.futures.wait(self.expected, PATIENCE).not_done

    @precondition(lambda self: self.kills < 4)
    @rule(index=workers)
    def kill(self, index):
        worker = self.pool.workers[index]
        old, doomed = worker.pid, family(worker)
        psutil.Process(old).kill()
        self.kills += 1
        wait_until(lambda: worker.pid != old, PATIENCE)
        assert dead(doomed)

    @precondition(lambda self: len(self.expected) > 3)
    @rule()
    def close_and_reopen(self):
        self.close()
        self.open()

    @invariant()
    def processes_are_as_last_set(self):
        for worker, paused, cpus in zip(self.pool.workers, self.paused, self.cpus, strict=True):
            processes = family(worker)
            assert stopped(processes) == paused
            assert {found for found, _ in thread_settings(processes)} == {tuple(sorted(cpus))}

    def close(self):
        processes = [process for worker in self.pool.workers for process in family(worker)]
        self.pool.close()
        assert dead(processes)
        assert sorted(map(id, self.settled)) == sorted(map(id, self.expected))
        crashes = 0
        for call, result in self.expected.items():
            if not call.cancelled():
                crashes += isinstance(call.exception(), WorkerCrashError)
                with contextlib.suppress(WorkerCrashError):
                    assert call.result() == result
        stats = self.pool.stats()
        assert stats.total.calls == len(self.expected)
        assert stats.total.outcomes["crash"] == crashes <= self.kills

    def teardown(self):
        with self.pool:
            for call, result in self.expected.items():
                if result is None:
                    call.cancel()
            self.pool.resume()
            assert not concurrent.futures.wait(self.expected, PATIENCE).not_done
            self.close()


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(
    max_examples=10,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
