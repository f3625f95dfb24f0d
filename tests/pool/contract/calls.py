"""Results, state, cancellation, timing and payloads."""

import concurrent.futures
import dataclasses
import functools
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings

import numpy as np
import psutil
import pytest

from mlcompopt.pool import (
    CallTimeoutError,
    PoolClosedError,
    PoolError,
    ResourceProfiler,
    SharedFile,
)
from tests.pool.toolbox import Refusal, Toolbox, Unprintable, refuse
from tests.pool.watching import PATIENCE, dead, family, size, start_ticking, start_waiting
from tests.support import wait_until

WAYS_TO_START_A_CHILD = ["plain", "managed", "session", "daemon"]


def test_a_forked_copy_is_refused_and_disturbs_nothing(make_pool, tmp_path):
    pool = make_pool()
    worker, busy = pool.workers
    waiting = start_waiting(busy, tmp_path / "gate")
    uses = [
        lambda: pool.submit(Toolbox.echo, "the child's"),
        lambda: worker.submit(Toolbox.echo, "the child's"),
        lambda: worker.set_affinity([worker.home_cpu]),
        lambda: worker.set_nice(19),
        *(pool.pause, pool.resume, pool.cancel_all, pool.stats, worker.pause),
        *(waiting.cancel, waiting.result, waiting.exception),
    ]
    with warnings.catch_warnings(action="ignore"):  # Of a fork with threads.
        child = os.fork()
    if child == 0:
        try:
            for use in uses:
                with pytest.raises(PoolError, match="after a fork"):
                    use()
            pool.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert [pool.submit(Toolbox.echo, each).result() for each in "abc"] == ["a", "b", "c"]
    (tmp_path / "gate").touch()
    assert waiting.result() == "released"


def test_map_keeps_the_order_and_an_error_cancels_the_rest(make_pool):
    pool = make_pool()
    assert list(pool.map(Toolbox.echo, range(50))) == list(range(50))
    before = pool.stats().total.outcomes["cancelled"]
    endless = signal.pause
    with pytest.raises(Refusal):
        list(pool.map(Toolbox.run, [refuse, endless, endless, endless]))
    assert pool.stats().total.outcomes["cancelled"] == before + 3


def test_a_broadcast_reaches_each_worker_once(make_pool):
    pool = make_pool()
    pids = [call.result() for call in pool.broadcast(Toolbox.pid)]
    assert pids == [worker.pid for worker in pool.workers] and len({*pids}) == 2
    before = [call.result() for call in pool.broadcast(Toolbox.add, 0)]
    after = [call.result() for call in pool.broadcast(Toolbox.add, amount=3)]
    assert after == [total + 3 for total in before]


def test_each_worker_keeps_its_own_state_and_order(make_pool):
    first, second = make_pool().workers
    bases = [worker.submit(Toolbox.add, 0).result() for worker in (first, second)]
    calls = [first.submit(Toolbox.add, amount=2) for _ in range(20)]
    assert [call.result() - bases[0] for call in calls] == list(range(2, 42, 2))
    assert second.submit(Toolbox.add, 0).result() == bases[1]
    assert first.submit(Toolbox.pid).result() == first.pid != second.pid


def test_a_factory_and_its_results_need_not_be_importable(make_pool):
    @dataclasses.dataclass
    class Greeting:
        text: str

    class Greeter:
        def __init__(self, word):
            self.word = word

        def greet(self, name):
            return Greeting(f"{self.word} {name}")

    pool = make_pool(functools.partial(Greeter, "hello"), 1)
    assert pool.submit(Greeter.greet, "you").result() == Greeting("hello you")
    assert isinstance(pool.submit(Toolbox.add).exception(), AttributeError)
    with pytest.raises(TypeError, match="takes a method"):
        pool.submit("greet", "you")


def test_an_exception_keeps_its_type_and_brings_its_traceback(make_pool):
    error = make_pool().submit(Toolbox.run, refuse).exception()
    assert type(error) is Refusal and error.args == ("not today",)
    assert "in refuse" in str(error.__cause__)


