"""What the pools of every back end have in common."""

import abc
import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Concatenate, ParamSpec, Self, TypeVar

from mlcompopt.pool.call import Call
from mlcompopt.pool.protocols import W_co, Worker, WorkerPool
from mlcompopt.pool.router import Router
from mlcompopt.pool.stats import PoolStats

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")


class BasePool(WorkerPool[W_co]):
    _router: Router

    @property
    @abc.abstractmethod
    def workers(self) -> Sequence[Worker[W_co]]: ...

    def submit(
        self, method: Callable[Concatenate[W_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        """On a cluster, a call whose node is lost runs again, so it should be safe to repeat."""
        return self._router.submit(None, method, args, kwargs)

    def map(self, method: Callable[[W_co, A], T], items: Iterable[A], /) -> Iterator[T]:
        return _results_of(collections.deque(self.submit(method, item) for item in items))

    def broadcast(
        self, method: Callable[Concatenate[W_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[T]]:
        return [worker.submit(method, *args, **kwargs) for worker in self.workers]

    def cancel_all(self) -> None:
        self._router.cancel_all()

    def stats(self) -> PoolStats:
        return self._router.stats()

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _results_of(calls: collections.deque[Call[T]]) -> Iterator[T]:
    try:
        while calls:
            yield calls[0].result()
            calls.popleft()
    finally:
        for call in reversed(calls):  # Or the next in line would start as each one is cancelled.
            call.cancel()
