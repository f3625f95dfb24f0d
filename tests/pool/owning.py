"""A program that owns a pool, for the tests of what happens to that program.

Usage: python -m tests.pool.owning SCENARIO FOLDER [RAY_ADDRESS]
"""

import ctypes
import errno
import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import mlcompopt.pool
from tests.pool import toolbox


class Tool(toolbox.Toolbox):
    """Defined in __main__, which a worker must not run again."""


def make_pool(count=2, timeout=None):
    if len(sys.argv) > 3:
        return mlcompopt.pool.RayWorkerPool(Tool, count, timeout, address=sys.argv[3])
    return mlcompopt.pool.LocalWorkerPool(Tool, count, timeout)


def tell(folder, **facts):
    (folder / "facts.tmp").write_text(json.dumps(facts))
    (folder / "facts.tmp").rename(folder / "facts")


def wait_for(*paths):
    while not all(path.exists() for path in paths):
        time.sleep(0.01)


def busy(folder):
    """One worker runs and one is paused, and the pool is never closed."""
    pool = make_pool()
    scratch = [worker.submit(Tool.run, tempfile.gettempdir).result() for worker in pool.workers]
    for worker, name in zip(pool.workers, "ab", strict=True):
        worker.submit(Tool.tick, str(folder / name), "session")
    wait_for(folder / "a", folder / "b")
    pool.workers[1].pause()
    if os.fork() == 0:  # A copy with all the pool's descriptors must not keep workers alive.
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, signal.SIG_IGN)
        signal.alarm(120)
        wait_for(folder / "end")
        os._exit(0)
    tell(folder, pids=[worker.pid for worker in pool.workers], scratch=scratch)
    wait_for(folder / "end")


def refused(folder):
    """As `busy`, under a seccomp filter that fails every further prctl()."""
    number = {"x86_64": 157, "aarch64": 167}[os.uname().machine]
    load, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(give, 0, 0, fail | errno.EINVAL), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, ctypes.c_ulong(2), program) == 0  # PR_SET_SECCOMP, with a filter
    assert prctl(36, ctypes.c_ulong(1)) == -1  # PR_SET_CHILD_SUBREAPER
    busy(folder)


def suspended(folder):
    with make_pool(timeout=2) as pool:
        pool.workers[1].pause()
        call = pool.submit(Tool.wait_for, str(folder / "gate"))
        wait_for(folder / "gate.waiting")
        tell(folder, pids=[worker.pid for worker in pool.workers])
        while not call.done():
            time.sleep(0.01)
        (folder / "outcome").write_text(repr(call.exception()))
        wait_for(folder / "end")


def hostile(folder):
    """One CPU, SIGCHLD ignored, all signals blocked, and the pool's maker has ended."""
    cpu = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpu])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    made = []
    thread = threading.Thread(target=lambda: made.append(make_pool(1 if sys.argv[3:] else None)))
    thread.start()
    thread.join()
    with made[0] as pool:
        total = pool.submit(Tool.add).result()
        pool.submit(Tool.burn, 1000).cancel()
        tell(
            folder,
            homes=[worker.home_cpu for worker in pool.workers],
            totals=[total, pool.submit(Tool.add).result()],
            failed_child=pool.submit(Tool.run, subprocess.call, ["sh", "-c", "exit 3"]).result(),
            killed_child=pool.submit(Tool.run, subprocess.call, ["sh", "-c", "kill $$"]).result(),
            crash=str(pool.submit(Tool.run, toolbox.segfault).exception()),
            afterwards=pool.submit(Tool.add).result(),
        )


def after_tensorflow(folder):
    import tensorflow as tf

    tf.matmul(tf.ones((64, 64)), tf.ones((64, 64)))
    with make_pool() as pool:
        tell(folder, modules=sorted(pool.submit(Tool.modules).result()))


def profiled(folder):
    with make_pool(1) as pool, mlcompopt.pool.ResourceProfiler() as profiler:
        pool.submit(Tool.burn_in_child, 1.5).result()
        while (usage := profiler.report()["total"]).cpu_seconds - usage.own_cpu_seconds < 1.4:
            time.sleep(0.1)
        tell(folder, cpu=usage.cpu_seconds - usage.own_cpu_seconds, processes=usage.peak_processes)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in (signal.SIGHUP, signal.SIGTSTP):  # nohup and CI runners ignore them.
        signal.signal(signum, signal.SIG_DFL)
    globals()[sys.argv[1]](Path(sys.argv[2]))
