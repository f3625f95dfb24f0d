"""A toolchain's catalogue as changes that the search can make."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from mlcompopt.optimizers.search.choices import PIPELINE, Change, name_of
from mlcompopt.toolchains.protocols import Catalogue


@dataclass(frozen=True)
class Move:
    name: str
    change: Change
    prior_gain: float
    """As a share of the program."""
    slows: bool = False
    """Whether builds take much longer with it."""
    is_late: bool = False
    """Whether it leaves the optimiser's work as it is."""

    @property
    def is_single(self) -> bool:
        return len(self.change) == 1


def moves_of(catalogue: Catalogue, more: Mapping[str, float]) -> list[Move]:
    """`more` has further options, each with the percent that it may save."""

    def move(sort: str, options: Collection[str], percent: float) -> Move:
        change: Change = {(sort, name_of(option)): option for option in options}
        slows = any(option in catalogue.slow for option in options)
        is_late = sort == "option" and all(option in catalogue.late for option in options)
        return Move(" ".join([sort, *change.values()]), change, percent / 100, slows, is_late)

    options = dict(catalogue.options)
    options.update({(option,): percent for option, percent in more.items()})
    return [
        *(move("option", *each) for each in options.items()),
        *(
            Move(p, {PIPELINE: p}, n / 100, p in catalogue.slow)
            for p, n in catalogue.pipelines.items()
        ),
        *(Move(p, {("pass", p): p}, n / 100) for p, n in catalogue.passes.items()),
        *(move("prelink", *each) for each in catalogue.prelink_options.items()),
    ]


def neighbours(move: Move) -> Iterator[Move]:
    """For an option that takes a number, the same with a half, a half more, and twice that."""
    ((key, option), *others) = move.change.items()
    if not others and (found := re.fullmatch(r"(-.+=)(\d{1,3})", option)):
        number = int(found[2])
        for other in sorted({number // 2, number * 3 // 2 + 1, number * 2} - {number}):
            value = f"{found[1]}{other}"
            yield Move(f"{key[0]} {value}", {key: value}, 0.0, is_late=move.is_late)


def relatives(move: Move, moves: Iterable[Move]) -> Iterator[str]:
    """The other values of the same option."""
    return (other.name for other in moves if other.change.keys() == move.change.keys())
