"""The actor on each node. It relays calls to a LocalWorkerPool and unpickles none of them."""

import contextlib
import functools
import os
import queue
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_never, cast

from mlcompopt.pool import pickling
from mlcompopt.pool.call import Call, CallTiming
from mlcompopt.pool.cluster import messages
from mlcompopt.pool.cluster.janitor import Janitor
from mlcompopt.pool.cluster.messages import Answer, News, Order, Payload, Refused, Started
from mlcompopt.pool.job_control import now
from mlcompopt.pool.local import LocalWorkerPool
from mlcompopt.pool.local_worker import LocalWorker
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.profiler import Usage, tree_usage
from mlcompopt.pool.record import CallRecord

_NEWS_SECONDS = 1.0


def _build(factory: Payload) -> object:
    return pickling.load(factory)()


def _die_with(raylet: int) -> None:
    """Ray's own check takes a dead raylet for alive until it is reaped, which needs an init."""
    while os.getppid() == raylet:
        time.sleep(1)
    os._exit(1)


class Agent:
    """The driver keeps one `apply` and one `collect` in flight, so orders can't overtake."""

    def __init__(self) -> None:
        self._pool: LocalWorkerPool | None = None
        self._workers: Sequence[LocalWorker] = ()
        self._calls: dict[int, Call[Any]] = {}
        self._answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._paused: set[int] = set()
        self._suspended = False
        self._failed_stores: dict[str, OSError] = {}
        self._usage = Usage()
        self._measured_at = self._cpu_seconds_at_start = 0.0
        self._folder = Path(tempfile.gettempdir(), f"mlcompopt-node-{os.urandom(6).hex()}")
        self._janitor = Janitor(str(self._folder))
        threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
        self._folder.mkdir(0o700)

    def start(
        self, factory: Payload, count: int, timeout: float | None, path: list[str]
    ) -> Started | Refused:
        sys.path.extend(each for each in path if each not in sys.path and os.path.exists(each))
        try:
            self._pool = LocalWorkerPool(functools.partial(_build, factory), count, timeout)
        except Exception as error:
            return Refused(str(error))
        self._workers = cast(Sequence[LocalWorker], self._pool.workers)
        self._cpu_seconds_at_start = tree_usage().cpu_seconds
        return Started(Machine.here(), os.getpid(), [worker.pid for worker in self._workers])

    def apply(self, orders: Sequence[Order]) -> list[Exception | None]:
        errors: list[Exception | None] = []
        for order in orders:
            try:
                self._carry_out(order)
                errors.append(None)
            except (OSError, ValueError) as error:
                errors.append(error)
        for worker in self._workers:
            if worker.paused:
                worker.wait_until_stopped()
        return errors

    def collect(self) -> News:
        """Waits briefly for calls to end."""
        answers = []
        with contextlib.suppress(queue.Empty):
            answers.append(self._answers.get(timeout=_NEWS_SECONDS))
            while not self._answers.empty():
                answers.append(self._answers.get())
        if time.monotonic() - self._measured_at >= _NEWS_SECONDS:
            usage, self._measured_at = tree_usage(), time.monotonic()
            self._usage = usage._replace(cpu_seconds=usage.cpu_seconds - self._cpu_seconds_at_start)
        return News(
            [answer for answer in answers if answer is not None],
            [worker.pid for worker in self._workers],
            self._workers[0].router.replaced_workers,
            self._usage,
        )

    def _carry_out(self, order: Order) -> None:
        match order:
            case messages.StartCall():
                self._call(order)
            case messages.CancelCall(index):
                if (call := self._calls.get(index)) is not None:
                    call.cancel()
            case messages.SetPaused(index, paused):
                (self._paused.add if paused else self._paused.discard)(index)
                self._apply_pause(index)
            case messages.SetSuspended(suspended):
                self._suspended = suspended
                for index in range(len(self._workers)):
                    self._apply_pause(index)
            case messages.SetAffinity(index, cpus):
                self._workers[index].set_affinity(cpus)
            case messages.SetNice(index, nice):
                self._workers[index].set_nice(nice)
            case messages.StoreFile(name, content):
                self._store(name, content)
            case messages.DropFile(name):
                self._failed_stores.pop(name, None)
                shutil.rmtree((self._folder / name).parent, ignore_errors=True)
            case messages.Close():
                self._close()
            case _:
                assert_never(order)

    def _call(self, order: messages.StartCall) -> None:
        index, method, parts, files = order
        worker = self._workers[index]
        for name in files.values():
            if error := self._failed_stores.get(name):
                self._answers.put(Answer(index, CallTiming(), error=error))
                return
        record = CallRecord(method, worker.router, now())
        record.request, record.relayed = pickling.Pickled(parts, (), 0.0), True
        record.copies = {origin: str(self._folder / name) for origin, name in files.items()}
        self._calls[index] = record.call
        record.call.add_done_callback(functools.partial(self._on_done, index))
        worker.router.enqueue(record, worker)

    def _on_done(self, index: int, call: Call[Any]) -> None:
        del self._calls[index]
        if call.cancelled():
            self._answers.put(Answer(index, call.timing))
        elif (error := call.exception()) is not None:
            self._answers.put(Answer(index, call.timing, error=error))
        else:
            reply, parts = call.result()
            self._answers.put(Answer(index, call.timing, reply, messages.detach(parts)))

    def _apply_pause(self, index: int) -> None:
        with self._workers[index].router:
            self._workers[index].set_paused(index in self._paused or self._suspended)

    def _store(self, name: str, content: bytes) -> None:
        try:
            (self._folder / name).parent.mkdir()
            (self._folder / name).write_bytes(content)
        except OSError as error:
            self._failed_stores[name] = error

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._janitor.finish()
        self._answers.put(None)
