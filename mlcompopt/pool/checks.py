"""Refuses bad settings where they are given, in the same words for every back end."""

import sys
from collections.abc import Collection, Iterable

from mlcompopt.base.errors import UserError


def check_settings(factory: object, count: int | None, timeout: float | None) -> None:
    if sys.platform != "linux":
        raise UserError("The worker pool needs Linux. Elsewhere, use a container, a VM or WSL 2.")
    if not callable(factory):
        raise TypeError("factory must be callable without arguments, such as the worker's class")
    if count is not None and count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be positive or None, not {timeout}")


def check_cpus(cpus: Iterable[int], allowed: Collection[int]) -> frozenset[int]:
    chosen = frozenset(cpus)
    if not chosen:
        raise ValueError("at least one CPU is needed")
    if outside := chosen.difference(allowed):
        raise ValueError(
            f"CPUs {sorted(outside)} are outside the affinity mask, which allows {sorted(allowed)}"
        )
    return frozenset(map(int, chosen))


def check_nice(nice: int) -> None:
    if not -20 <= nice <= 19:
        raise ValueError(f"nice must be between -20 and 19, not {nice}")
