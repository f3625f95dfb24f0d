"""The actor on each node. It relays calls to a LocalWorkerPool and unpickles none of them."""

import contextlib
import functools
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from mlcompopt.pool import pickling
from mlcompopt.pool.call import Call, CallTiming
from mlcompopt.pool.job_control import now
from mlcompopt.pool.local import LocalWorkerPool
from mlcompopt.pool.local_worker import LocalWorker
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.profiler import Usage, tree_usage
from mlcompopt.pool.record import CallRecord
from mlcompopt.pool.topology import cpu_order

Order = tuple[Any, ...]
"""The name of one of the agent's order methods, and its arguments."""

_NEWS_SECONDS = 0.5
# Removes the node's folder when the actor ends, which is usually by SIGKILL.
_JANITOR = "import os, shutil, sys; os.read(0, 1); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class Machine(NamedTuple):
    """Nodes in containers on one machine have the same `boot_id`, and may share CPUs."""

    boot_id: str
    cpus: tuple[int, ...]
    agent_pid: int


class Answer(NamedTuple):
    """The end of a worker's call: its reply, or a PoolError, or neither if it was cancelled."""

    worker: int
    timing: CallTiming
    reply: Reply | None = None
    parts: Sequence[bytes | bytearray] = ()
    error: BaseException | None = None


class News(NamedTuple):
    answers: list[Answer]
    pids: list[int]
    replaced_workers: int
    usage: Usage


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def detach(parts: Sequence[pickling.Part]) -> list[bytes | bytearray]:
    """Copies for Ray to carry. An array made from a bytearray is writable, as the original was."""
    return [*map(bytes, parts[:1]), *map(bytearray, parts[1:])]


def _build(factory: Sequence[bytes | bytearray]) -> object:
    return pickling.load(factory)()


class Agent:
    """The driver keeps one `apply` and one `collect` in flight, so orders can't overtake."""

    def __init__(self) -> None:
        self._pool: LocalWorkerPool | None = None
        self._workers: Sequence[LocalWorker] = ()
        self._calls: dict[int, Call[Any]] = {}
        self._answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._paused: set[int] = set()
        self._held = False
        self._failed_stores: dict[str, OSError] = {}
        self._usage = Usage()
        self._measured_at = self._cpu_seconds_at_start = 0.0
        self._folder = Path(tempfile.gettempdir(), f"mlcompopt-node-{os.urandom(6).hex()}")
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, self._folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._folder.mkdir(0o700)

    def start(
        self, factory: list[bytes | bytearray], count: int, timeout: float | None, path: list[str]
    ) -> tuple[Machine, list[int]] | str:
        """Returns the workers' ids, or why there are none."""
        sys.path.extend(each for each in path if each not in sys.path and os.path.exists(each))
        try:
            self._pool = LocalWorkerPool(functools.partial(_build, factory), count, timeout)
        except Exception as error:
            return str(error)
        self._workers = cast(Sequence[LocalWorker], self._pool.workers)
        self._cpu_seconds_at_start = tree_usage().cpu_seconds
        return Machine(boot_id(), cpu_order(), os.getpid()), [w.pid for w in self._workers]

    def apply(self, orders: Sequence[Order]) -> list[Exception | None]:
        errors: list[Exception | None] = []
        for name, *arguments in orders:
            try:
                getattr(self, f"_{name}")(*arguments)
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

    def _call(
        self, index: int, method: str, parts: list[bytes | bytearray], files: Mapping[str, str]
    ) -> None:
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
            self._answers.put(Answer(index, call.timing, reply, detach(parts)))

    def _cancel(self, index: int) -> None:
        if (call := self._calls.get(index)) is not None:
            call.cancel()

    def _pause(self, index: int, paused: bool) -> None:
        (self._paused.add if paused else self._paused.discard)(index)
        with self._workers[index].router:
            self._workers[index].set_paused(paused or self._held)

    def _hold(self, held: bool) -> None:
        """Ctrl-Z in the driver, or the end of it."""
        self._held = held
        for index in range(len(self._workers)):
            self._pause(index, index in self._paused)

    def _pin(self, index: int, cpus: Sequence[int]) -> None:
        self._workers[index].set_affinity(cpus)

    def _nice(self, index: int, nice: int) -> None:
        self._workers[index].set_nice(nice)

    def _store(self, name: str, content: bytes) -> None:
        try:
            (self._folder / name).parent.mkdir()
            (self._folder / name).write_bytes(content)
        except OSError as error:
            self._failed_stores[name] = error

    def _drop(self, name: str) -> None:
        self._failed_stores.pop(name, None)
        shutil.rmtree((self._folder / name).parent, ignore_errors=True)

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._janitor.communicate()
        self._answers.put(None)
