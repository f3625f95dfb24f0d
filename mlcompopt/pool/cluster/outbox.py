"""The orders that wait to go to one node."""

import queue
import threading
from typing import NamedTuple

from mlcompopt.pool.cluster.messages import Order
from mlcompopt.pool.pickling import Pickled


class SendCall(NamedTuple):
    """Becomes a StartCall, after the files that the node lacks."""

    worker: int
    method: str
    request: Pickled


class ForgetFiles(NamedTuple):
    """The node failed to store a file of this worker's call."""

    worker: int


class StopSending(NamedTuple):
    """The node is given up."""


Item = Order | SendCall | ForgetFiles | StopSending


class Receipt:
    """Is signed when the node has carried out an order, or is gone."""

    def __init__(self) -> None:
        self.signed = threading.Event()
        self.error: Exception | None = None

    def wait(self, timeout: float | None = None) -> None:
        self.signed.wait(timeout)
        if self.error is not None:
            raise self.error


Batch = list[tuple[Item, Receipt | None]]


class Outbox:
    """Adding takes no lock, so that a signal handler may do it. One thread takes out."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[tuple[Item, Receipt | None]] = queue.SimpleQueue()
        self._closed = False

    def post(self, item: Item) -> None:
        self._items.put((item, None))

    def request(self, order: Order) -> Receipt:
        receipt = Receipt()
        self._items.put((order, receipt))
        if self._closed:
            receipt.signed.set()
        return receipt

    def take(self) -> Batch:
        """All that has gathered, once there is something."""
        return [self._items.get(), *self._drain()]

    def close(self, undelivered: Batch) -> None:
        """No order will be carried out any more, so nobody is left to wait for one."""
        self._closed = True
        for _, receipt in (*undelivered, *self._drain()):
            if receipt is not None:
                receipt.signed.set()

    def _drain(self) -> Batch:
        return [self._items.get() for _ in range(self._items.qsize())]
