"""What the search does about choices that break a guard: it drops them where they do harm."""

from collections.abc import Sequence
from typing import Any

from mlcompopt.measure.guards.builds import as_in_baseline
from mlcompopt.measure.guards.facts import stem
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import ADVISORS, Change, Choices, Key, changed, difference
from mlcompopt.optimizers.search.lever import Solution

_FOR_FUNCTIONS = ("answer", "level", "function", *ADVISORS)


class Mender:
    def __init__(self, baseline: Build, per_file: bool) -> None:
        self.refused: set[tuple[Key, Any]] = set()
        """The choices for single functions that broke a guard. None is made again."""
        self._baseline, self._per_file = baseline, per_file
        self._sound: Choices = {}
        self._offered: list[Choices] = []
        """The mendings from `_sound`. None is made twice, since one can undo another."""

    def mended(
        self, sound: Choices, broken: Solution, violations: Sequence[Violation]
    ) -> Choices | None:
        """The broken choices, with the functions concerned put back. None if there is no way."""
        if sound != self._sound:
            self._sound, self._offered = sound, []
        fresh = difference(sound, broken.choices)
        concerned = {stem(name) for each in violations for name in each.functions}
        answers = as_in_baseline(violations, self._baseline, broken.build)
        suspects = concerned | {*map(stem, answers)}
        own = [key for key in fresh if key[0] in _FOR_FUNCTIONS and stem(key[1]) in suspects]
        # A callee's answer is the likelier cause than that of the caller which it harms.
        own = [key for key in own if key[0] == "answer" and key[1] in answers] or own
        self.refused.update((key, fresh[key]) for key in own)
        # Failing such choices, an option, the passes or a network has done it.
        remedies = (
            {key: sound.get(key) for key in own},
            {("answer", name): answer for name, answer in answers.items()},
            self._without_options(fresh, sound, concerned),
        )
        for remedy in remedies:
            allowed = {key: v for key, v in remedy.items() if (key, v) not in self.refused}
            choices = changed(broken.choices, allowed)
            if difference(broken.choices, choices) and choices not in self._offered:
                self._offered.append(choices)
                return choices
        return None

    def _without_options(self, fresh: Change, sound: Choices, concerned: set[str]) -> Change:
        """Keeps the new options from the files that have those functions."""
        objects = self._baseline.objects.items() if self._per_file else ()
        files = [name for name, each in objects if concerned & {*map(stem, each.survey.functions)}]
        options = [key[-1] for key in fresh if key[0] in ("option", "file")]
        return {
            ("file", file, name): sound.get(("file", file, name), sound.get(("option", name), ""))
            for file in files
            for name in options
        }
