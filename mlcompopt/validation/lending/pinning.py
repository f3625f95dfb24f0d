"""Where pinning pays, and the pinning of the trainer's own process."""

import contextlib
import os
from collections.abc import Collection, Iterator

from mlcompopt.pool import CpuPlan, Worker


def should_pin(plan: CpuPlan | None, workers: Collection[Worker]) -> bool:
    """Decides for the training workers of one node.

    Where they leave CPUs over, other runs may be there, and those in other containers can't be
    seen. Only the kernel can then keep them all apart.
    """
    if plan is None or plan.pin is not None:
        return bool(plan and plan.pin)
    homes = {worker.home_cpu for worker in workers}
    return all(homes.issuperset(worker.machine.cpus) for worker in workers)


def kept_for_trainer(plan: CpuPlan, pinned: bool) -> set[int]:
    """Its own CPUs, and the homes that share their cores or caches if nothing moves."""
    near = set(plan.workers).difference(plan.validation) if pinned else ()
    return {*plan.trainer, *near}


@contextlib.contextmanager
def process_pinned(cpus: Collection[int]) -> Iterator[None]:
    """Pins every thread of this process. Those that start meanwhile are let go at the end too."""
    usual, before = os.sched_getaffinity(0), {}
    try:
        for thread in _threads():
            with contextlib.suppress(OSError):  # It has ended, or the CPUs were taken from us.
                before[thread] = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cpus)
        yield
    finally:
        done: set[int] = set()
        while threads := _threads() - done:  # One that is still pinned may start another.
            done |= threads
            for thread in threads:
                with contextlib.suppress(OSError):
                    if os.sched_getaffinity(thread) == set(cpus):
                        os.sched_setaffinity(thread, before.get(thread, usual))


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))
