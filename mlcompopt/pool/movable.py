"""Calls that start on a chosen worker, and that the pool retries like any other."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from mlcompopt.pool.base_worker import BaseWorker
from mlcompopt.pool.call import Call
from mlcompopt.pool.protocols import Worker

W = TypeVar("W")


class _Movable:
    def __init__(self, worker: BaseWorker, waited: float) -> None:
        self._worker, self._waited = worker, waited

    def submit(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        router = self._worker.router
        return router.submit(self._worker, method, args, kwargs, movable=True, waited=self._waited)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


def movable(worker: Worker[W], waited: float = 0.0) -> Worker[W]:
    """The same worker, except that its calls go to another one if it is lost or given up.

    `waited` is the seconds that a call has spent in a queue of the caller's. They count as queued.
    """
    return cast(Worker[W], _Movable(worker, waited)) if isinstance(worker, BaseWorker) else worker
