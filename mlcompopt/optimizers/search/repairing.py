"""What is done about choices that break a guard: they are dropped where they do harm."""

from collections.abc import Iterator, Sequence
from typing import Any

from mlcompopt.measure.guards.builds import OUTLINER, as_in_baseline
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import (
    ADVISORS,
    EXEMPT,
    FOR_FUNCTIONS,
    OUTLINING,
    Change,
    Choices,
    Key,
    changed,
    difference,
)
from mlcompopt.optimizers.search.lever import Solution
from mlcompopt.toolchains.configuration import Configuration, stem


class Repairer:
    """`start` is the build of `empty`, which makes no choice."""

    def __init__(self, start: Build, empty: Configuration) -> None:
        self.refused: set[tuple[Key, Any]] = set()
        """The choices for single functions that broke a guard. None is made again."""
        self._start, self._empty = start, empty
        self._sound: Choices = {}
        self._offered: list[Choices] = []
        """The repairs from `_sound`. None is made twice, since one can undo another."""

    def repaired(
        self, sound: Choices, broken: Solution, violations: Sequence[Violation]
    ) -> Choices | None:
        """The broken choices, with the functions concerned put back. None if there is no way."""
        if sound != self._sound:
            self._sound, self._offered = sound, []
        for remedy in self._remedies(sound, broken, violations):
            allowed = {key: v for key, v in remedy.items() if (key, v) not in self.refused}
            choices = changed(broken.choices, allowed)
            if difference(broken.choices, choices) and choices not in self._offered:
                self._offered.append(choices)
                return choices
        return None

    def _remedies(
        self, sound: Choices, broken: Solution, violations: Sequence[Violation]
    ) -> Iterator[Change]:
        """The one that gives up least comes first."""
        fresh = difference(sound, broken.choices)
        concerned = {stem(name) for each in violations for name in each.functions}
        if all(each.guard == OUTLINER for each in violations):
            outlining = broken.choices[OUTLINING]
            yield {OUTLINING: outlining._replace(kept=tuple(sorted({*outlining.kept, *concerned})))}
            yield {OUTLINING: sound.get(OUTLINING)}
        answers = as_in_baseline(violations, self._start, broken.build.as_compiled)
        suspects = concerned | {*map(stem, answers)}
        own = [key for key in fresh if key[0] in FOR_FUNCTIONS and stem(key[1]) in suspects]
        # A callee's answer is the likelier cause than that of the caller which it harms.
        own = [key for key in own if key[0] == "answer" and key[1] in answers] or own
        self.refused.update((key, fresh[key]) for key in own)
        yield {key: sound.get(key) for key in own}

        # Failing such choices, an option, the passes or a network has done it.
        if not self._empty.gcc:
            yield {("answer", name): answer for name, answer in answers.items()}
        units = self._empty.units
        files = [name for name, unit in units.items() if concerned & {*map(stem, unit.functions)}]
        if self._empty.gcc or not self._empty.has_lto:
            options = [key[-1] for key in fresh if key[0] in ("option", "file")]
            yield {
                ("file", file, name): sound.get(
                    ("file", file, name), sound.get(("option", name), "")
                )
                for file in files
                for name in options
            }
        # A choice for one function can also reach the others of its source.
        near = {stem(function) for file in files for function in units[file].functions}
        own = [key for key in fresh if key[0] in FOR_FUNCTIONS and stem(key[1]) in near]
        for group in ([key for key in own if fresh[key] is True], own):
            yield {key: sound.get(key) for key in group}
        # An advisor of the register allocator answers for all functions of a compile.
        if not self._empty.has_lto and any(key[0] in ADVISORS for key in fresh):
            yield {(EXEMPT, file): EXEMPT for file in files}
