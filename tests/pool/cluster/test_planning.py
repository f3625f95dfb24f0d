"""The driver's bookkeeping, which needs no cluster."""

import pytest

from mlcompopt.pool.cluster import placement
from mlcompopt.pool.cluster.file_cache import FileCache
from mlcompopt.pool.cluster.messages import DropFile, StoreFile
from mlcompopt.pool.cluster.runtime import ClusterNode


@pytest.mark.parametrize(
    ("cpus", "free", "reserved", "room"),
    [
        (8, 8, 0, 8),
        (2.5, 2.5, 0, 2),
        (4, 0.75, 0, 0),
        (4, 2.99999999, 0, 3),
        (0.5, 0.5, 0, 1),
        (0.5, 0.5, 0.5, 0),
        (4, 4, 3, 1),
        (0, 0, 0, 0),
    ],
)
def test_room_is_a_whole_number_that_ray_can_grant(cpus, free, reserved, room):
    assert placement.room(ClusterNode("id", "address", cpus, free), reserved) == room


def test_workers_spread_over_uneven_nodes():
    rooms = {"small": 1, "large": 8, "full": 0, "medium": 3}
    assert placement.share_out(rooms, None) == {"small": 1, "large": 8, "medium": 3}
    assert placement.share_out(rooms, 5) == {"small": 1, "large": 2, "medium": 2}
    assert placement.share_out(rooms, 0) == {}


def test_nodes_on_one_machine_take_different_homes():
    assert placement.choose_homes([4, 6, 5, 7], taken=[4, 6], count=3) == [5, 7, 4]


def test_the_cache_drops_the_least_recently_used_but_nothing_in_use(tmp_path):
    cache = FileCache(limit=350_000)
    for name in "abcde":
        (tmp_path / name).write_bytes(bytes(100_000))

    verbs = {StoreFile: "store", DropFile: "drop"}

    def call(worker, names):
        orders = []
        cache.provide(worker, [str(tmp_path / name) for name in names], orders)
        return [f"{verbs[type(order)]} {order.name[-1]}" for order in orders]

    assert call(0, "a") == ["store a"]
    assert call(1, "bcb") == ["store b", "store c"]
    assert call(1, "b") == []
    assert call(1, "d") == ["store d", "drop c"]
    assert call(1, "abcde") == ["store c", "store e"]
    assert call(1, "e") == ["drop b", "drop c"]
    assert [type(order) for order in cache.forget(1)] == [DropFile]
    assert call(1, "e") == ["store e"]
