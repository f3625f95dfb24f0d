"""The search as an optimizer: its start, when it stops, and what it does if validation objects."""

import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlcompopt.base import records
from mlcompopt.measure.report import Report
from mlcompopt.measure.store import digest
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.optimizers.protocol import InRounds, Round, Steps, Stop
from mlcompopt.optimizers.search.choices import (
    ADVISORS,
    NETWORK,
    PIPELINE,
    Choices,
    Key,
    changed,
    describe,
    difference,
)
from mlcompopt.optimizers.search.lever import Lever, Solution, Subject
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.searcher import Searcher
from mlcompopt.optimizers.search.state import ADVICE, FILE_NAME, SearchState
from mlcompopt.toolchains.policy import Policy

EARLIER, BUILTIN, RUNGS = "earlier", "builtin", "rungs"
_CLOSING_ROUNDS = 2.2
"""With time for fewer rounds than this, the search only confirms what it has found."""
_LISTED_REFUSALS = 20
_OUTAGE_SECONDS, _RETRY_SECONDS = 120, 1
"""How long the check may fail on the user's own build, and how often it is tried meanwhile."""

_log = logging.getLogger(__name__)


class LocalSearch(InRounds):
    """An `Optimizer`. It starts from the best of `starts`, and failing those from `builtin`."""

    def __init__(
        self,
        subject: Subject,
        levers: Mapping[str, Lever],
        pace: Pace,
        width: int,
        starts: Sequence[Choices] = (),
        builtin: Choices | None = None,
    ) -> None:
        self._levers, self._pace, self._starts, self._builtin = levers, pace, starts, builtin
        self._subject, self._searcher = subject, Searcher(subject, levers, pace, width)
        self._restored = SearchState()
        self._has_started = self._has_closed = False
        self._sound = self._searcher.best
        """The latest solution that validation has passed."""
        self._suspect: Solution | None = None
        self._offered: tuple[Solution, Policy] | None = None
        self._waiting: dict[str, Solution] = {}  # Holding a build spares validation from it.

    def best(self) -> Policy | None:
        if not self._has_started:
            return None
        best = self._searcher.best
        if self._offered is None or self._offered[0] is not best:
            self._offered = best, self._searcher.policy(best.choices)
            self._waiting[digest(self._offered[1].to_bytes())] = best
        return self._offered[1]

    def review(self, report: Report) -> bool:
        if self._suspect or report.policy_digest not in self._waiting:
            return bool(self._suspect)
        while True:  # Those that came before it have been passed over.
            key = next(iter(self._waiting))
            solution = self._waiting.pop(key)
            if key == report.policy_digest:
                break
        if report.failed:
            self._suspect = solution
        else:
            self._sound = solution
        return bool(self._suspect)

    def facts(self) -> Mapping[str, Any]:
        searcher = self._searcher
        subject = self._subject
        gains = Counter(
            searcher.gains, **{RUNGS: subject.objective.gain(subject.baseline, subject.start)}
        )
        return {
            "levers": _lever_table(gains, searcher.best.choices, str(subject.empty.tuning.extra)),
            "candidates": searcher.front.tried,
            "dropped": [describe(*each) for each in searcher.barred],
            "refusals": list(searcher.refusals)[:_LISTED_REFUSALS],
            "trials": searcher.builds,
        }

    def front(self) -> list[tuple[Policy, int, int]]:
        """The policies that none beats in both, with their bytes and executed instructions."""
        front, policy = self._searcher.front, self._searcher.policy
        return [(policy(each.choices), *front.point(each.build)) for each in front.solutions]

    def state(self) -> SearchState:
        searcher = self._searcher
        return dataclasses.replace(
            self._restored,
            round=searcher.round,
            builds=searcher.builds,
            elapsed_seconds=self._pace.budget.elapsed_seconds,
            gains=dict(searcher.gains),
            barred=[each for each in searcher.barred if each[0] != NETWORK],
            levers={name: lever.state() for name, lever in self._levers.items()},
        )

    def restore(self, state: SearchState) -> None:
        self._restored, searcher = state, self._searcher
        searcher.round, searcher.builds = state.round, state.builds
        searcher.gains, searcher.barred = Counter(state.gains), list(state.barred)
        for name, lever in self._levers.items():
            if name in state.levers:
                origin = f'{FILE_NAME}, under "levers.{name}"'
                lever.restore(records.parse(lever.state_model, state.levers[name], origin, ADVICE))

    def _round(self) -> Steps[Round | Stop]:
        searcher, pace = self._searcher, self._pace
        if not self._has_started:
            with contextlib.suppress(OutOfTimeError):
                yield from searcher.start_from(self._starts, EARLIER)
                if self._builtin and not searcher.best.choices and pace.budget.left > 0:
                    yield from searcher.start_from([self._builtin], BUILTIN, pace.budget.cutoff)
            self._has_started = True
        elif self._suspect:
            if time.monotonic() >= pace.budget.cutoff:
                return Stop("time budget")
            if not (yield from self._await_baseline()):
                _log.warning("The check keeps failing on your own build, so the search stops.")
                return Stop("check")
            yield from self._repair(self._suspect)
        elif not pace.has_rounds_left:
            return Stop("rounds")
        elif self._has_closed:
            return Stop("time budget")
        else:
            started, closing = time.monotonic(), not pace.has_time_for(_CLOSING_ROUNDS)
            if not (yield from searcher.step(closing)):
                return Stop("time budget" if closing else "nothing left to try")
            # What has been found is confirmed even past the deadline, or it would be lost.
            self._has_closed = closing and not pace.has_time_for(1)
            pace.count_round(started)
        searcher.round += 1
        return Round(searcher.round, searcher.builds, {"size": searcher.best.build.size})

    def _await_baseline(self) -> Steps[bool]:
        """While the check fails on the user's own build, its failures say nothing of a choice."""
        limit = min(time.monotonic() + _OUTAGE_SECONDS, self._pace.budget.cutoff - _RETRY_SECONDS)
        while not (yield from self._searcher.passes({})):
            if time.monotonic() >= limit:
                return False
            time.sleep(_RETRY_SECONDS)
        return True

    def _repair(self, suspect: Solution) -> Steps[None]:
        """Finds by bisection the choice that fails the check, and drops it."""
        if found := (
            yield from culprit(self._sound.choices, suspect.choices, self._searcher.passes)
        ):
            _log.warning("The check fails with %s, so that is dropped.", describe(*found))
            self._waiting.clear()
            self._suspect = self._offered = None
            yield from self._searcher.bar(*found, self._sound)
        else:
            _log.warning("The check failed, and then passed on the same binary. Is it flaky?")
        self._suspect = self._offered = None


