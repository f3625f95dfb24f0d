"""`itertools.pairwise`, which the Python in a user's build may be too old to have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def pairs(items: Sequence[_Item]) -> Iterator[tuple[_Item, _Item]]:
    """Each item with the next."""
    return zip(items, items[1:])  # noqa: B905, RUF007
