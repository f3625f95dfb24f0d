"""What is particular to the pool on one machine."""

import contextlib
import os
import re
import resource
import subprocess
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest

from mlcompopt.pool import (
    CancellationManager,
    LocalWorkerPool,
    SerializationError,
    WorkerCrashError,
    WorkerStartError,
    cpu_order,
    local_worker,
    procfs,
    supervisor,
)
from tests.pool.contract.owner import ROOT, owner
from tests.pool.toolbox import FAMILY, Toolbox
from tests.pool.watching import PATIENCE, dead, family, size, start_ticking, stopped
from tests.support import wait_until


def test_the_example_in_the_manual_prints_what_it_says(tmp_path):
    page = (ROOT / "docs/pool.md").read_text()
    example, output = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.S).groups()
    (tmp_path / "example.py").write_text(example)
    run = [sys.executable, "example.py"]
    assert subprocess.check_output(run, cwd=tmp_path, text=True) == output


def test_a_pool_works_after_tensorflow_which_its_workers_never_import(tmp_path):
    with owner("after_tensorflow", tmp_path) as (_, facts):
        assert not {"tensorflow", "numpy", "ray"}.intersection(facts["modules"])


def test_homes_follow_the_cpu_order_and_wrap_round(make_pool):
    homes = [worker.home_cpu for worker in make_pool(count=3).workers]
    assert homes == list(cpu_order() * 3)[:3]
    last = cpu_order()[-1]
    with LocalWorkerPool(Toolbox, cpus=[last]) as pool:
        assert [worker.home_cpu for worker in pool.workers] == [last]
    with pytest.raises(ValueError, match="outside the affinity mask"):
        LocalWorkerPool(Toolbox, cpus=[-1])


def test_a_factory_that_cannot_be_pickled_is_refused(make_pool):
    lock = threading.Lock()
    with pytest.raises(SerializationError, match=r"the factory.*lock"):
        make_pool(lambda: lock)


def test_running_out_of_descriptors_is_an_error_that_leaves_nothing(make_pool):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= highest:
            stack.callback(os.close, descriptor)
        os.close(descriptor)
        # Enough for the pool itself and for one of a worker's two socket pairs.
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor + 5, limits[1]))
        with pytest.raises(WorkerStartError, match="Too many open files"):
            make_pool()


def test_killing_the_keeper_of_a_paused_worker_ends_its_group(make_pool, tmp_path):
    (worker,) = make_pool(count=1).workers
    call = start_ticking(worker, tmp_path / "ticks")
    worker.pause()
    doomed = family(worker)
    psutil.Process(worker.pid).parent().kill()
    assert isinstance(call.exception(), WorkerCrashError)
    wait_until(lambda: dead(doomed), PATIENCE)
    worker.resume()
    assert worker.submit(Toolbox.add).result() == 1


def test_a_kernel_without_lists_of_children_will_do(make_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "lists_children", lambda: False)
    (worker,) = make_pool(count=1).workers
    start_ticking(worker, tmp_path / "ticks", "daemon")
    worker.pause()
    assert len(family(worker)) > 1 and stopped(family(worker))


def test_a_kernel_that_refuses_prctl_will_do(tmp_path):
    with owner("refused", tmp_path) as (process, facts):
        keepers = [psutil.Process(pid).parent() for pid in facts["pids"]]
        everyone = keepers + [each for one in keepers for each in one.children(recursive=True)]
        assert len(everyone) >= 8
        process.kill()
        wait_until(lambda: dead(everyone), PATIENCE)
        assert not any(map(os.path.exists, facts["scratch"]))


