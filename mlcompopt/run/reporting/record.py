"""Reads a run's folder, which may be written to at the same time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.measure.explanation import Explanation
from mlcompopt.measure.ladder import MeasuredRung
from mlcompopt.measure.report import Report
from mlcompopt.run.folder import FORMAT_VERSION, LoggedRound, RunFolder
from mlcompopt.run.history import current_reports, read_reports
from mlcompopt.run.lending.timeline import StoredTimeline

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

    def timeline(self) -> StoredTimeline | None:
        path = self.folder.timeline
        try:
            if path.exists():
                return records.load(StoredTimeline, path, FORMAT_VERSION, "It is left out.")
        except UserError as error:
            _log.warning("%s", error)
        return None
