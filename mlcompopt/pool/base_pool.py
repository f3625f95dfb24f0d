"""What the pools of every back end have in common."""

import abc
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from mlcompopt.pool.call import Call
from mlcompopt.pool.router import Router
from mlcompopt.pool.stats import PoolStats

P = ParamSpec("P")
T = TypeVar("T")


class BasePool(abc.ABC):
    _router: Router

    def submit(
        self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        """On a cluster, a call whose node is lost runs again, so it should be safe to repeat."""
        return self._router.submit(None, method, args, kwargs)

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
