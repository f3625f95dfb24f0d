"""How many workers each node gets, and on which CPUs they are at home."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from mlcompopt.pool.cluster.runtime import ClusterNode

_ROUNDING = 1e-6


def cpus_per_worker(node: ClusterNode) -> float:
    """A node with less than one CPU runs one worker on what it has."""
    return min(1.0, node.cpus)


def room(node: ClusterNode, reserved: float) -> int:
    """How many more workers fit. Ray's count of free CPUs lags behind our own `reserved`."""
    free = min(node.free_cpus, node.cpus - reserved)
    return max(0, math.floor(free / cpus_per_worker(node) + _ROUNDING)) if node.cpus else 0


def share_out(rooms: Mapping[str, int], wanted: int | None) -> dict[str, int]:
    """Spreads up to `wanted` workers evenly over the nodes that have room."""
    seats = sorted((seat, node) for node, count in rooms.items() for seat in range(count))
    return collections.Counter(node for _, node in seats[:wanted])


def choose_homes(order: Sequence[int], taken: Iterable[int], count: int) -> list[int]:
    """The first of the least used CPUs. `taken` are the homes on that machine so far."""
    uses = collections.Counter(taken)
    homes = []
    for _ in range(count):
        homes.append(min(order, key=uses.__getitem__))
        uses[homes[-1]] += 1
    return homes
