"""The one thread of a local pool: it starts processes, reads replies and keeps deadlines."""

import contextlib
import logging
import math
import os
import select
import threading
import time
from collections.abc import Sequence
from typing import Any

from mlcompopt.pool.errors import PoolError, WorkerStartError
from mlcompopt.pool.job_control import now
from mlcompopt.pool.local_worker import LocalWorker
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.message_socket import MessageSocket
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.pickling import Part, describe
from mlcompopt.pool.record import Ending
from mlcompopt.pool.router import Router

_LONGEST_SLEEP_SECONDS = 0.5
# Waking this late means that the whole machine or container was frozen, workers included.
_OVERSLEPT_SECONDS = 1.0
_EXIT_SECONDS = 1.0

_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, factory: Sequence[Part], homes: Sequence[int], timeout: float | None
    ) -> None:
        self.router = Router()
        self.factory = factory
        self.timeout = math.inf if timeout is None else timeout
        self.machine = Machine.here()
        self.workers = tuple(LocalWorker(self, os.uname().nodename, cpu) for cpu in homes)
        self.router.workers.extend(self.workers)
        self.started = threading.Event()
        self.start_failure: PoolError | None = None
        self.thread = threading.Thread(target=self._run, name="mlcompopt-pool", daemon=True)
        self._starting = set(self.workers)
        self._epoll = select.epoll()
        self._watched: dict[int, LocalWorker] = {}
        self._alarm: int | None = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._alarm_lock = threading.RLock()
        self._epoll.register(self._alarm, select.EPOLLIN)
        self._next_check = now()
        self._kill_at = math.inf

    def wake(self) -> None:
        """Has the thread look at pauses, deadlines and closing."""
        with self._alarm_lock:
            if self._alarm is not None:
                os.eventfd_write(self._alarm, 1)

    def suspend(self) -> None:
        trees = [tree for worker in self.workers if (tree := worker.tree) is not None]
        for tree in trees:
            tree.stop()
        for tree in trees:
            tree.wait_until_stopped()

    def watch(self, worker: LocalWorker) -> None:
        assert worker.process is not None
        for descriptor in (worker.process.channel.fileno(), worker.process.report.fileno()):
            self._watched[descriptor] = worker
            self._epoll.register(descriptor, select.EPOLLIN)

    def _unwatch(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None) is not None:
            self._epoll.unregister(descriptor)

    def send(self, worker: LocalWorker, header: Any, parts: Sequence[Part] = ()) -> bool:
        """From any thread, under the lock. What doesn't fit now goes later. False if it's dead."""
        assert worker.process is not None
        channel = worker.process.channel
        try:
            if not channel.send(header, parts):
                self._epoll.modify(channel.fileno(), select.EPOLLIN | select.EPOLLOUT)
        except OSError:
            worker.expect_exit()
            return False
        except BaseException:
            worker.kill()  # After a KeyboardInterrupt here, nobody knows how much was sent.
            raise
        return True

    def on_ready(self, worker: LocalWorker) -> None:
        self._starting.discard(worker)
        if not self._starting:
            self.started.set()

    def on_retired(self, failure: WorkerStartError) -> None:
        if not self.started.is_set():
            self.start_failure = failure
            self.started.set()
        elif self.start_failure is None:
            _log.warning("The pool has lost a worker for good: %s", failure)
        if all(worker.failure for worker in self.workers):
            self.router.fail(failure)

    def _run(self) -> None:
        try:
            # A keeper's parent-death signal follows the spawning thread, so it must be this one.
            with self.router:
                for worker in self.workers:
                    if self.start_failure is None:
                        worker.spawn()
            while self._watched or not self.router.closed:
                self._turn()
        except BaseException as error:
            _log.exception("The pool's thread failed")
            self._abandon(PoolError(f"the pool's thread failed with {describe(error)}"))
        finally:
            self.started.set()
            self._epoll.close()
            with self._alarm_lock:
                alarm, self._alarm = self._alarm, None
                assert alarm is not None
                os.close(alarm)

    def _turn(self) -> None:
        # Read first: replies that came while this thread was held up must beat their deadlines.
        late = now() - self._next_check
        for descriptor, events in self._epoll.poll(max(0.0, -late)):
            worker = self._watched.get(descriptor)
            if worker is None or worker.process is None:
                if descriptor == self._alarm:
                    os.eventfd_read(descriptor)
                    self._next_check = min(self._next_check, now())
            elif descriptor == worker.process.channel.fileno():
                self._on_channel(worker, events)
            else:
                self._on_report(worker)
        if late >= 0:
            self._check(late if late > _OVERSLEPT_SECONDS else 0.0)

    def _on_channel(self, worker: LocalWorker, events: int) -> None:
        assert worker.process is not None
        channel = worker.process.channel
        try:
            if events & select.EPOLLOUT:
                with self.router, contextlib.suppress(ConnectionError):
                    if channel.flush():
                        self._epoll.modify(channel.fileno(), select.EPOLLIN)
        except OSError:
            self._on_hang_up(worker, channel)
        else:
            if events != select.EPOLLOUT:
                while self._read_reply(worker, channel) and channel.buffered:
                    pass

    def _read_reply(self, worker: LocalWorker, channel: MessageSocket) -> bool:
        try:
            message = channel.receive()
        except (EOFError, OSError, MemoryError):
            self._on_hang_up(worker, channel)
            return False
        if message is not None:
            worker.on_reply(Reply(*message[0]), message[1])
        return message is not None

    def _on_hang_up(self, worker: LocalWorker, channel: MessageSocket) -> None:
        with self.router:
            self._unwatch(channel.fileno())
            channel.hang_up()
            worker.expect_exit()

    def _on_report(self, worker: LocalWorker) -> None:
        process = worker.process
        assert process is not None
        alive = process.read_report()
        if not alive and worker.ahead:
            self._on_hang_up(worker, process.channel)
            # It answered some calls before it died, which are not to blame.
            while self._read_reply(worker, process.channel):
                pass
        with self.router:
            if not alive:
                self._unwatch(process.channel.fileno())
                self._unwatch(process.report.fileno())
                worker.on_exit()
            elif worker.tree is None and process.tree is not None:
                worker.on_pid(process.tree)

    def _check(self, overslept: float) -> None:
        with self.router:
            # No call that starts from now on can be due sooner, so submit() need not wake us.
            wait = min(self.timeout, _LONGEST_SLEEP_SECONDS)
            for worker in self.workers:
                worker.apply_pause()
                # So that none waits long behind a slow call, or times out before it has started.
                self.router.take_back(worker)
                wait = min(wait, worker.check_deadline(overslept))
            if self.router.closed:
                self._dismiss_workers()
            self._next_check = now() + wait

    def _dismiss_workers(self) -> None:
        """An idle worker gets a moment to exit by itself, which flushes its files."""
        first_time = self._kill_at == math.inf
        if first_time:
            self._kill_at = time.monotonic() + _EXIT_SECONDS
        for worker in self.workers:
            if first_time and worker.process and worker.ready and worker.record is None:
                worker.set_paused(False)
                worker.process.channel.hang_up()
            elif first_time or time.monotonic() >= self._kill_at:
                worker.kill()

    def _abandon(self, failure: PoolError) -> None:
        """Not meant to happen. If it does, callers get an error and not a hang."""
        with self.router:
            self.start_failure = failure
            self.router.fail(failure)
            for worker in self.workers:
                worker.kill()
                self.router.retire(worker, failure)
                for record in worker.records():
                    self.router.end(record, Ending("unavailable", failure))
                if worker.process is not None:
                    worker.process.release()
                    worker.process = worker.tree = None
