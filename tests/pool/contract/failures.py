"""Workers that die, factories that raise, and values that can't cross."""

import ctypes
import functools
import signal
import sys
import threading

import psutil
import pytest

from mlcompopt.pool import SerializationError, WorkerCrashError, WorkerStartError
from tests.pool import toolbox
from tests.pool.toolbox import NeedsTwoArguments, OnPickling, OnUnpickling, Toolbox
from tests.pool.watching import dead, family, start_ticking, start_waiting
from tests.support import wait_until

DEATHS = {
    "SIGSEGV": toolbox.segfault,
    "SIGKILL": toolbox.get_killed,
    "code 7": toolbox.exit_at_once,
    "code 3": functools.partial(sys.exit, 3),
}
MOMENTS = {
    "running": lambda death: (death,),
    "unpickling": lambda death: (OnUnpickling(death),),
    "pickling": lambda death: (OnPickling, death),
}


def _throw(kind, make_argument):
    raise kind(make_argument())


def _throw_unreadable():
    raise NeedsTwoArguments(1, 2)


def _pointer():
    return ctypes.pointer(ctypes.c_int())


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("death", DEATHS)
def test_a_crash_fails_one_call_and_the_worker_is_replaced(make_pool, tmp_path, death, moment):
    pool = make_pool()
    worker, bystander = pool.workers
    other = start_waiting(bystander, tmp_path / "gate")
    old, replaced = worker.submit(Toolbox.pid).result(), pool.stats().replaced_workers
    call = worker.submit(Toolbox.run, *MOMENTS[moment](DEATHS[death]))
    behind = worker.submit(Toolbox.pid)
    with pytest.raises(WorkerCrashError, match=death):
        call.result()
    assert behind.result() == worker.pid != old
    assert pool.workers[0] is worker and pool.stats().replaced_workers == replaced + 1
    (tmp_path / "gate").touch()
    assert other.result() == "released"


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("how", ["plain", "daemon"])
def test_a_killed_worker_leaves_no_descendant(make_pool, tmp_path, how, paused):
    worker = make_pool().workers[0]
    call = start_ticking(worker, tmp_path / "ticks", how)
    if paused:
        worker.pause()
    doomed = family(worker)
    psutil.Process(worker.pid).kill()
    assert "SIGKILL" in str(call.exception())
    assert dead(doomed)


def test_a_factory_that_raises_gives_its_cause(make_pool):
    with pytest.raises(WorkerStartError, match="Refusal: not today"):
        make_pool(toolbox.refuse)


def test_a_factory_that_crashes_names_the_signal(make_pool):
    with pytest.raises(WorkerStartError, match="SIGSEGV"):
        make_pool(toolbox.segfault)


@pytest.mark.parametrize(
    ("trouble", "cause", "starts"),
    [(toolbox.refuse, "not today", 4), (toolbox.exit_at_once, "keep dying.*code 7", 11)],
)
def test_replacing_a_worker_is_not_tried_for_ever(make_pool, tmp_path, trouble, cause, starts):
    log = tmp_path / "starts"

    def only_once():
        with log.open("a") as file:
            file.write("x")
        return Toolbox() if log.stat().st_size == 1 else trouble()

    pool = make_pool(only_once, 1)
    (worker,) = pool.workers
    assert isinstance(worker.submit(Toolbox.run, toolbox.get_killed).exception(), WorkerCrashError)
    for target in (worker, worker, pool):
        with pytest.raises(WorkerStartError, match=cause):
            target.submit(Toolbox.add).result()
    assert log.stat().st_size == starts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((id, threading.Lock()), r"can't pickle the arguments of run\(\).*_thread.lock"),
        ((id, [_pointer()]), r"can't pickle the arguments.*LP_c_int"),
        ((OnUnpickling(toolbox.refuse),), r"can't unpickle the arguments .*OnUnpickling.*today"),
        ((lambda: {"a": threading.Lock()},), r"can't pickle the result .*_thread.lock"),
        ((_pointer,), r"can't pickle the result .*LP_c_int"),
        ((OnUnpickling, toolbox.refuse), r"can't unpickle the result .*OnUnpickling.*today"),
        ((_throw, KeyError, _pointer), r"can't pickle the exception \(KeyError\).*LP_c_int"),
        ((_throw_unreadable,), r"can't unpickle the exception .*NeedsTwoArguments"),
    ],
)
def test_a_value_that_cannot_cross_fails_its_call(make_pool, arguments, message):
    worker = make_pool().workers[0]
    total = worker.submit(Toolbox.add).result()
    with pytest.raises(SerializationError, match=message) as caught:
        worker.submit(Toolbox.run, *arguments).result()
    if "exception" in message:
        assert "in _throw" in str(caught.value.__cause__)
    assert worker.submit(Toolbox.add).result() == total + 1


@pytest.mark.parametrize("direction", ["argument", "result"])
@pytest.mark.parametrize("action", ["pause", "kill"])
def test_a_worker_stuck_in_a_large_transfer_holds_up_no_other(make_pool, direction, action):
    worker, other = make_pool().workers
    process, length = psutil.Process(worker.submit(Toolbox.pid).result()), 100_000_000
    if direction == "argument":
        process.suspend()  # So that the transfer can't be over before the test acts.
        call = worker.submit(Toolbox.run, len, bytes(length))
    else:

        def stop_halfway():
            def stop(frame, event, function):
                if event == "c_call" and function.__name__ == "send":
                    sends.append(function)
                    if len(sends) == 2:  # The header has gone, and the bulk has not.
                        sys.setprofile(None)
                        signal.raise_signal(signal.SIGSTOP)

            sends = []
            sys.setprofile(stop)
            return bytes(length)

        call = worker.submit(Toolbox.run, stop_halfway)
    wait_until(lambda: process.status() == "stopped")
    worker.pause()
    assert other.submit(Toolbox.echo, 1).result() == 1 and not call.done()
    if action == "kill":
        process.kill()
        assert isinstance(call.exception(), WorkerCrashError)
    else:
        worker.resume()
        assert call.result() == (length if direction == "argument" else bytes(length))