@pytest.mark.parametrize("how", WAYS_TO_START_A_CHILD)
def test_cancelling_kills_the_descendants_of_that_call_only(make_pool, tmp_path, how):
    worker, bystander = make_pool().workers
    total, pid = worker.submit(Toolbox.add).result(), worker.pid
    worker.submit(Toolbox.start_server).result()
    spared = family(worker)
    other = start_waiting(bystander, tmp_path / "gate")
    call = start_ticking(worker, tmp_path / "ticks", how)
    doomed = set(family(worker)) - set(spared)
    assert doomed and call.running()
    assert call.cancel() and call.cancelled() and call.cancel() and not call.running()
    assert concurrent.futures.wait([call], PATIENCE).done == {call}
    assert worker.submit(Toolbox.add).result() == total + 1
    assert dead(doomed) and set(family(worker)) == set(spared)
    assert worker.submit(Toolbox.stop_server).result() and worker.pid == pid
    (tmp_path / "gate").touch()
    assert other.result() == "released" and not other.cancel()


def test_a_timeout_kills_descendants_and_keeps_the_worker(make_pool, tmp_path):
    (worker,) = make_pool(count=1, timeout=1).workers
    total = worker.submit(Toolbox.add).result()
    call = worker.submit(Toolbox.tick, str(tmp_path / "ticks"), "session")
    with pytest.raises(CallTimeoutError, match=r"tick\(\) timed out after 1 s"):
        call.result()
    assert call.timing.running_seconds >= 1
    assert worker.submit(Toolbox.add).result() == total + 1
    assert len(family(worker)) == 1


def test_a_worker_that_will_not_unwind_is_replaced(make_pool, tmp_path):
    worker = make_pool().workers[0]
    call = worker.submit(Toolbox.ignore_cancellation, str(tmp_path / "ticks"))
    wait_until(lambda: size(tmp_path / "ticks"))
    before = family(worker)
    assert call.cancel()
    assert worker.submit(Toolbox.add).result() == 1
    assert dead(before)


def test_a_cancellation_never_hits_the_next_call(make_pool):
    worker = make_pool().workers[0]
    pid = worker.pid
    for index in range(100):
        first = worker.submit(Toolbox.burn, 1000 if index % 4 == 0 else 0)
        second = worker.submit(Toolbox.echo, index)
        first.cancel()
        assert second.result(PATIENCE) == index
    assert worker.submit(Toolbox.pid).result() == pid


def test_cancel_all_leaves_the_pool_usable(make_pool, tmp_path):
    pool = make_pool()
    calls = [pool.submit(Toolbox.wait_for, str(tmp_path / "gate")) for _ in range(6)]
    calls.append(pool.workers[0].submit(Toolbox.add))
    assert (pool.stats().running, pool.stats().queued) == (2, 5)
    pool.cancel_all()
    assert all(call.cancelled() for call in calls)
    assert pool.submit(Toolbox.echo, 1).result() == 1


def test_a_callback_may_use_the_pool_and_even_close_it(make_pool, tmp_path):
    pool = make_pool(fresh=True)
    first, second = pool.workers
    seen = queue.SimpleQueue()

    def steer(call):
        second.pause()
        second.set_affinity([second.home_cpu])
        second.resume()
        seen.put((call.timing.running_seconds > 0, second.submit(Toolbox.echo, 2)))

    def close(_):
        pool.close()
        seen.put("closed")

    call = start_waiting(first, tmp_path / "gate")
    call.add_done_callback(lambda _: refuse())
    call.add_done_callback(steer)
    (tmp_path / "gate").touch()
    timed, follower = seen.get(timeout=PATIENCE)
    assert timed and follower.result() == 2
    start_waiting(first, tmp_path / "end").add_done_callback(close)
    (tmp_path / "end").touch()
    assert seen.get(timeout=PATIENCE) == "closed"
    with pytest.raises(PoolClosedError):
        pool.submit(Toolbox.add)


def test_many_threads_may_submit(make_pool):
    pool = make_pool()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda value: pool.submit(Toolbox.echo, value).result(), range(200))
        assert list(results) == list(range(200))


