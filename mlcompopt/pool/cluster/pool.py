"""A pool of workers on the nodes of a Ray cluster.

    driver                                            each node
    submit() ──▶ Router ─────▶ NodeLink ── orders, files ──▶ Agent ──▶ LocalWorkerPool
    Call ◀─────────┘  ▲         ▲───── answers ────────────┘
                    Fleet: follows the cluster's nodes

Ray places the agents, carries the messages and reports deaths. Pausing, deadlines and the
replacement of workers happen on the node, in the same code as on one machine.
"""

import atexit
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from mlcompopt.pool import job_control, pickling, profiler
from mlcompopt.pool.base_pool import BasePool
from mlcompopt.pool.checks import check_cpus, check_settings
from mlcompopt.pool.cluster.fleet import Fleet
from mlcompopt.pool.cluster.link import WorkerSettings
from mlcompopt.pool.cluster.messages import SetSuspended, detach
from mlcompopt.pool.cluster.runtime import Connection
from mlcompopt.pool.cluster.worker import RemoteWorker
from mlcompopt.pool.errors import NodeLostError
from mlcompopt.pool.protocols import W_co, Worker, WorkerPool
from mlcompopt.pool.topology import usable_cpu_count

_WATCH_SECONDS = 1.0
_CLOSE_SECONDS = 10.0

_log = logging.getLogger(__name__)


class RayWorkerPool(BasePool[W_co]):
    """LocalWorkerPool's counterpart on a cluster. See WorkerPool.

    `address` is HOST:PORT or "auto" to join a cluster, or "local" to start Ray for this process.
    `count` defaults to one worker for each free CPU, now and as nodes join. With `beside`, the
    workers go on the nodes and CPUs of that pool, up to `count` of them, and reserve nothing.
    `start_timeout` is how long to wait for room: at first, and after the last node is lost. By
    default it is 60 s, or 600 s if a node has no CPUs, like the head of an autoscaling cluster.
    `cache_bytes` bounds each node's copies of shared files.
    """

    def __init__(
        self,
        factory: Callable[[], W_co],
        count: int | None = None,
        timeout: float | None = None,
        *,
        address: str = "local",
        beside: WorkerPool | None = None,
        start_timeout: float | None = None,
        cache_bytes: int = 4 << 30,
    ) -> None:
        check_settings(factory, count, timeout)
        if beside is not None and not isinstance(beside, RayWorkerPool):
            raise TypeError("beside must be another RayWorkerPool")
        host: Fleet | None = None if beside is None else beside._fleet
        pickled = detach(pickling.dump(factory, "the factory for a worker").parts)
        recipe = WorkerSettings(pickled, timeout, start_timeout, cache_bytes)
        address = address if host is None else host.connection.address
        connection = Connection.acquire(address, count or usable_cpu_count())
        self._fleet: Fleet = Fleet(connection, recipe, count, host)
        self._router = self._fleet.router
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mlcompopt-fleet", daemon=True)
        try:
            self._fleet.start()
        except BaseException:
            self._shut_down()
            raise
        self._thread.start()
        atexit.register(self.close)
        job_control.join(self)
        profiler.remote_sources.add(self._fleet.usage)

    @property
    def workers(self) -> Sequence[Worker[W_co]]:
        return self._workers()

    def _workers(self) -> tuple[RemoteWorker, ...]:
        return cast(tuple[RemoteWorker, ...], tuple(self._router.workers))

    def pause(self) -> None:
        self._set_paused(True)

    def resume(self) -> None:
        self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        with self._router:
            self._fleet.paused, workers = paused, self._workers()
            for worker in workers:
                worker.set_paused(paused)
        for worker in workers:
            worker.wait_for_node()

    def set_affinity(self, cpus: Iterable[int]) -> None:
        """The CPUs must be allowed on every node."""
        chosen = frozenset(cpus)
        with self._router:
            for worker in self._workers():
                chosen = check_cpus(chosen, worker.machine.cpus)
            self._fleet.cpus = chosen
            receipts = [worker.pin(chosen) for worker in self._workers()]
        for receipt in receipts:
            receipt.wait()

    def files_sent(self) -> dict[str, int]:
        """How many shared files each living node has been sent."""
        sent = dict.fromkeys((link.node.id for link in self._fleet.links), 0)
        for link in self._fleet.links:
            sent[link.node.id] += link.cache.files_sent
        return sent

    def suspend(self) -> None:
        """For Ctrl-Z. A node that is slow to answer doesn't hold up the terminal."""
        deadline = time.monotonic() + 2.0
        for receipt in [link.outbox.request(SetSuspended(True)) for link in self._fleet.links]:
            receipt.wait(max(0.0, deadline - time.monotonic()))

    def wake(self) -> None:
        for link in self._fleet.links:
            link.outbox.post(SetSuspended(False))

    def close(self) -> None:
        if self._router.forked:
            return  # A forked copy of the program is exiting.
        try:
            self._router.cancel_all(close=True)
        finally:
            self._closing.set()
        links = (*self._fleet.links, *self._fleet.ended)
        in_callback = any(link.owns_current_thread() for link in links)
        if not in_callback and threading.current_thread() is not self._thread:
            self._thread.join()
            atexit.unregister(self.close)
        job_control.leave(self)
        profiler.remote_sources.discard(self._fleet.usage)

    def _watch(self) -> None:
        while not self._closing.wait(0.1 if self._fleet.starting else _WATCH_SECONDS):
            try:
                self._fleet.reconcile()
            except Exception:
                _log.exception("Can't follow the cluster's nodes; trying again")
        self._shut_down()

    def _shut_down(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._fleet.connection.release)
            self._fleet.demand.withdraw()
            deadline = time.monotonic() + _CLOSE_SECONDS
            links = self._fleet.links
            for receipt in [link.begin_closing() for link in links]:
                receipt.signed.wait(max(0.0, deadline - time.monotonic()))
            for link in links:
                link.abandon(NodeLostError("the pool is closed"))
            for link in (*links, *self._fleet.ended):
                link.join(_CLOSE_SECONDS)

    def __repr__(self) -> str:
        state = "closed" if self._router.closed else f"of {len(self.workers)}"
        return f"<RayWorkerPool {state} at {self._fleet.connection.address}>"
