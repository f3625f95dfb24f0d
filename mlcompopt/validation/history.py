"""validation.jsonl, snapshots/ and best_policy/, which must agree whenever the run is killed.

A new best policy is stored first, and its line is appended after. So the folder holds either the
policy of the last line marked `best`, or a better one that has no line yet and is scored again.
A best policy whose score no longer compares is first copied to earlier_best/, and competes again.
A function can't be stored, so while one is the best there is no best_policy/.
"""

import dataclasses
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.measure.report import FORMAT_VERSION, START, Report
from mlcompopt.measure.store import digest
from mlcompopt.toolchains.foreign import (
    MODEL_FILE,
    ForeignPolicy,
    FunctionPolicy,
    load_stored,
)
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.folder import ValidationFolder
from mlcompopt.validation.statistics import lead_of

EARLIER_BEST = "best so far"

_log = logging.getLogger(__name__)


def read_reports(root_dir: Path) -> Iterator[Report]:
    """The run's reports, oldest first. A last line that is still being written is passed over."""
    path = ValidationFolder(root_dir).validation_log
    return (report for report, _ in records.read_lines(Report, path, FORMAT_VERSION))


class History:
    """The best report so far, the rivals' reports, and how long ago a snapshot last gained."""

    def __init__(self, folder: ValidationFolder, min_gain: float = 0.0) -> None:
        self.best: Report | None = None
        self.best_policy: Policy | None = None
        self.since_gain = 0
        self._folder, self._min_gain = folder, min_gain
        self._earlier = list(read_reports(folder.root))
        self.has_snapshots = any(report.is_snapshot for report in self._earlier)
        # What the run itself puts there from now on is submitted too, and is no earlier policy.
        self._had_best = folder.best_policy.exists()
        self._rivals: dict[str, Report] = {}
        self._score_to_beat = -math.inf
        self._known: dict[tuple[str, int | None], Report] = {}
        self._latest: tuple[str, int | None] | None = None
        self._unwritten = b""

    def resume(self, basis: str) -> list[tuple[str, Policy]]:
        """Takes up the earlier reports, if they were measured on this same basis.

        Returns the stored policies that may be the best, each with its role if it has one.
        """
        comparable = current_reports(self._earlier, basis)
        best = next((report for report in reversed(comparable) if report.best), None)
        stored = _load(self._folder.best_policy) if self._had_best else None
        candidates = [_load(path) for path in sorted(self._folder.earlier_best.glob("round-*"))]
        if best and (best.policy_digest == _digest(stored) if stored else best.is_function):
            self.best, self.best_policy = best, stored
            for report in comparable:
                self._note(report)
            beaten = (r for r in comparable if not (r.failed or r.beats(best)))
            self._known = {(r.policy_digest, r.threshold): r for r in beaten}
        elif stored:
            if self._earlier and not comparable:
                _log.info("The held-out modules or the compiler have changed. Scoring anew.")
            set_aside_best(self._folder)
            candidates.insert(0, stored)
        starts = [r.snapshot for r in self._earlier if r.role == START and r.snapshot]
        start = _load(self._folder.root / starts[-1]) if starts else None
        self._earlier = []
        scored = {policy_digest for policy_digest, _ in self._known}
        distinct = {_digest(policy): ("", policy) for policy in candidates if policy}
        distinct |= {_digest(start): (START, start)} if start else {}
        return [each for key, each in distinct.items() if key not in scored]

    def depose(self) -> None:
        """The best policy has failed. It stays in its folder only until another is scored."""
        self.best = self.best_policy = None
        self.since_gain, self._score_to_beat = 0, -math.inf
        self._known.clear()
        self._rivals.clear()

    def knows(self, policy: Policy, threshold: int | None, role: str = "") -> bool:
        """Whether the log already has this very policy in that role, as it may after a resume."""
        key = _digest(policy), threshold
        if role in self._rivals:
            return self._rivals[role].policy_digest == key[0]
        if role:  # A search of an earlier release has no roles, and no use for them.
            return key in self._known and self._known[key].fitted
        return key == self._latest or key in self._known

    def add(self, report: Report, policy: Policy) -> Report:
        """Ranks and stores the policy, and returns the report that `flush` will log."""
        others = self._rivals | ({EARLIER_BEST: self.best} if self.best else {})
        leads = {
            name: lead_of(report.corpus_costs.values(), other.corpus_costs.values())
            for name, other in others.items()
            if not (report.fitted or name in report.against)
        }
        report = dataclasses.replace(
            report.abridged(),
            best=report.beats(self.best),
            against={**report.against, **leads},
            snapshot=self._keep(policy) if report.is_snapshot else "",
        )
        if report.best:
            self._store_best(policy)
            self.best, self.best_policy = report, policy
        self._note(report)
        self._latest = None if report.failed else (report.policy_digest, report.threshold)
        self._unwritten += json.dumps(report.to_json()).encode() + b"\n"
        return report

    def _note(self, report: Report) -> None:
        """Patience goes by the snapshots alone, so that a cold start may climb to its rivals."""
        if report.role:
            self._rivals[report.role] = report
        if not report.is_snapshot:
            return
        has_gained = not report.failed and report.score > self._score_to_beat
        if has_gained:
            self._score_to_beat = report.score + self._min_gain
        is_news = has_gained or (report.fitted and report.best)
        self.since_gain = 0 if is_news else self.since_gain + 1

    def _keep(self, policy: Policy) -> str:
        if isinstance(policy, FunctionPolicy):
            return ""
        return str(_store_in(self._folder.snapshots, policy).relative_to(self._folder.root))

    def _store_best(self, policy: Policy) -> None:
        """Only one policy.json can take another's place at a stroke."""
        folder = self._folder.best_policy
        if folder.exists() and (
            isinstance(policy, ForeignPolicy) or (folder / MODEL_FILE).exists()
        ):
            shutil.rmtree(old := folder.with_name(f".{folder.name}.old"), ignore_errors=True)
            shutil.rmtree(folder.rename(old))
        if not isinstance(policy, FunctionPolicy):
            policy.save(folder)

    def flush(self) -> None:
        """Appends the new lines to the log. On a full disk they are kept for the next try."""
        if not self._unwritten:
            return
        path = self._folder.validation_log
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            end = file.truncate(file.seek(_end_of_lines(file.fileno())))
            try:
                rest = self._unwritten
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError as error:
                file.truncate(end)
                raise OSError(error.errno, error.strerror, str(path)) from error
        self._unwritten = b""


