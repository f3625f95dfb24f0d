"""The driver's two threads for one node: one sends orders, the other collects answers."""

import dataclasses
import logging
import sys
import threading
from collections.abc import Sequence

from mlcompopt.pool.cluster.agent import Agent
from mlcompopt.pool.cluster.file_cache import FileCache
from mlcompopt.pool.cluster.messages import (
    Close,
    News,
    Order,
    Payload,
    Refused,
    StartCall,
    Started,
    detach,
)
from mlcompopt.pool.cluster.outbox import Batch, ForgetFiles, Outbox, Receipt, SendCall, StopSending
from mlcompopt.pool.cluster.runtime import Actor, ClusterNode
from mlcompopt.pool.cluster.worker import RemoteWorker
from mlcompopt.pool.errors import NodeLostError, WorkerStartError
from mlcompopt.pool.profiler import Usage
from mlcompopt.pool.router import Router

START_SECONDS = 60.0

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WorkerSettings:
    """What every node of a pool is set up with."""

    factory: Payload
    timeout: float | None
    start_timeout: float | None
    cache_bytes: int


class NodeLink:
    """Makes one actor with `count` workers. `starting` ends with `started` or a `failure`."""

    started: Started

    def __init__(
        self,
        router: Router,
        recipe: WorkerSettings,
        node: ClusterNode,
        count: int,
        reserved_cpus: float,
    ) -> None:
        self.router, self.node = router, node
        self.count, self.reserved_cpus = count, reserved_cpus
        self.starting = True
        self.failure: NodeLostError | WorkerStartError | None = None
        self.workers: list[RemoteWorker] = []
        self.usage = Usage()
        self.cache = FileCache(recipe.cache_bytes)
        self.outbox = Outbox()
        self._recipe = recipe
        self._replaced = 0
        self._closing = False
        self._actor = Actor(Agent, node, reserved_cpus)
        self._sender = threading.Thread(target=self._send, name="mlcompopt-orders", daemon=True)
        self._receiver = threading.Thread(target=self._receive, name="mlcompopt-news", daemon=True)
        self._sender.start()

    def open(self, homes: Sequence[int]) -> None:
        """Makes the handles of a started link."""
        self.workers = [
            RemoteWorker(self.router, self.outbox, self.node, self.started, index, home)
            for index, home in enumerate(homes)
        ]
        self.router.workers.extend(self.workers)
        self._receiver.start()

    def begin_closing(self) -> Receipt:
        self._closing = True
        if self.starting:
            self._actor.kill()
        return self.outbox.request(Close())

    def abandon(self, failure: NodeLostError) -> None:
        """Stops using the node. Killing the actor makes sure that its calls don't also finish."""
        self.outbox.post(StopSending())
        self._actor.kill()
        with self.router:
            if self.failure is None:
                self.failure = failure
                if self.workers and not self._closing:
                    _log.warning("%s. Its work goes to the other nodes.", failure)
                # First, or one of them could be handed the call of another.
                for worker in self.workers:
                    worker.set_paused(True)
                for worker in self.workers:
                    worker.lose(failure)

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in (self._sender, self._receiver)

    def is_alive(self) -> bool:
        return self._sender.is_alive() or self._receiver.is_alive()

    def join(self, timeout: float) -> None:
        for thread in (self._sender, self._receiver):
            if thread.is_alive():
                thread.join(timeout)

    def _start(self) -> None:
        recipe = self._recipe
        path = [each for each in sys.path if isinstance(each, str)]
        arguments = (recipe.factory, self.count, recipe.timeout, path)
        # Only the placement has a deadline. The node's own pool limits the factory.
        self._actor.call("apply", [], timeout=recipe.start_timeout or START_SECONDS)
        started = self._actor.call("start", *arguments)
        if isinstance(started, Refused):
            self.failure = WorkerStartError(
                f"node {self.node.address} is refused: {started.reason}"
            )
            raise NodeLostError(started.reason)
        self.started = started
        self.starting = False

    def _send(self) -> None:
        failure = NodeLostError(f"node {self.node.address} was given up")
        batch: Batch = []
        try:
            self._start()
            while self._deliver(batch := self.outbox.take()):
                batch = []  # So that an idle link keeps no payload alive.
        except NodeLostError as error:
            failure = error
        finally:
            self.outbox.close(batch)
            self.abandon(failure)
            self.starting = False

    def _deliver(self, batch: Batch) -> bool:
        """False if it is time to stop."""
        orders: list[Order] = []
        receipts: dict[int, Receipt] = {}
        for item, receipt in batch:
            match item:
                case StopSending():
                    return False
                case ForgetFiles(worker):
                    orders += self.cache.forget(worker)
                case SendCall(worker, method, request):
                    files = self.cache.provide(worker, request.files, orders)
                    orders.append(StartCall(worker, method, detach(request.parts), files))
                case _:
                    if receipt is not None:
                        receipts[len(orders)] = receipt
                    orders.append(item)
        errors = self._actor.call("apply", orders)
        for position, receipt in receipts.items():
            receipt.error = errors[position]
            receipt.signed.set()
        return True

    def _receive(self) -> None:
        try:
            while not self._closing and self.failure is None:
                self._take(self._actor.call("collect"))
        except NodeLostError as error:
            self.abandon(error)
        except BaseException as error:
            self.abandon(NodeLostError(f"node {self.node.address} was given up: {error!r}"))
            raise

    def _take(self, news: News) -> None:
        with self.router:
            # A walk of the tree can miss a process that is being reaped.
            cpu_seconds = max(self.usage.cpu_seconds, news.usage.cpu_seconds)
            self.usage = news.usage._replace(cpu_seconds=cpu_seconds)
            self.router.replaced_workers += news.replaced_workers - self._replaced
            self._replaced = news.replaced_workers
            for worker, pid in zip(self.workers, news.pids, strict=True):
                worker.pid = pid
        for answer in news.answers:
            self.workers[answer.worker].on_answer(answer)
