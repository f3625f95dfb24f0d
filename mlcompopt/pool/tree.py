"""Stops, continues, pins and kills a worker with everything that it started.

A worker leads a process group, so one signal reaches nearly all of it at once. Walking the tree
confirms that, and catches descendants that left the group. Orphans pass to the worker's keeper.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from mlcompopt.pool import procfs

_AT_REST = "TtZX"
# A thread this long in the kernel (a hung mount, say) will stop before it runs its own code again.
_STOP_PATIENCE_SECONDS = 5.0


def send(pid: int, signum: int) -> None:
    """Signals a process, or a group if `pid` is negative, unless it is gone or out of reach."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def kill_families(roots: Iterable[int]) -> None:
    for pid in procfs.family(roots):
        send(pid, signal.SIGKILL)


def offspring(worker: int, keeper: int) -> list[int]:
    """The roots of all that a worker started: its children, and the orphans among the rest."""
    return procfs.children(worker) + _orphans(worker, keeper)


def _orphans(worker: int, keeper: int) -> list[int]:
    return [pid for pid in procfs.children(keeper, [keeper]) if pid != worker]


class ProcessTree:
    """One worker process and its descendants, seen from the pool. Safe across threads."""

    def __init__(self, worker: int, keeper: int) -> None:
        self.pid = worker
        self._keeper = keeper
        self.lock = threading.RLock()  # Reentrant for the handler of Ctrl-Z.
        self._stopped = False
        self._confirmed = False
        self._gone = False
        self._strays: set[int] = set()

    def stop(self) -> None:
        """Begins to stop the tree; `wait_until_stopped` finishes that."""
        with self.lock:
            if not self._stopped and not self._gone:
                self._stopped, self._confirmed = True, False
                send(-self.pid, signal.SIGSTOP)

    def wait_until_stopped(self) -> None:
        """Returns early if another thread resumes the tree meanwhile."""
        give_up = time.monotonic() + _STOP_PATIENCE_SECONDS
        delay = 2e-5
        while True:
            with self.lock:
                if self._gone or not self._stopped or self._confirmed:
                    return
                # Orphans are listed last, so that one whose parent exits just now isn't missed.
                self._confirmed = self._halt([self.pid]) and self._halt(
                    _orphans(self.pid, self._keeper)
                )
                if self._confirmed:
                    return
                if time.monotonic() > give_up:
                    for pid in self._members():  # Some may have been let go to reach their exec.
                        self._strays.add(pid)
                        send(pid, signal.SIGSTOP)
                    return
            time.sleep(delay)
            delay = min(delay * 1.5, 0.005)

    def _halt(self, pids: Iterable[int], parent_blocked: bool = False) -> bool:
        """Signals whoever still runs in these families. True if nobody did."""
        halted = True
        for pid in pids:
            found = procfs.status(pid, pid)
            if found is None:
                continue
            if parent_blocked and found.before_exec:
                # After vfork the parent can't stop until its child has called exec.
                send(pid, signal.SIGCONT)
                halted = False
                continue
            threads, states = [pid], [found.state]
            if found.threads > 1:
                threads = procfs.threads(pid)
                states = [each.state for tid in threads if (each := procfs.status(pid, tid))]
            if found.group != self.pid:
                self._strays.add(pid)
            if any(state not in _AT_REST for state in states):
                send(pid, signal.SIGSTOP)
                halted = False
            # Read after the states: the list of a stopped process is complete.
            halted &= self._halt(procfs.children(pid, threads), "D" in states)
        return halted

    def resume(self) -> None:
        with self.lock:
            if self._stopped and not self._gone:
                self._stopped = False
                for pid in self._strays:
                    send(pid, signal.SIGCONT)
                self._strays.clear()
                send(-self.pid, signal.SIGCONT)

    def set_affinity(self, cpus: Collection[int]) -> None:
        self._for_each_thread(lambda thread: thread.cpu_affinity(list(cpus)))

    def set_nice(self, nice: int) -> None:
        self._for_each_thread(lambda thread: thread.nice(nice))

    def _for_each_thread(self, change: Callable[[psutil.Process], object]) -> None:
        # Linux keeps both settings per thread, and a thread that is being created has copied its
        # parent's before it shows in /proc. Nothing is half created in a stopped tree.
        with self.lock:
            if self._gone:
                return
            was_running = not self._stopped
            self.stop()
            try:
                self.wait_until_stopped()
                for pid in self._members():
                    for thread in procfs.threads(pid):
                        try:
                            change(psutil.Process(thread))
                        except (psutil.NoSuchProcess, ProcessLookupError):
                            pass
                        except psutil.AccessDenied:
                            if pid == self.pid:
                                raise PermissionError("not permitted for this user") from None
            finally:
                if was_running:
                    self.resume()

    def _members(self) -> list[int]:
        return procfs.family(procfs.children(self._keeper, [self._keeper]))

    def cpu_seconds(self) -> float:
        return procfs.cpu_seconds(self._members())

    def signal_worker(self, signum: int) -> None:
        if not self._gone:
            send(self.pid, signum)

    def kill_offspring(self, spare: Collection[int]) -> None:
        if not self._gone:
            kill_families(pid for pid in offspring(self.pid, self._keeper) if pid not in spare)

    def kill(self) -> None:
        """The keeper sees to descendants outside the group."""
        if not self._gone:
            send(-self.pid, signal.SIGKILL)
            send(self.pid, signal.SIGKILL)

    def forget(self) -> None:
        """The worker has been reaped, so its id may soon be another process's."""
        self._gone = True
