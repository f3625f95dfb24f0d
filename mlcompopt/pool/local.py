"""A pool of worker processes on this machine.

    submit() ──▶ Router ─────▶ private socket ──▶ worker ──▶ its children
                  │    ▲                            │ ▲
    Call ◀────────┘    └── Supervisor ◀── reply ────┘ └─ pause, pin, kill (ProcessTree)
                            thread  ◀── exit code ── keeper, the worker's parent

The submitting thread writes to a free worker itself, and pausing signals the processes directly.
Neither waits for the supervisor's thread, so both work from a done-callback.
"""

import atexit
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Sequence

from mlcompopt.pool import job_control, pickling
from mlcompopt.pool.base_pool import BasePool
from mlcompopt.pool.checks import check_cpus, check_settings
from mlcompopt.pool.protocols import W_co, Worker
from mlcompopt.pool.supervisor import Supervisor
from mlcompopt.pool.topology import cpu_order, usable_cpu_count


class LocalWorkerPool(BasePool[W_co]):
    """Runs `count` objects that `factory` makes, each in a process of its own. See WorkerPool.

    `LocalWorkerPool[SomeProtocol]` has a type checker hold the factory and all calls to that.
    `count` defaults to the number of usable CPUs. `timeout` limits each call's running seconds.
    `cpus` replaces `cpu_order()` as the source of the workers' homes.
    The constructor returns when every worker is ready, or raises WorkerStartError.
    """

    def __init__(
        self,
        factory: Callable[[], W_co],
        count: int | None = None,
        timeout: float | None = None,
        *,
        cpus: Sequence[int] | None = None,
    ) -> None:
        check_settings(factory, count, timeout)
        order = cpu_order() if cpus is None else cpus
        usable = usable_cpu_count(check_cpus(order, os.sched_getaffinity(0)))
        homes = list(itertools.islice(itertools.cycle(order), count or usable))
        parts = pickling.dump(factory, "the factory for a worker").parts
        self._supervisor = Supervisor([bytes(part) for part in parts], homes, timeout)
        self._router = self._supervisor.router
        self._supervisor.thread.start()
        try:
            atexit.register(self.close)
            job_control.join(self._supervisor)
            self._supervisor.started.wait()
            if self._supervisor.start_failure is not None:
                raise self._supervisor.start_failure
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> Sequence[Worker[W_co]]:
        return tuple(worker for worker in self._supervisor.workers if worker.failure is None)

    def pause(self) -> None:
        with self._router:
            for worker in self._supervisor.workers:
                worker.set_paused(True)
        for worker in self._supervisor.workers:
            worker.wait_until_stopped()

    def resume(self) -> None:
        with self._router:
            for worker in self._supervisor.workers:
                worker.set_paused(False)

    def set_affinity(self, cpus: Iterable[int]) -> None:
        chosen = check_cpus(cpus, self._supervisor.machine.cpus)
        for worker in self.workers:
            worker.set_affinity(chosen)

    def close(self) -> None:
        if self._router.forked:
            return  # A forked copy of the program is exiting.
        try:
            self._router.cancel_all(close=True)
        finally:
            self._supervisor.wake()
        if threading.current_thread() is not self._supervisor.thread:
            self._supervisor.thread.join()
        job_control.leave(self._supervisor)
        atexit.unregister(self.close)

    def __repr__(self) -> str:
        state = "closed" if self._router.closed else f"of {len(self.workers)}"
        return f"<LocalWorkerPool {state}>"