@pytest.mark.parametrize("fate", ["slow", "paused", "cancelled", "killed"])
def test_calls_that_were_sent_ahead_are_not_stranded_and_run_once(
    make_pool, tmp_path, monkeypatch, fate
):
    monkeypatch.setattr(local_worker, "_QUICK_SECONDS", PATIENCE)  # However busy the machine is.
    monkeypatch.setattr(supervisor, "_LONGEST_SLEEP_SECONDS", 2 * PATIENCE)
    pool = make_pool()
    stuck, other = pool.workers
    pool.pause()
    for _ in range(100):
        pool.submit(Toolbox.add)
    slow = pool.submit(Toolbox.wait_for, str(tmp_path / "gate"))
    totals = [pool.submit(Toolbox.add, 1000) for _ in range(300)]
    stuck.resume()
    wait_until(lambda: (tmp_path / "gate.waiting").exists() and slow.running())
    assert pool.stats().running == 1 and stuck.ahead
    if fate == "paused":
        stuck.pause()
    elif fate == "cancelled":
        assert totals.pop(1).cancel() and slow.cancel()
    elif fate == "killed":
        psutil.Process(stuck.pid).kill()
        assert isinstance(slow.exception(), WorkerCrashError)
    other.resume()
    assert all(call.result(PATIENCE) for call in totals)
    (tmp_path / "gate").touch()
    stuck.resume()
    assert fate in ("cancelled", "killed") or slow.result() == "released"
    assert sum(w.submit(Toolbox.add, 0).result() // 1000 for w in pool.workers) == len(totals)


def test_among_quick_calls_only_the_one_that_crashes_fails(make_pool):
    pool = make_pool()
    pool.pause()
    calls = [
        pool.submit(Toolbox.run, *((os._exit, 1) if n % 200 == 99 else (int, n)))
        for n in range(600)
    ]
    pool.resume()
    assert [n for n, call in enumerate(calls) if call.exception()] == [99, 299, 499]
    assert all(call.exception() or call.result() == n for n, call in enumerate(calls))


def test_a_shielded_block_finishes_before_the_interruption(make_pool, tmp_path):
    def careful():
        manager = CancellationManager.current()
        with manager.shield():
            (tmp_path / "begun").touch()
            while not manager.cancelled:
                pass
            (tmp_path / "finished").touch()
        (tmp_path / "went on").touch()

    pool = make_pool(count=1)
    call = pool.submit(Toolbox.run, careful)
    wait_until((tmp_path / "begun").exists)
    call.cancel()
    pool.submit(Toolbox.add).result()
    assert {path.name for path in tmp_path.iterdir()} == {"begun", "finished"}


def test_an_interruption_that_lands_in_a_finalizer_is_not_lost(make_pool, tmp_path, capfd):
    class SlowToGo:
        def __del__(self):
            Toolbox().wait_for(tmp_path / "never")

    def work():
        SlowToGo()
        Toolbox().burn(1000)

    pool = make_pool(count=1)
    pool.submit(Toolbox.add)
    call = pool.submit(Toolbox.run, work)
    wait_until((tmp_path / "never.waiting").exists)
    call.cancel()
    assert pool.submit(Toolbox.add).result() == 2
    assert not capfd.readouterr().err


def test_the_manager_also_cleans_up_outside_a_worker(tmp_path):
    command = ["sh", "-c", FAMILY, tmp_path / "ticks"]
    with CancellationManager.current().popen(command, stdout=subprocess.PIPE) as process:
        wait_until(lambda: size(tmp_path / "ticks"))
        descendants = psutil.Process(process.pid).children()
    assert process.returncode == -9 and process.stdout.closed
    wait_until(lambda: dead(descendants), PATIENCE)


def test_the_pool_keeps_no_payload_of_a_finished_call(make_pool):
    pool = make_pool(count=1)  # The fixture turns the garbage collector off.
    argument = np.zeros(1 << 20)
    call = pool.submit(Toolbox.echo, argument)
    references = [weakref.ref(each) for each in (argument, call, call.result())]
    del argument, call
    wait_until(lambda: all(reference() is None for reference in references), PATIENCE)


def test_closing_lets_an_idle_worker_flush_its_files(make_pool, tmp_path):
    class Logger:
        def __init__(self):
            self.file = (tmp_path / "log").open("w")

        def log(self, text):
            self.file.write(text)

    pool = make_pool(Logger, 1)
    pool.submit(Logger.log, "kept").result()
    pool.pause()
    pool.close()
    assert (tmp_path / "log").read_text() == "kept"


_TYPED = """
from typing import Protocol
from mlcompopt.pool import LocalWorkerPool, RayWorkerPool, WorkerPool, movable
class Hasher(Protocol):
    def digest(self, path: str) -> str: ...
class Sizer(Protocol):
    def size(self, path: str) -> int: ...
class Tool:
    def digest(self, path: str) -> str: return path
    def size(self, path: str) -> str: return path
untyped: list[WorkerPool] = [LocalWorkerPool(object), RayWorkerPool(object)]
untyped[0].submit(Sizer.size, "a")
pool: WorkerPool[Hasher] = LocalWorkerPool[Hasher](Tool)
right: str = pool.submit(Hasher.digest, path="a").result()
mapped: list[str] = list(pool.map(Hasher.digest, ["a"]))
everywhere: str = RayWorkerPool[Hasher](Tool).broadcast(Hasher.digest, "a")[0].result()
LocalWorkerPool[Sizer](Tool)  # refused
RayWorkerPool[Hasher](object)  # refused
LocalWorkerPool(Tool).submit(Sizer.size, "a")  # refused
pool.submit(Hasher.digest, 3)  # refused
pool.submit(Sizer.size, "a")  # refused
pool.map(Hasher.digest, [3])  # refused
pool.broadcast(Sizer.size, "a")  # refused
movable(pool.workers[0]).submit(Sizer.size, "a")  # refused
wrong: int = pool.workers[0].submit(Hasher.digest, "a").result()  # refused
"""


def test_mypy_holds_the_factory_and_the_calls_to_the_protocol(tmp_path):
    (tmp_path / "use.py").write_text(_TYPED)
    command = ["mypy", "--strict", "--cache-dir", os.devnull, tmp_path / "use.py"]
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True
    )
    refused = {n for n, line in enumerate(_TYPED.split("\n"), 1) if line.endswith("# refused")}
    assert {*map(int, re.findall(r"py:(\d+): error", done.stdout))} == refused, done
