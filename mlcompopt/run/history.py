"""validation.jsonl and best_policy/, which must agree whenever the run is killed.

A new best policy is stored first, and its line is appended after. So the folder holds either the
policy of the last line marked `best`, or a better one that has no line yet and is scored again.
A best policy whose score no longer compares is first copied to earlier_best/, and competes again.
"""

import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.measure.report import FORMAT_VERSION, Report
from mlcompopt.measure.store import digest
from mlcompopt.run.folder import RunFolder
from mlcompopt.toolchains.policy import Policy

_log = logging.getLogger(__name__)


def read_reports(root_dir: Path) -> Iterator[Report]:
    """The run's reports, oldest first. A last line that is still being written is passed over."""
    path = RunFolder(root_dir).validation_log
    return (report for report, _ in records.read_lines(Report, path, FORMAT_VERSION))


class History:
    """The best report so far, and how many have come since."""

    def __init__(self, root_dir: Path) -> None:
        self.best: Report | None = None
        self.since_best = 0
        self._folder = RunFolder(root_dir)
        self._earlier = list(read_reports(root_dir))
        self._known: set[tuple[str, int | None]] = set()
        self._latest: tuple[str, int | None] | None = None
        self._unwritten = b""

    def resume(self, baseline_key: str) -> list[Policy]:
        """Takes up the earlier reports, if they were measured against this same baseline.

        Returns the stored policies that may be the best, and whose scores aren't known.
        """
        comparable = current_reports(self._earlier, baseline_key)
        best = next((report for report in reversed(comparable) if report.best), None)
        stored = _load(self._folder.best_policy)
        rivals = [_load(path) for path in sorted(self._folder.earlier_best.glob("round-*"))]
        if stored and best and best.policy_digest == digest(stored.to_bytes()):
            self.best = best
            self.since_best = next(n for n, r in enumerate(reversed(comparable)) if r.best)
            beaten = [r for r in comparable if not (r.failed or r.beats(best))]
            self._known = {(r.policy_digest, r.threshold) for r in beaten}
        elif stored:
            if self._earlier and not comparable:
                _log.info("The held-out modules or the compiler have changed. Scoring anew.")
            set_aside_best(self._folder)
            rivals.insert(0, stored)
        self._earlier = []
        scored = {policy_digest for policy_digest, _ in self._known}
        distinct = {digest(policy.to_bytes()): policy for policy in rivals if policy}
        return [policy for key, policy in distinct.items() if key not in scored]

    def depose(self) -> None:
        """The best policy has failed. It stays in its folder only until another is scored."""
        self.best, self.since_best = None, 0
        self._known.clear()

    def knows(self, policy: Policy, threshold: int | None) -> bool:
        """Whether the log already has this very snapshot, as it may after a resume."""
        key = digest(policy.to_bytes()), threshold
        return key == self._latest or key in self._known

    def add(self, report: Report, policy: Policy) -> Report:
        """Stores the policy if it is the best, and returns the report that `flush` will log."""
        report = dataclasses.replace(report.abridged(), best=report.beats(self.best))
        if report.best:
            policy.save(self._folder.best_policy)
            self.best = report
        self.since_best = 0 if report.best else self.since_best + 1
        self._latest = None if report.failed else (report.policy_digest, report.threshold)
        self._unwritten += json.dumps(report.to_json()).encode() + b"\n"
        return report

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


def set_aside_best(folder: RunFolder) -> Path | None:
    """Copies the best policy to where it is safe, if validation chose it, and says where."""
    chosen = {report.step for report in read_reports(folder.root) if report.best}
    policy = _load(folder.best_policy) if chosen else None
    if policy is None or policy.step not in chosen:
        return None
    path = folder.earlier_best / f"round-{policy.step}-{digest(policy.to_bytes())[:8]}"
    folder.earlier_best.mkdir(exist_ok=True)
    policy.save(path)
    return path


def _load(path: Path) -> Policy | None:
    try:
        return Policy.load(path) if path.exists() else None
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
