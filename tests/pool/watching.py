"""Looks at processes through psutil, which shares no code with the pool's own reader."""

import contextlib
import os
import time

import psutil

from tests.pool.toolbox import Toolbox
from tests.support import wait_until

PATIENCE = 60


def size(path):
    return path.stat().st_size if path.exists() else 0


def start_ticking(worker, path, how="plain"):
    call = worker.submit(Toolbox.tick, str(path), how)
    wait_until(lambda: size(path))
    return call


def start_waiting(worker, path):
    call = worker.submit(Toolbox.wait_for, str(path))
    wait_until(path.with_name(f"{path.name}.waiting").exists)
    return call


def family(worker):
    """The worker and all that it started, orphans included."""
    return psutil.Process(worker.pid).parent().children(recursive=True)


def state(process):
    try:
        return process.status() if process.is_running() else "gone"
    except psutil.NoSuchProcess:
        return "gone"


def dead(processes):
    return all(state(process) in ("gone", "zombie") for process in processes)


def stopped(processes):
    return all(state(process) in ("gone", "zombie", "stopped") for process in processes)


def stands_still(path, seconds=0.1):
    before = size(path)
    time.sleep(seconds)
    return size(path) == before


def moves_on(path):
    before = size(path)
    return wait_until(lambda: size(path) > before, PATIENCE)


def thread_settings(processes):
    """The distinct (CPUs, nice) of all their threads."""
    settings = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                cpus = tuple(sorted(os.sched_getaffinity(thread.id)))
                settings.add((cpus, os.getpriority(os.PRIO_PROCESS, thread.id)))
    return settings
