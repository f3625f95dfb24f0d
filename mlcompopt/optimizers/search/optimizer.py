"""The search as an optimizer: its start, when it stops, and what it does if validation objects."""

import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlcompopt.base import records
from mlcompopt.measure.fitting import with_results
from mlcompopt.measure.report import Report
from mlcompopt.measure.store import digest
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.optimizers.protocol import InRounds, Round, Steps, Stop
from mlcompopt.optimizers.search.accounts import (
    AUDIT,
    BUILTIN,
    EARLIER,
    PADDING,
    RUNGS,
    choice_table,
    lever_table,
)
from mlcompopt.optimizers.search.audit import Audit
from mlcompopt.optimizers.search.choices import (
    NETWORK,
    OUTLINING,
    Choices,
    Key,
    changed,
    describe,
    difference,
)
from mlcompopt.optimizers.search.lever import Lever, SearchProblem, Solution
from mlcompopt.optimizers.search.searcher import Searcher
from mlcompopt.optimizers.search.state import ADVICE, FILE_NAME, SearchState
from mlcompopt.toolchains.policy import Policy

_CLOSING_ROUNDS = 2.2
"""With time for fewer rounds than this, the search only confirms what it has found."""
_LISTED_REFUSALS = 20
_OUTAGE_SECONDS, _RETRY_SECONDS = 120, 1
"""How long the check may fail on the user's own build, and how often it is tried meanwhile."""

_log = logging.getLogger(__name__)


class LocalSearch(InRounds):
    """An `Optimizer`. It starts from the best of `starts`, and failing those from `builtin`.

    If its policies are fitted to the programs, it takes validation's objections to heart. Those of
    held-out programs must teach it nothing.
    """

    def __init__(
        self,
        problem: SearchProblem,
        levers: Mapping[str, Lever],
        width: int,
        starts: Sequence[Choices] = (),
        builtin: Choices | None = None,
    ) -> None:
        self._levers, self._pace, self._starts, self._builtin = (
            levers,
            problem.pace,
            starts,
            builtin,
        )
        self._problem, self._searcher = problem, Searcher(problem, levers, width)
        self._trials = self._searcher.trials
        self._audit, self._audited = Audit(problem, self._trials, width), self._searcher.best
        self._restored = SearchState()
        self._has_started = self._has_news = False
        self._stop: Stop | None = None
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
            self._offered = best, self._policy(best)
            if self._problem.empty.config.is_fitted:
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
        searcher, problem = self._searcher, self._problem
        best, objective = searcher.best, problem.objective
        gains = Counter(searcher.gains, **{RUNGS: objective.gain(problem.baseline, problem.start)})
        total = objective.metric.cost(problem.baseline) - objective.metric.cost(best.build)
        gains[PADDING] = total - gains.total()
        programs = (each.program for each in best.build.each if each.program)
        return {
            "levers": lever_table(gains, best.choices, str(problem.empty.config.extra)),
            "choices": choice_table(best, self._audit.savings, searcher.found)
            if self._stop
            else [],
            "candidates": self._trials.front.tried,
            "dropped": [describe(*each) for each in searcher.barred],
            "refusals": list(searcher.refusals)[:_LISTED_REFUSALS],
            "trials": self._trials.count,
            "next_step": max((each.link.footprint.next_step for each in programs), default=0),
        }

    def front(self) -> list[tuple[Policy, int, int]]:
        """The policies that none beats in both, with their bytes and executed instructions."""
        front = self._trials.front
        return [(self._policy(each), *front.point(each.build)) for each in front.solutions]

    def state(self) -> SearchState:
        searcher = self._searcher
        return dataclasses.replace(
            self._restored,
            round=self._trials.round,
            builds=self._trials.count,
            elapsed_seconds=self._pace.budget.elapsed_seconds,
            gains=dict(searcher.gains),
            barred=[each for each in searcher.barred if each[0] not in (NETWORK, OUTLINING)],
            levers={name: lever.state() for name, lever in self._levers.items()},
        )

    def restore(self, state: SearchState) -> None:
        self._restored, searcher = state, self._searcher
        self._trials.round, self._trials.count = state.round, state.builds
        searcher.gains, searcher.barred = Counter(state.gains), list(state.barred)
        for name, lever in self._levers.items():
            if name in state.levers:
                origin = f'{FILE_NAME}, under "levers.{name}"'
                lever.restore(records.parse(lever.state_model, state.levers[name], origin, ADVICE))

    def _policy(self, solution: Solution) -> Policy:
        policy = self._trials.policy(solution.choices)
        if not policy.config.is_fitted:
            return policy
        return with_results(policy, self._problem.baseline.each, solution.build.each)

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
            is_outage = not (yield from self._trials.passes({}))
            if is_outage and not (yield from self._await_baseline()):
                _log.warning("The check keeps failing on your own build, so the search stops.")
                return Stop("check")
            yield from self._repair(self._suspect, is_outage)
        elif self._stop is None:
            yield from self._search()
        if self._stop and self._audited is not searcher.best and not self._suspect:
            self._audited = searcher.best
            self._audited = searcher.best = yield from self._audit.run(searcher.best)
            searcher.balance(AUDIT)
        elif self._stop and not self._has_news:
            return self._stop
        self._has_news = False
        self._trials.round += 1
        return Round(self._trials.round, self._trials.count, {"size": searcher.best.build.size})

    def _search(self) -> Steps[None]:
        """One step, or else the reason to stop."""
        pace, started = self._pace, time.monotonic()
        audits = self._audit.rounds_for(self._searcher.best)
        closing = not pace.has_time_for(_CLOSING_ROUNDS, audits)
        if not pace.has_rounds_left:
            self._stop = Stop("rounds")
        elif not (yield from self._searcher.step(closing)):
            self._stop = Stop("time budget" if closing else "nothing left to try")
        else:
            pace.count_round(started)
            # What has been found is confirmed even past the deadline, or it would be lost.
            if closing and not pace.has_time_for(1, audits):
                self._stop, self._has_news = Stop("time budget"), True

    def _await_baseline(self) -> Steps[bool]:
        """While the check fails on the user's own build, its failures say nothing of a choice."""
        limit = min(time.monotonic() + _OUTAGE_SECONDS, self._pace.budget.cutoff - _RETRY_SECONDS)
        while not (yield from self._trials.passes({})):
            if time.monotonic() >= limit:
                return False
            time.sleep(_RETRY_SECONDS)
        return True

    def _repair(self, suspect: Solution, is_outage: bool) -> Steps[None]:
        """Finds by bisection the choice that fails the check, and drops it."""
        found = None
        if not is_outage:
            found = yield from culprit(self._sound.choices, suspect.choices, self._trials.passes)
        self._waiting.clear()
        self._suspect = self._offered = None
        self._has_news = True
        if found:
            _log.warning("The check fails with %s, so that is dropped.", describe(*found))
            yield from self._searcher.bar(*found, self._sound)
        else:
            _log.warning("The check failed, and no choice is to blame. That binary isn't used.")
            self._searcher.best = self._sound
            self._searcher.balance(AUDIT)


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
