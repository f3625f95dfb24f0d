"""Reads a run's folder, which may be written to at the same time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.measure.explanation import Explanation
from mlcompopt.measure.ladder import MeasuredRung
from mlcompopt.measure.report import Report
from mlcompopt.pool import CallStats
from mlcompopt.run.folder import FORMAT_VERSION, LoggedRound, RunFolder
from mlcompopt.validation.history import current_reports, read_reports
from mlcompopt.validation.lending.timeline import StoredTimeline

T = TypeVar("T")

_ADVICE = "Delete the file, and resume the run to have it written anew."

_log = logging.getLogger(__name__)


class Point(NamedTuple):
    """A policy under front/."""

    name: str
    size: int
    instructions: int


@dataclass(frozen=True)
class RunDescription:
    """What the reports take from run.json."""

    compiler: str = ""
    validated: bool | None = None
    stop_reason: str | None = None
    explanation: Explanation | None = None
    levers: Sequence[tuple[str, int, str]] = ()
    choices: Sequence[tuple[str, int | None, str]] = ()
    next_step: int = 0
    command: str = ""
    switches: Sequence[MeasuredRung] = ()
    is_checked: bool = False
    """Whether the run has a check, which the rungs and the front have then passed."""
    dropped: Sequence[str] = ()
    refusals: Sequence[str] = ()
    trials: int | None = None
    candidates: Sequence[tuple[int, int]] = ()
    """The bytes and executed instructions of a search's builds, if it has a workload."""
    front: Sequence[Point] = ()
    patience: int | None = None
    min_gain: float = 0.0


@dataclass(frozen=True)
class PoolUsage:
    """Sums over a pool's calls."""

    calls: int
    running_seconds: float
    paused_seconds: float
    queued_seconds: float
    cpu_seconds: float
    cancelled: int
    timed_out: int

    @classmethod
    def of(cls, stats: CallStats) -> Self:
        sums, outcomes = stats.totals, stats.outcomes
        seconds = sums.running_seconds, sums.paused_seconds, sums.queued_seconds, sums.cpu_seconds
        return cls(stats.calls, *seconds, outcomes.get("cancelled", 0), outcomes.get("timeout", 0))


@dataclass(frozen=True)
class _StoredPool:
    total: CallStats


@dataclass(frozen=True)
class _StoredStats:
    pools: dict[str, _StoredPool]


@dataclass(frozen=True)
class RunRecord:
    """Whatever the run has written so far."""

    folder: RunFolder
    facts: RunDescription
    rounds: Sequence[LoggedRound]
    reports: Sequence[Report]
    """Those that compare with the latest, oldest first."""
    best: Report | None
    test: Report | None

    @classmethod
    def read(cls, root_dir: Path) -> Self:
        folder = RunFolder(root_dir)
        logs = folder.description, folder.training_log, folder.validation_log
        if not any(path.is_file() for path in logs):
            raise UserError(
                f"{root_dir} holds no training run. Give the --root_dir of `mlcompopt train`."
            )
        facts, test = RunDescription(), None
        if folder.description.exists():
            facts = records.load(RunDescription, folder.description, FORMAT_VERSION, _ADVICE)
        # Once a run goes on without validation, its reports no longer speak of its best policy.
        reports = [] if facts.validated is False else current_reports(list(read_reports(root_dir)))
        best = next((report for report in reversed(reports) if report.best), None)
        if folder.test.exists():
            test = records.load(Report, folder.test, FORMAT_VERSION, _ADVICE)
        # A resumed run may have found a better policy than the one that was tested.
        if test and best and best.policy_digest != test.policy_digest:
            test = None
        return cls(folder, facts, [each for each, _ in folder.rounds()], reports, best, test)

    @property
    def rivals(self) -> dict[str, Report]:
        """The latest report of each, by its role."""
        return {report.role: report for report in self.reports if report.role}

    @property
    def best_trained(self) -> Report | None:
        """The best of the snapshots after the start, whether or not a rival beats it."""
        trained = (report for report in self.reports if not (report.role or report.failed))
        if self.best and not self.best.role:
            return self.best
        return max(trained, key=lambda report: report.score, default=None)

    def timeline(self) -> StoredTimeline | None:
        return _optional(StoredTimeline, self.folder.timeline)

    def pools(self) -> dict[str, PoolUsage]:
        """Since the run was last started."""
        stats = _optional(_StoredStats, self.folder.stats)
        return {name: PoolUsage.of(p.total) for name, p in stats.pools.items()} if stats else {}


def _optional(model: type[T], path: Path) -> T | None:
    try:
        if path.exists():
            return records.load(model, path, FORMAT_VERSION, "It is left out.")
    except UserError as error:
        _log.warning("%s", error)
    return None
