"""What a user asks of `shrink`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import gin

from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.gradient.settings import WarmStart
from mlcompopt.pool import CpuPlan
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy

LEVERS = ("options", "files", "answers", "levels", "network")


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


@dataclass(frozen=True)
class Shrinking:
    """Which program to shrink, where, for how long, and within what bounds."""

    root_dir: Path
    toolchain: Clang
    corpus: Corpus
    time_budget: float
    cpus: CpuPlan
    seed: int = 0
    check: Check | None = None
    experimental: bool = False
    """Whether to try the options that LLVM leaves off."""
    network: bool = True
    exempt_functions: Sequence[str] = ()
    exempt_files: Sequence[str] = ()
    start: Policy | None = None
    search: Search = field(default_factory=lambda: configured(Search))
    started: float | None = None
    """The `time.monotonic()` from which the budget counts, by default that of calling `shrink`."""
    builtin: bool = field(default_factory=lambda: configured(WarmStart).builtin)

    def __post_init__(self) -> None:
        if self.corpus.program is None:
            raise UserError(
                f"{self.corpus.path} has no link, so there is no binary to shrink. Extract it "
                "with --program or --link_command."
            )
        if (self.experimental or self.search.options) and self.check is None:
            raise UserError(
                f"{'--experimental' if self.experimental else 'Search.options'} can break a "
                "program, so it needs a test. Add --check_command."
            )
