"""What the user wants lowered and within which limits, and the objective that stands for that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.guards.builds import BinaryGuards
from mlcompopt.measure.guards.stack import StackDepth
from mlcompopt.measure.objective import Guard, Objective
from mlcompopt.measure.speed import SPEED, Instructions
from mlcompopt.measure.worker.checking import Check


@dataclass(frozen=True)
class Limits:
    """They hold against the user's own build."""

    workload: Check | None = None
    max_slowdown: float | None = None
    max_stack_growth: int | None = None
    for_speed: bool = False
    """Whether it is the executed instructions that are to fall, and not the bytes."""

    @classmethod
    def parse(
        cls,
        workload: str | None,
        slowdown: float | None,
        stack_growth: int | None,
        goal: str = "size",
    ) -> Self:
        if goal not in ("size", SPEED):
            raise UserError(f"--objective is {goal!r}. Give size or speed.")
        if goal == SPEED and workload is None:
            raise UserError("--objective=speed needs something to measure. Add --workload_command.")
        if slowdown is not None and workload is None:
            raise UserError("--max_slowdown needs something to measure. Add --workload_command.")
        if slowdown is not None and not (math.isfinite(slowdown) and 0 <= slowdown < 1):
            raise UserError(
                f"--max_slowdown is {slowdown:g}. Give a fraction under 1: 0.01 allows 1%."
            )
        if stack_growth is not None and stack_growth < 0:
            raise UserError(f"--max_stack_growth is {stack_growth}. Give 0 or more bytes.")
        command = None if workload is None else Check.parse(workload, "workload")
        return cls(command, slowdown, stack_growth, goal == SPEED)

    def objective(
        self,
        corpora: Sequence[Corpus],
        guards: Sequence[Guard] = (),
        check: Check | None = None,
        settings: tuple[object, ...] = (),
        is_for_any_source: bool = False,
    ) -> Objective:
        """For these corpora, under the binary's guards and any further ones.

        A policy for any source isn't held to what `run` and `shrink` see to for each program.
        """
        programs = sum(bool(corpus.program_name) for corpus in corpora)
        if (self.workload or self.max_stack_growth is not None) and not programs:
            flag = "--workload_command" if self.workload else "--max_stack_growth"
            raise UserError(
                f"{flag} is for a real program, and the data that is scored has none. "
                "Score a corpus that was extracted with --program."
            )
        others: dict[str, Instructions | StackDepth] = {}
        if speed := self.workload and Instructions(self.workload, self.max_slowdown):
            others["instructions"] = speed
        if self.max_stack_growth is not None:
            others["stack"] = StackDepth(self.max_stack_growth)
        if others:
            argv = self.workload and self.workload.argv
            settings = (*settings, argv, self.max_slowdown, self.max_stack_growth)
        holds_stack = self.max_stack_growth is None and not is_for_any_source
        objective = Objective(
            guards=[
                *guards,
                BinaryGuards(not is_for_any_source),
                *([StackDepth()] if holds_stack else []),
            ],
            check=check,
            settings=(*settings, SPEED) if self.for_speed else settings,
            workload=self.workload,
            others=others,
            limits=[*others.values()],
        )
        if speed and self.for_speed:
            return replace(objective, metric=speed)
        return replace(objective, toll=speed.toll) if speed else objective


NO_LIMITS = Limits()
