"""What every back end offers. All of it may be called from any thread, and from a done-callback."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from mlcompopt.pool.call import Call
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.stats import PoolStats

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")

# The Protocol, or the class, of the workers' objects. Only type checkers need its default, which
# `typing` lacks before Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    W_co = typing_extensions.TypeVar("W_co", covariant=True, default=Any)
else:
    W_co = TypeVar("W_co", covariant=True)


class Worker(Protocol[W_co]):
    """One place in a pool. It outlives its process: a replacement inherits all its settings."""

    @property
    def pid(self) -> int:
        """The id of the current process, on the worker's own machine."""

    @property
    def node(self) -> str:
        """A name that the workers of one machine share."""

    @property
    def machine(self) -> Machine:
        """The CPUs and memory of that machine."""

    @property
    def home_cpu(self) -> int:
        """The CPU that suits this worker. Nothing is pinned until `set_affinity` is called."""

    def submit(
        self, method: Callable[Concatenate[W_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        """Queues a call for this worker alone, ahead of those for the whole pool."""

    def pause(self) -> None:
        """Returns once the worker and its descendants have stopped. Its timeout stands still."""

    def resume(self) -> None:
        """Undoes any number of pauses."""

    def set_affinity(self, cpus: Iterable[int]) -> None:
        """Pins every thread of the worker and its descendants. ValueError for a forbidden CPU."""

    def set_nice(self, nice: int) -> None:
        """Sets the priority of those threads. Only a privileged user can lower the value."""


class WorkerPool(Protocol[W_co]):
    """Stateful workers in processes of their own, each running one call at a time."""

    @property
    def workers(self) -> Sequence[Worker[W_co]]:
        """Those that haven't been given up. On a cluster they come and go with their nodes."""

    def submit(
        self, method: Callable[Concatenate[W_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]:
        """Has the next free worker run its method of that name."""

    def map(self, method: Callable[[W_co, A], T], items: Iterable[A], /) -> Iterator[T]:
        """Submits a call for each item at once, and gives the results in the items' order.

        An exception, or closing the iterator once it has begun, cancels the calls that are left.
        """

    def broadcast(
        self, method: Callable[Concatenate[W_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[T]]:
        """Queues the same call for each of `workers`. A later replacement doesn't get it."""

    def pause(self) -> None:
        """Pauses every worker."""

    def resume(self) -> None:
        """Resumes every worker."""

    def set_affinity(self, cpus: Iterable[int]) -> None:
        """Lets every worker run on these CPUs only."""

    def cancel_all(self) -> None:
        """Cancels the queued and running calls. The pool stays usable."""

    def stats(self) -> PoolStats:
        """A snapshot of the counters."""

    def close(self) -> None:
        """Cancels what is unfinished, ends every process and removes their temporary files."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...
