"""Runs the plans of many trials side by side, so that together they keep the pool busy.

A plan is a generator. It yields the work that it needs next, such as all of a build's compiles, and
is sent the results. The work of all plans goes to the pool as one batch, the longest first.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from mlcompopt.base.folders import held_lock
from mlcompopt.measure.worker import Builder
from mlcompopt.pool import Call, Worker
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.faults import RunTasks, Task

P = ParamSpec("P")
T = TypeVar("T")

OnProgress = Callable[[int, int], object]
"""Takes the number of compiles done, and their total."""


class OutOfTimeError(Exception):
    """The deadline came before all plans had ended."""


@dataclass(frozen=True, eq=False)
class Work:
    """One call of a worker."""

    start: Task[Any]
    keep: Callable[[Call[Any]], Any] = lambda call: call
    """Makes the result as soon as the call has settled, so that large ones can go to disk."""
    cost: int = 0
    """For a compile, a guess at its length."""
    key: Hashable = None
    """Work of one batch that has the same key is done once."""
    is_unpaused: bool = False
    """Whether it is the user's own command, which may have a time limit or drive hardware."""
    lock: str = ""
    """No two works with the same lock run at once, whichever threads or runs they are of."""


Plan = Generator[Sequence[Work], list[Any], T]


def task(
    method: Callable[Concatenate[Builder, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> Task[T]:
    """A call that the scheduler gives to whichever worker is free."""
    return lambda worker: worker.submit(method, *args, **kwargs)


class Executor:
    """For one thread. A call that a plan sees can have failed only by its own input's fault."""

    def __init__(
        self,
        run: RunTasks,
        run_unpaused: RunTasks | None = None,
        wait_for_turn: Callable[[], object] = lambda: None,
    ) -> None:
        """`wait_for_turn` is called before each piece of work in this thread, and may block."""
        self.progress: OnProgress | None = None
        self._run, self._run_unpaused = run, run_unpaused or run
        self._wait_for_turn = wait_for_turn
        self.expect(0)
        self.reset_seconds()

    def expect(self, compiles: int) -> None:
        """Starts the progress anew. Its total grows if the plans ask for more."""
        self._done, self._total = 0, compiles

    def reset_seconds(self) -> None:
        """These are sums over all calls since then, also those that had to be made again."""
        self.active_seconds = self.paused_seconds = self.queued_seconds = self.cpu_seconds = 0.0

    def carry_out(self, plans: Sequence[Plan[T]], deadline: float = math.inf) -> list[T]:
        """Raises `OutOfTimeError` as soon as `time.monotonic()` passes `deadline`."""
        results: dict[int, T] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(plans)))
        with contextlib.ExitStack() as stack:
            for plan in plans:
                stack.callback(plan.close)
            while replies:
                wanted = {}
                for number, reply in replies.items():
                    self._wait_for_turn()
                    try:
                        wanted[number] = plans[number].send(reply)
                    except StopIteration as end:
                        results[number] = end.value
                distinct = {w.key or w: w for works in wanted.values() for w in works}
                done = self._do(sorted(distinct.values(), key=lambda w: -w.cost), deadline)
                replies = {n: [done[w.key or w] for w in works] for n, works in wanted.items()}
        return [results[number] for number in range(len(plans))]

    def _do(self, works: Sequence[Work], deadline: float) -> dict[Hashable, Any]:
        self._total = max(self._total, self._done + sum(bool(work.cost) for work in works))
        done: dict[Hashable, Any] = {}
        pausable = [work for work in works if not work.is_unpaused]
        for work, call in self._settle(self._run, pausable, deadline):
            done[work.key or work] = work.keep(call)
            self._done += bool(work.cost)
            if progress := self.progress:
                progress(self._done, self._total)
        side_by_side = [work for work in works if work.is_unpaused and not work.lock]
        for group in [side_by_side, *([work] for work in works if work.lock)]:
            with held_lock(group[0].lock if group else ""):
                calls = self._settle(self._run_unpaused, group, deadline)
                done |= {work.key or work: work.keep(call) for work, call in calls}
        return done

    def _settle(
        self, run: RunTasks, works: Sequence[Work], deadline: float
    ) -> Iterator[tuple[Work, Call[Any]]]:
        if not works:
            return
        with _cancelling_at(deadline) as watched:
            tasks = [watched(work.start) for work in works]
            timed = functools.partial(self._timed, run)
            with contextlib.closing(faults.settle(timed, tasks)) as calls:
                for index, call in calls:
                    self._wait_for_turn()
                    yield works[index], call

    def _timed(
        self, run: RunTasks, tasks: Sequence[Task[Any]]
    ) -> Generator[tuple[int, Call[Any]], None, None]:
        with contextlib.closing(run(tasks)) as calls:
            for index, call in calls:
                self.active_seconds += call.timing.running_seconds
                self.paused_seconds += call.timing.paused_seconds
                self.queued_seconds += call.timing.queued_seconds
                self.cpu_seconds += call.timing.cpu_seconds
                yield index, call


@contextlib.contextmanager
def _cancelling_at(deadline: float) -> Iterator[Callable[[Task[Any]], Task[Any]]]:
    """Yields a wrapper for tasks, whose calls are cancelled once the deadline has passed."""
    running: set[Call[Any]] = set()

    def cancel() -> None:
        for call in list(running):
            call.cancel()

    def watched(inner: Task[Any]) -> Task[Any]:
        def start(worker: Worker) -> Call[Any]:
            running.add(call := inner(worker))
            call.add_done_callback(running.discard)
            if time.monotonic() >= deadline:  # After `add`, or the timer might just miss it.
                call.cancel()
            return call

        return start

    timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), cancel)
    try:
        if deadline < math.inf:
            timer.start()
        yield watched
    except CancelledError:
        if time.monotonic() < deadline:
            raise
        raise OutOfTimeError from None
    finally:
        timer.cancel()
