"""Calls that start on a chosen worker, and that the pool retries like any other."""

from collections.abc import Callable
from typing import Any, cast

from mlcompopt.pool.base_worker import BaseWorker
from mlcompopt.pool.call import Call
from mlcompopt.pool.protocols import Worker


class _Movable:
    def __init__(self, worker: BaseWorker) -> None:
        self._worker = worker

    def submit(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        return self._worker.router.submit(self._worker, method, args, kwargs, movable=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


def movable(worker: Worker) -> Worker:
    """The same worker, except that its calls go to another one if it is lost or given up."""
    return cast(Worker, _Movable(worker)) if isinstance(worker, BaseWorker) else worker
