"""Runs many short-lived programs side by side, and leaves none behind when interrupted."""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from mlcompopt.pool import usable_cpu_count
from mlcompopt.toolchains.process import Process, Spawner

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], object]
"""Is told how many items are done, and how many there are."""


def run_all(
    job: Callable[[Item, Spawner], Result],
    items: Sequence[Item],
    workers: int | None = None,
    progress: Progress | None = None,
) -> list[Result]:
    """Returns the results in the order of `items`. A job starts programs with its spawner."""
    children = _Children()
    with ThreadPoolExecutor(workers or usable_cpu_count()) as executor:
        try:
            futures = [executor.submit(job, item, children.spawn) for item in items]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                if progress:
                    progress(done, len(futures))
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
            children.kill()
    return [future.result() for future in futures]


class _Children:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Process] = set()
        self._killed = False

    @contextlib.contextmanager
    def spawn(self, argv: Sequence[str], **options: Any) -> Iterator[Process]:
        with self._lock:
            if self._killed:
                raise CancelledError
            process = subprocess.Popen(argv, **options)
            self._running.add(process)
        with process:
            try:
                yield process
            finally:
                process.kill()
                with self._lock:
                    self._running.remove(process)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            for process in self._running:
                process.kill()
