"""Pausing, pinning and priorities."""

import concurrent.futures
import os
import time

import psutil
import pytest

from mlcompopt.pool import CallTimeoutError, WorkerCrashError
from tests.pool.toolbox import Toolbox
from tests.pool.watching import (
    PATIENCE,
    dead,
    family,
    moves_on,
    size,
    stands_still,
    start_ticking,
    start_waiting,
    stopped,
    thread_settings,
)
from tests.support import wait_until


def test_nothing_moves_after_a_pause_however_fast_children_are_spawned(make_pool, tmp_path):
    pool, ticks = make_pool(), tmp_path / "ticks"
    calls = [pool.submit(Toolbox.spawn_rapidly, str(ticks)) for _ in pool.workers]
    moves_on(ticks)
    for round_ in range(200):
        pool.pause()
        assert stands_still(ticks, 0.003)
        if round_ % 5 == 0:
            assert all(stopped(family(worker)) for worker in pool.workers)
        pool.resume()
        time.sleep(round_ % 4 / 1000)
    assert moves_on(ticks) and not any(call.done() for call in calls)


@pytest.mark.parametrize("how", ["plain", "session", "daemon"])
def test_one_worker_pauses_with_its_descendants(make_pool, tmp_path, how):
    worker, other = make_pool().workers
    start_ticking(worker, tmp_path / "ticks", how)
    worker.pause()
    assert stopped(family(worker)) and stands_still(tmp_path / "ticks")
    assert other.submit(Toolbox.echo, 1).result() == 1
    worker.resume()
    assert moves_on(tmp_path / "ticks")


def test_a_pause_does_not_count_towards_the_timeout(make_pool, tmp_path):
    pool = make_pool(count=1, timeout=1)
    call = start_waiting(pool, tmp_path / "gate")
    pool.pause()
    (tmp_path / "gate").touch()
    time.sleep(1.3)
    assert not call.done()
    pool.resume()
    assert call.result() == "released"
    assert call.timing.paused_seconds >= 1.3 and call.timing.running_seconds < 1
    assert isinstance(pool.submit(Toolbox.burn, 1000).exception(), CallTimeoutError)


def test_everything_works_while_paused(make_pool, tmp_path):
    pool = make_pool(fresh=True)
    first, second = pool.workers
    cancelled = start_ticking(first, tmp_path / "first")
    running = start_ticking(second, tmp_path / "second", "session")
    pool.pause()
    everyone = family(first) + family(second)
    children = [process for process in family(first) if process.pid != first.pid]
    queued = pool.submit(Toolbox.echo, bytes(5 << 20))
    pool.set_affinity([first.home_cpu])
    assert cancelled.cancel()
    wait_until(lambda: dead(children))
    stats = pool.stats()
    assert (stats.paused_workers, stats.queued, stats.running) == (2, 1, 1)
    assert stopped(everyone)
    pool.close()
    assert queued.cancelled() and running.cancelled() and dead(everyone)
    pool.close()
    pool.pause()
    pool.resume()


def test_a_paused_worker_is_passed_over(make_pool):
    pool = make_pool()
    paused, free = pool.workers
    paused.pause()
    own = paused.submit(Toolbox.pid)
    assert {pool.submit(Toolbox.pid).result() for _ in range(5)} == {free.pid}
    assert not own.done()
    paused.resume()
    assert own.result() == paused.pid


def test_the_last_pause_or_resume_decides(make_pool, tmp_path):
    pool = make_pool()
    worker = pool.workers[0]
    start_ticking(worker, tmp_path / "ticks", "session")
    actions = [pool.pause, worker.resume, worker.pause, pool.pause, pool.resume, pool.resume] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda action: action(), actions, timeout=PATIENCE))
    pool.pause()
    pool.pause()
    assert stopped(family(worker))
    pool.resume()
    assert moves_on(tmp_path / "ticks")
    pool.resume()
    pool.pause()
    assert stopped(family(worker))


def test_every_thread_moves_and_a_replacement_inherits_everything(make_pool, tmp_path):
    (worker,) = make_pool(count=1, fresh=True).workers
    call = worker.submit(Toolbox.tick_in_threads, str(tmp_path / "ready"))
    wait_until(lambda: size(tmp_path / "ready"))
    assert [process.num_threads() for process in family(worker)] == [2, 2]
    worker.set_nice(19)
    for cpu in sorted(os.sched_getaffinity(0))[:2]:
        worker.set_affinity([cpu])
        assert thread_settings(family(worker)) == {((cpu,), 19)}
    worker.pause()
    old = worker.pid
    psutil.Process(old).kill()
    assert isinstance(call.exception(), WorkerCrashError)
    wait_until(lambda: worker.pid != old)
    assert stopped(family(worker))
    assert thread_settings(family(worker)) == {((cpu,), 19)}


def test_bad_settings_are_refused(make_pool):
    pool = make_pool()
    outside = max(os.sched_getaffinity(0)) + 1
    for target in (pool, pool.workers[0]):
        with pytest.raises(ValueError, match=rf"\[{outside}\] are outside the affinity mask"):
            target.set_affinity([outside])
        with pytest.raises(ValueError, match="at least one CPU"):
            target.set_affinity([])
    with pytest.raises(ValueError, match="between -20 and 19"):
        pool.workers[0].set_nice(20)
    for settings in ({"count": 0}, {"timeout": 0}, {"timeout": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            make_pool(**settings)
