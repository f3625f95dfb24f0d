"""Reads a run's folder, which may be written to at the same time."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json
from mlcompopt.measure.report import Report
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.history import current_reports, read_reports

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedRound:
    """What the report shows of a line of training.jsonl."""

    step: int
    compiles: int
    elapsed_seconds: float
    reduction: float | None


@dataclass(frozen=True)
class RunRecord:
    """Whatever the run has written so far."""

    folder: RunFolder
    facts: Mapping[str, Any]
    rounds: Sequence[LoggedRound]
    reports: Sequence[Report]
    """Those that compare with the latest, oldest first."""
    best: Report | None
    test: Report | None
    stats: Mapping[str, Any]
    timeline: Mapping[str, Any]

    @classmethod
    def read(cls, root_dir: Path) -> Self:
        folder = RunFolder(root_dir)
        logs = folder.description, folder.training_log, folder.validation_log
        if not any(path.is_file() for path in logs):
            raise UserError(
                f"{root_dir} holds no training run. Give the --root_dir of `mlcompopt train`."
            )
        facts = _optional(folder.description)
        # Once a run goes on without validation, its reports no longer speak of its best policy.
        validated = facts.get("validated", True)
        reports = current_reports(list(read_reports(root_dir))) if validated else []
        best = next((report for report in reversed(reports) if report.best), None)
        return cls(
            folder=folder,
            facts=facts,
            rounds=list(_rounds(folder.training_log)),
            reports=reports,
            best=best,
            test=_test(folder.test, best),
            stats=_optional(folder.stats),
            timeline=_optional(folder.timeline),
        )


def _optional(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise UserError(f"{path} is not a JSON object. Delete it, and the run will write it anew.")
    return stored


def _test(path: Path, best: Report | None) -> Report | None:
    if not (stored := _optional(path)):
        return None
    try:
        test = Report.from_json(stored)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a whole report. Delete it, or resume the run.") from error
    # A resumed run may have found a better policy than the one that was tested.
    return test if best is None or best.policy_digest == test.policy_digest else None


def _rounds(path: Path) -> Iterator[LoggedRound]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
                reduction = line.get("reduction")
                yield LoggedRound(
                    int(line["step"]),
                    int(line["compiles"]),
                    float(line["elapsed_seconds"]),
                    None if reduction is None else float(reduction),
                )
            except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
                if text.endswith(b"\n"):  # Otherwise it is still being written.
                    _log.warning("Line %d of %s is no round, and is ignored.", number, path)
