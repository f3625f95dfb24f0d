"""Picks the sequences that pay across a program's files, for a build without LTO."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from .instruction import NotUnderstoodError
from .model import Program
from .planning import Plan
from .rewriter import prepared
from .sequences import Candidate, Round, outline_sequences
from .settings import Settings
from .sharing import Catalogue, is_portable
from .symbols import Symbols


def shared_sequences(texts: Iterable[str], settings: Settings) -> tuple[tuple[str, ...], ...]:
    """The value for `Settings.shared`, from the assembly of all of a program's files."""
    texts = list(texts)
    settings = replace(settings, shared=())
    alike: dict[str, list[Program]] = {}
    for program in _programs(texts, settings):
        alike.setdefault(program.context, []).append(program)
    chosen = sorted({lines for programs in alike.values() for lines in _choose(programs)})
    # Each file makes its own choices, in which a shared sequence may lose to a local one.
    files: Counter[tuple[str, ...]] = Counter()
    for program in _programs(texts, replace(settings, shared=tuple(chosen))):
        outline_sequences(program)
        files.update({lines for _, lines in program.shared.values()})
    return tuple(lines for lines in chosen if files[lines] > 1)


def _programs(texts: list[str], settings: Settings) -> Iterable[Program]:
    for text in texts:
        try:
            yield prepared(text, settings)
        except NotUnderstoodError:
            continue


def _choose(programs: list[Program]) -> list[tuple[str, ...]]:
    """Outlines all the files as if they were one, from the instructions that can be shared."""
    whole = replace(programs[0], symbols=Symbols(), parts=[])
    for program in programs:
        for function in program.functions():
            whole.parts.append(function)
            for node in function.nodes:
                if not is_portable(program, node.instruction):
                    node.instruction = node.instruction._replace(fixed=True)
    for _ in range(whole.settings.rounds):
        if not _SharingRound(whole, Catalogue()).run():
            break
    return [lines for _, lines in whole.shared.values()]


class _SharingRound(Round):
    """Makes a shared function of whatever pays."""

    def plan(self, candidate: Candidate) -> Plan | None:
        repeat = candidate.repeat
        plan = self.planner.plan(repeat, candidate.links, (), is_shared=True)
        if not plan or len(plan.places) < 2 or any(step.exit for step in plan.steps):
            return None
        plan.benefit -= self.planner.body_size(plan, repeat.size)
        return plan if plan.benefit >= self.program.settings.least_benefit else None