def test_timing_counts_children_and_bytes(make_pool):
    pool = make_pool()
    busy = pool.workers[0].submit(Toolbox.burn_in_child, 0.2)
    echo = pool.workers[0].submit(Toolbox.echo, bytes(50_000))
    echo.result()
    assert 0.19 <= busy.timing.cpu_seconds <= busy.timing.running_seconds + 0.05
    assert echo.timing.cpu_seconds < 0.19 <= echo.timing.queued_seconds
    assert echo.timing.paused_seconds == 0
    for direction in ("argument", "result"):
        assert 50_000 < getattr(echo.timing, f"{direction}_bytes") < 50_200
        assert getattr(echo.timing, f"{direction}_pickle_seconds") > 0
        assert getattr(echo.timing, f"{direction}_unpickle_seconds") > 0


def test_stats_and_a_running_profiler_can_be_sent_to_a_worker(make_pool):
    pool = make_pool()
    before = pool.stats().total.outcomes
    with ResourceProfiler() as profiler, profiler.phase("work"):
        pool.submit(Toolbox.run, refuse).exception()
        pool.submit(Toolbox.echo, threading.Lock()).exception()
        pool.submit(Toolbox.add).result()
        stats = pool.stats()
        stats_copy, profiler_copy = pool.submit(Toolbox.echo, (stats, profiler)).result()
    assert stats_copy == stats == pickle.loads(pickle.dumps(stats))
    assert profiler_copy.report()["work"].entries == 1
    counts = json.loads(json.dumps(dataclasses.asdict(stats)))["total"]["outcomes"]
    changes = {name: count - before[name] for name, count in counts.items() if count > before[name]}
    assert changes == {"ok": 1, "error": 1, "serialization": 1}
    assert stats.methods["add"].running_seconds.p50 > 0


def test_no_payload_is_ever_formatted(make_pool, caplog):
    caplog.set_level("DEBUG")
    pool = make_pool()
    good = pool.submit(Toolbox.echo, Unprintable())
    bad = pool.submit(Toolbox.echo, [Unprintable(), threading.Lock()])
    assert type(good.result()) is Unprintable and "lock" in str(bad.exception())
    assert "Unprintable" not in repr([pool, pool.workers, pool.stats()])


def test_arrays_come_back_equal_and_writable(make_pool):
    large = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    arrays = [large, large.T, large[::2, ::3], large[0, :5], large[:0]]
    for sent, back in zip(arrays, make_pool().submit(Toolbox.echo, arrays).result(), strict=True):
        assert np.array_equal(sent, back) and back.flags.writeable


def test_a_child_may_flood_its_stderr(make_pool):
    def flood():
        command = ["sh", "-c", "head -c 10000000 /dev/zero >&2"]
        return len(subprocess.run(command, capture_output=True).stderr)

    assert make_pool().submit(Toolbox.run, flood).result() == 10_000_000


def test_shared_files_are_readable_and_a_missing_one_fails_its_call_only(make_pool, tmp_path):
    pool, path = make_pool(), tmp_path / "a b.bc"
    for content in (b"first", b"the second"):
        path.write_bytes(content)
        missing = pool.submit(Toolbox.read, {"files": [SharedFile(tmp_path / "missing")]})
        seen_at, seen = pool.submit(Toolbox.read, {"files": [SharedFile(path)]}).result()
        assert seen == content and os.path.basename(seen_at) == "a b.bc"
        assert isinstance(missing.exception(), FileNotFoundError)


def test_a_worker_is_light_and_has_a_private_tmpdir(make_pool):
    def look():
        return tempfile.mkstemp()[1], os.environ["OMP_NUM_THREADS"], sys.stdin.read()

    pool = make_pool(fresh=True)
    assert not {"numpy", "ray", "tensorflow", "gin"} & pool.submit(Toolbox.modules).result()
    files, threads, typed = zip(
        *(worker.submit(Toolbox.run, look).result() for worker in pool.workers), strict=True
    )
    assert len({os.path.dirname(file) for file in files}) == 2
    assert threads == ("1", "1") and typed == ("", "")
    psutil.Process(pool.workers[0].pid).kill()
    wait_until(lambda: not os.path.exists(files[0]))
    pool.close()
    assert not os.path.exists(os.path.dirname(files[1]))
