"""The user's limits on speed and stack, and the objective that keeps to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.guards.builds import BinaryGuards
from mlcompopt.measure.objective import Guard, Objective
from mlcompopt.measure.speed import Instructions
from mlcompopt.measure.stack import StackDepth
from mlcompopt.measure.worker.checking import Check


@dataclass(frozen=True)
class Limits:
    """They hold against the user's own build."""

    workload: Check | None = None
    max_slowdown: float | None = None
    max_stack_growth: int | None = None

    @classmethod
    def parse(cls, workload: str | None, slowdown: float | None, stack_growth: int | None) -> Self:
        if slowdown is not None and workload is None:
            raise UserError("--max_slowdown needs something to measure. Add --workload_command.")
        if slowdown is not None and not (math.isfinite(slowdown) and 0 <= slowdown < 1):
            raise UserError(
                f"--max_slowdown is {slowdown:g}. Give a fraction under 1: 0.01 allows 1%."
            )
        if stack_growth is not None and stack_growth < 0:
            raise UserError(f"--max_stack_growth is {stack_growth}. Give 0 or more bytes.")
        return cls(
            None if workload is None else Check.parse(workload, "workload"), slowdown, stack_growth
        )

    def objective(
        self,
        corpora: Sequence[Corpus],
        guards: Sequence[Guard] = (),
        check: Check | None = None,
        settings: tuple[object, ...] = (),
    ) -> Objective:
        """The least size for these corpora, under the binary's guards and any further ones."""
        programs = sum(bool(corpus.program_name) for corpus in corpora)
        if (self.workload and programs != 1) or (
            self.max_stack_growth is not None and not programs
        ):
            flag = "--workload_command" if self.workload else "--max_stack_growth"
            raise UserError(
                f"{flag} is for a real program, and the data that is scored has {programs}. "
                "Score one corpus that was extracted with --program."
            )
        others: dict[str, Instructions | StackDepth] = {}
        if self.workload:
            others["instructions"] = Instructions(self.workload, self.max_slowdown)
        if self.max_stack_growth is not None:
            others["stack"] = StackDepth(self.max_stack_growth)
        if others:
            argv = self.workload and self.workload.argv
            settings = (*settings, argv, self.max_slowdown, self.max_stack_growth)
        return Objective(
            guards=[*guards, BinaryGuards(), *others.values()],
            check=check,
            settings=settings,
            workload=self.workload,
            others=others,
        )


NO_LIMITS = Limits()
