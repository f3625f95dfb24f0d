"""The search's gin settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import gin

from mlcompopt.base.errors import UserError

LEVERS = ("options", "files", "answers", "levels", "functions", "registers", "outlining")


@gin.configurable
@dataclass(frozen=True)
class Search:
    """`gin_configs/defaults.gin` gives and explains the values."""

    levers: Sequence[str]
    options: Sequence[str]
    switches: bool
    rounds: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.levers, list | tuple) or not all(n in LEVERS for n in self.levers):
            raise UserError(f"Search.levers is {self.levers!r}. Bind it to some of {[*LEVERS]}.")
        if not isinstance(self.options, list | tuple) or not all(
            isinstance(option, str) and option.startswith("-") for option in self.options
        ):
            raise UserError(
                f"Search.options is {self.options!r}. Bind it to a list such as ['-enable-ipra']."
            )
        if self.rounds is not None and (type(self.rounds) is not int or self.rounds < 0):
            raise UserError(f"Search.rounds is {self.rounds!r}. Bind it to a count, or None.")
