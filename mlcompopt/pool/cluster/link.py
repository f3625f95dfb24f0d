"""The driver's two threads for one node: one sends orders, the other collects answers."""

import dataclasses
import logging
import queue
import sys
import threading
from collections.abc import Sequence

from mlcompopt.pool.cluster.agent import Agent, Machine, News, Order, detach
from mlcompopt.pool.cluster.file_cache import FileCache
from mlcompopt.pool.cluster.runtime import Actor, Node
from mlcompopt.pool.cluster.worker import RemoteWorker
from mlcompopt.pool.errors import NodeLostError, WorkerStartError
from mlcompopt.pool.profiler import Usage
from mlcompopt.pool.router import Router

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What every node of a pool is set up with."""

    factory: list[bytes | bytearray]
    timeout: float | None
    start_timeout: float
    cache_bytes: int


class Receipt:
    """Is signed when the node has carried out an order, or is gone."""

    def __init__(self) -> None:
        self.signed = threading.Event()
        self.error: Exception | None = None

    def wait(self, timeout: float | None = None) -> None:
        self.signed.wait(timeout)
        if self.error is not None:
            raise self.error


class Link:
    """Makes one actor with `count` workers. `starting` ends with a `machine` or a `failure`."""

    machine: Machine

    def __init__(
        self, router: Router, recipe: Recipe, node: Node, count: int, reserved_cpus: float
    ) -> None:
        self.router, self.node = router, node
        self.count, self.reserved_cpus = count, reserved_cpus
        self.starting = True
        self.failure: NodeLostError | WorkerStartError | None = None
        self.workers: list[RemoteWorker] = []
        self.usage = Usage()
        self.cache = FileCache(recipe.cache_bytes)
        self._recipe = recipe
        self._pids: list[int] = []
        self._replaced = 0
        self._closing = False
        self._silent = False  # No order will be carried out any more.
        self._outbox: queue.SimpleQueue[tuple[Order, Receipt | None]] = queue.SimpleQueue()
        self._actor = Actor(Agent, node, reserved_cpus)
        self._sender = threading.Thread(target=self._send, name="mlcompopt-orders", daemon=True)
        self._receiver = threading.Thread(target=self._receive, name="mlcompopt-news", daemon=True)
        self._sender.start()

    def open(self, homes: Sequence[int]) -> None:
        """Makes the handles of a started link."""
        self.workers = [
            RemoteWorker(self, index, pid, home)
            for index, (pid, home) in enumerate(zip(self._pids, homes, strict=True))
        ]
        self.router.workers.extend(self.workers)
        self._receiver.start()

    def post(self, *order: object) -> None:
        self._outbox.put((order, None))

    def request(self, *order: object) -> Receipt:
        """Takes no lock, so that a signal handler may call it."""
        receipt = Receipt()
        self._outbox.put((order, receipt))
        if self._silent:
            receipt.signed.set()
        return receipt

    def begin_closing(self) -> Receipt:
        self._closing = True
        if self.starting:
            self._actor.kill()
        return self.request("close")

    def abandon(self, failure: NodeLostError) -> None:
        """Stops using the node. Killing the actor makes sure that its calls don't also finish."""
        self.post("stop")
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
        self._actor.call("apply", [], timeout=recipe.start_timeout)
        started = self._actor.call("start", *arguments)
        if isinstance(started, str):
            self.failure = WorkerStartError(f"node {self.node.address} is refused: {started}")
            raise NodeLostError(started)
        self.machine, self._pids = started
        self.starting = False

    def _send(self) -> None:
        failure = NodeLostError(f"node {self.node.address} was given up")
        batch: list[tuple[Order, Receipt | None]] = []
        try:
            self._start()
            while True:
                batch = [self._outbox.get(), *self._drain()]
                if any(order == ("stop",) for order, _ in batch):
                    break
                self._deliver(batch)
                batch = []
        except NodeLostError as error:
            failure = error
        finally:
            self._silent = True
            for _, receipt in (*batch, *self._drain()):
                if receipt is not None:
                    receipt.signed.set()
            self.abandon(failure)
            self.starting = False

    def _drain(self) -> list[tuple[Order, Receipt | None]]:
        return [self._outbox.get() for _ in range(self._outbox.qsize())]

    def _deliver(self, batch: list[tuple[Order, Receipt | None]]) -> None:
        orders: list[Order] = []
        receipts: dict[int, Receipt] = {}
        for order, receipt in batch:
            if order[0] == "forget":
                orders += self.cache.forget(order[1])
                continue
            if order[0] == "call":
                _, index, method, request = order
                files = self.cache.provide(index, request.files, orders)
                order = ("call", index, method, detach(request.parts), files)
            if receipt is not None:
                receipts[len(orders)] = receipt
            orders.append(order)
        errors = self._actor.call("apply", orders)
        for position, receipt in receipts.items():
            receipt.error = errors[position]
            receipt.signed.set()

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
