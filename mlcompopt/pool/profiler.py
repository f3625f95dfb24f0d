"""CPU and memory of this process and all its descendants, under named phases."""

import contextlib
import dataclasses
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from mlcompopt.pool import procfs

TOTAL = "total"
# Sampling slows down on a large tree, to stay within this share of one CPU.
_MAX_DUTY = 0.005


class Usage(NamedTuple):
    """A reading of a process tree. CPU seconds count from its start."""

    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    processes: int = 0


@dataclasses.dataclass(frozen=True)
class PhaseUsage:
    """Sums over every time that a phase was entered. Memory is the sum of resident sizes."""

    entries: int = 0
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0  # Of the whole tree.
    own_cpu_seconds: float = 0.0  # Of the profiling process alone.
    peak_memory_bytes: int = 0
    peak_processes: int = 0


remote_sources: set[Callable[[], Usage]] = set()
"""Pools whose processes are not our descendants add the latest reading of them here."""


def tree_usage() -> Usage:
    found = {pid: each for pid in procfs.family([os.getpid()]) if (each := procfs.status(pid))}

    def is_copy(child: procfs.Status) -> bool:
        """Between fork and exec, a child reports its parent's memory as its own."""
        parent = found.get(child.parent)
        return bool(parent and child.before_exec and child.virtual_bytes == parent.virtual_bytes)

    return Usage(
        sum(each.cpu_seconds for each in found.values()),
        sum(each.resident_bytes for each in found.values() if not is_copy(each)),
        len(found),
    )


class ResourceProfiler(contextlib.ContextDecorator):
    """A context manager or decorator. The phase `total` covers all the time inside it.

    Phases may nest and overlap, also across threads; each is charged all that the tree used
    while it was open. A pickled profiler is a stopped copy with the figures so far.
    """

    def __init__(self, interval: float = 0.25) -> None:
        if not interval > 0:
            raise ValueError(f"interval must be positive, not {interval}")
        self._interval = interval
        self._phases: dict[str, PhaseUsage] = {}
        self._open: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._sampler: tuple[threading.Thread, threading.Event] | None = None
        self._wall = self._own_cpu = self._local_cpu = 0.0
        self._remote_cpu: dict[Callable[[], Usage], float] = {}

    def __enter__(self) -> Self:
        with self._lock:
            self._enter(TOTAL)
            if self._sampler is None:
                stop = threading.Event()
                thread = threading.Thread(
                    target=self._keep_sampling, args=[stop], name="mlcompopt-profiler", daemon=True
                )
                self._sampler = thread, stop
                thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._leave(TOTAL)
            if self._open[TOTAL] or self._sampler is None:
                return
            (thread, stop), self._sampler = self._sampler, None
        stop.set()
        thread.join()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Also a decorator. Each boundary takes a sample, so a phase should outlast 10 ms."""
        self._enter(name)
        try:
            yield
        finally:
            self._leave(name)

    def report(self) -> dict[str, PhaseUsage]:
        """The figures so far, open phases included."""
        with self._lock:
            if self._open:
                self._sample()
            return dict(self._phases)

    def __getstate__(self) -> tuple[float, dict[str, PhaseUsage]]:
        return self._interval, self.report()

    def __setstate__(self, state: tuple[float, dict[str, Any]]) -> None:
        ResourceProfiler.__init__(self, state[0])
        self._phases = state[1]

    def _enter(self, name: str) -> None:
        with self._lock:
            self._sample()
            before = self._phases.get(name, PhaseUsage())
            self._phases[name] = dataclasses.replace(before, entries=before.entries + 1)
            self._open[name] += 1

    def _leave(self, name: str) -> None:
        with self._lock:
            self._sample()
            self._open -= Counter([name])

    def _keep_sampling(self, stop: threading.Event) -> None:
        cost = 0.0
        while not stop.wait(max(self._interval, cost / _MAX_DUTY)):
            started = time.thread_time()
            with self._lock:
                self._sample()
            cost = time.thread_time() - started

    def _sample(self) -> None:
        """Charges what was used since the last sample to the open phases."""
        wall, own_cpu, (local_cpu, memory, processes) = (
            time.monotonic(),
            time.process_time(),
            tree_usage(),
        )
        # A child that is reaped during the walk is missed once, and then counted in its parent.
        cpu = max(0.0, local_cpu - self._local_cpu)
        self._local_cpu += cpu
        remote = {source: source() for source in list(remote_sources)}
        for source, usage in remote.items():
            cpu += usage.cpu_seconds - self._remote_cpu.get(source, 0.0)
            memory, processes = memory + usage.memory_bytes, processes + usage.processes
        self._remote_cpu = {source: usage.cpu_seconds for source, usage in remote.items()}
        for name in self._open:
            before = self._phases[name]
            self._phases[name] = PhaseUsage(
                before.entries,
                before.wall_seconds + wall - self._wall,
                before.cpu_seconds + cpu,
                before.own_cpu_seconds + own_cpu - self._own_cpu,
                max(before.peak_memory_bytes, memory),
                max(before.peak_processes, processes),
            )
        self._wall, self._own_cpu = wall, own_cpu