def culprit(
    sound: Choices, broken: Choices, passes: Callable[[Choices], Steps[bool]]
) -> Steps[tuple[Key, Any] | None]:
    """The first change on the way from `sound` to `broken` that fails, or None if none does now."""
    changes = list(difference(sound, broken).items())
    if (yield from passes(broken)) or not changes:
        return None
    good, bad = 0, len(changes)
    while bad - good > 1:
        middle = (good + bad) // 2
        if (yield from passes(changed(sound, dict(changes[:middle])))):
            good = middle
        else:
            bad = middle
    # The check itself may have been failing meanwhile, or may have just recovered.
    if not (yield from passes({})) or (yield from passes(changed(sound, dict(changes[:bad])))):
        return None
    return changes[good]


def _lever_table(
    gains: Mapping[str, int], choices: Choices, flags: str
) -> list[tuple[str, int, str]]:
    """For each lever: its name, what it gave, and what of it is in the policy."""
    counts = Counter(key[0] for key in choices)
    inlined = sum(value is True for value in choices.values())
    files = len({key[1] for key in choices if key[0] == "file"})
    options = counts["option"] + counts["prelink"]
    functions = len({key[1] for key in choices if key[0] == "function"})
    passes = [value for key, value in choices.items() if key[0] == "pass"]
    allocated = len({key[1] for key in choices if key[0] in ADVISORS and key[1]})
    rows = [
        ("the ladder", gains[RUNGS], flags),
        ("an earlier policy", gains[EARLIER], ""),
        ("the builtin policy", gains[BUILTIN], ""),
        (
            "passes",
            gains["pipeline"] + gains["pass"],
            ",".join(filter(None, [choices.get(PIPELINE), *passes])),
        ),
        ("options", gains["option"] + gains["prelink"], f"{options} set"),
        ("options for single files", gains["file"], f"{files} with their own"),
        ("options for single functions", gains["function"], f"{functions} with their own"),
        (
            "register allocation",
            sum(gains[n] for n in ADVISORS),
            f"{allocated} functions with their own weights",
        ),
        ("size levels", gains["level"], f"{counts['level']} functions at the other one"),
        ("network", gains["network"], "in use" if NETWORK in choices else "not in use"),
        (
            "answers",
            gains["answer"],
            f"{inlined} inlined, {counts['answer'] - inlined} left as calls",
        ),
    ]
    return [row for row in rows if row[1]]