def set_aside_best(folder: ValidationFolder) -> Path | None:
    """Copies the best policy to where it is safe, if validation chose it, and says where."""
    chosen = {report.step for report in read_reports(folder.root) if report.best}
    policy = _load(folder.best_policy) if chosen else None
    if policy is None or policy.step not in chosen:
        return None
    return _store_in(folder.earlier_best, policy)


def _store_in(folder: Path, policy: Policy) -> Path:
    path = folder / f"round-{policy.step}-{_digest(policy)[:8]}"
    if not path.exists():
        policy.save(path)
    return path


def _digest(policy: Policy) -> str:
    return digest(policy.to_bytes())


def _load(path: Path) -> Policy | None:
    try:
        return load_stored(path) if path.exists() else None
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # It may be whole, and must not be replaced.
            raise
        _log.warning("A stored policy is passed over: %s", error)
        return None


def current_reports(reports: list[Report], basis: str | None = None) -> list[Report]:
    """The reports since the last change of basis. Earlier figures don't compare with them."""
    basis = basis or (reports[-1].basis if reports else None)
    start = len(reports)
    while start and reports[start - 1].basis == basis:
        start -= 1
    return reports[start:]


def _end_of_lines(descriptor: int) -> int:
    """The offset after the last newline."""
    end = os.fstat(descriptor).st_size
    while end:
        start = max(end - 4096, 0)
        if (found := os.pread(descriptor, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end = start
    return 0
