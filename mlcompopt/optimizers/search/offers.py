"""Between the search and validation: no candidate becomes the best before it passes the check."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from mlcompopt.measure.report import Problem, Report
from mlcompopt.measure.store import digest
from mlcompopt.optimizers.search.bounds import BoundedScorer
from mlcompopt.optimizers.search.choices import (
    Choices,
    Key,
    changed,
    describe,
    difference,
    policy_of,
)
from mlcompopt.optimizers.search.lever import Candidate
from mlcompopt.optimizers.search.record import lever_table
from mlcompopt.optimizers.search.search import Searcher
from mlcompopt.run.frame import RunFrame

_OFFER_SECONDS = 10
_LAST_TRACES = 5

_log = logging.getLogger(__name__)


class Offers:
    """Offers the incumbent to validation, and takes back what fails the user's check."""

    def __init__(
        self, frame: RunFrame, scorer: BoundedScorer, searcher: Searcher, save: Callable[[], None]
    ) -> None:
        assert scorer.default is not None
        self._frame, self._scorer, self._searcher, self._save = frame, scorer, searcher, save
        self._sound = Candidate({}, scorer.default)
        self._waiting: dict[int, Candidate] = {}  # Holding a build spares validation from it.
        self._offered: Candidate | None = None
        self._due = 0.0

    def tend(self) -> None:
        self._take(self._frame.poll())
        if time.monotonic() >= self._due:
            self._offer()
            if self._searcher.best.choices:
                self._due = time.monotonic() + _OFFER_SECONDS

    def close(self) -> None:
        """Waits for the last candidate's check, and for those of its repairs."""
        for _ in range(_LAST_TRACES):
            self._offer()
            self._take(self._frame.await_validation())
            if self._offered is self._searcher.best:
                break
        dropped = [describe(*each) for each in self._searcher.barred]
        self._frame.describe(levers=lever_table(self._searcher, self._sound), dropped=dropped)

    def _offer(self) -> None:
        searcher = self._searcher
        if searcher.best is not self._offered:
            self._offered = self._waiting[searcher.round] = searcher.best
            self._frame.publish(searcher.policy())
            self._frame.describe(levers=lever_table(searcher, searcher.best))
        self._save()

    def _take(self, reports: Iterable[Report]) -> None:
        for report in reports:
            candidate = self._waiting.get(report.step)
            if candidate is None or report.policy_digest != self._digest(candidate, report.step):
                continue
            self._waiting = {n: each for n, each in self._waiting.items() if n > report.step}
            if not report.failed:
                self._sound = candidate
            elif found := _culprit(self._sound.choices, candidate.choices, self._passes):
                _log.warning("The check fails with %s, so that is dropped.", describe(*found))
                self._searcher.bar(*found, self._sound)
                self._waiting.clear()
            else:
                _log.warning("The check failed, and then passed on the same binary. Is it flaky?")
                self._searcher.round += 1
                self._offered = None

    def _digest(self, candidate: Candidate, step: int) -> str:
        return digest(policy_of(candidate.choices, self._scorer.plain, step).to_bytes())

    def _passes(self, choices: Choices) -> bool:
        (build,) = self._searcher.build([choices])
        return build is not None and not isinstance(
            self._scorer.check(build, self._frame.run), Problem
        )


def _culprit(
    sound: Choices, broken: Choices, passes: Callable[[Choices], bool]
) -> tuple[Key, Any] | None:
    """The first change on the way from `sound` to `broken` that fails, or None if none does now."""
    changes = list(difference(sound, broken).items())
    if not changes or passes(broken):
        return None
    good, bad = 0, len(changes)
    while bad - good > 1:
        middle = (good + bad) // 2
        if passes(changed(sound, dict(changes[:middle]))):
            good = middle
        else:
            bad = middle
    return changes[good]
