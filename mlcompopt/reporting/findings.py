"""The words and the tables that the terminal and report.html have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlcompopt.reporting.record import RunRecord
from mlcompopt.validation import Problem, Report, Sizes

_TREND_REPORTS = 8
_STILL_GAINING = 0.002


@dataclass(frozen=True)
class Row:
    """One way of compiling one corpus. The default's reductions are None."""

    corpus: str
    inliner: str
    size: int
    reduction: float | None
    linked_size: int
    linked_reduction: float | None


def saving(reduction: float | None) -> str:
    """A reduction as the share saved: 0.05 is `5.0%`, and growth is negative."""
    return "" if reduction is None else f"{reduction + 0.0:.1%}"


def rows(report: Report) -> list[Row]:
    """Up to three rows for each corpus, and for their total. A group's first has its name."""
    groups = list(report.corpora.items())
    if len(groups) > 1:
        groups.append(("total", report.sizes))
    return [row for name, sizes in groups for row in _group(name, sizes, report.threshold)]


def _group(name: str, s: Sizes, threshold: int | None) -> list[Row]:
    group = [Row(name, "default", s.default_size, None, s.default_linked_size, None)]
    if s.threshold_size is not None and s.threshold_linked_size is not None:
        objects = s.threshold_size, s.threshold_reduction
        linked = s.threshold_linked_size, s.threshold_linked_reduction
        group.append(Row("", f"threshold {threshold}", *objects, *linked))
    policy = s.policy_size, s.reduction, s.policy_linked_size, s.linked_reduction
    return [*group, Row("", "policy", *policy)]


def verdict(run: RunRecord) -> list[str]:
    """Is it good, and can I stop? The first sentence is the headline."""
    best = run.best
    if not run.reports:
        validated = run.facts.get("validated", run.folder.validation_cache.is_dir())
        pending = validated and not run.facts.get("stop_reason")
        said = [
            "No snapshot has been validated yet."
            if pending
            else "There was no validation, so no held-out figure chose this policy."
        ]
    elif best is None:
        said = [
            "There is no best policy: under every validated snapshot, some module failed.",
            "Whatever is in best_policy has not passed validation.",
        ]
    elif best.linked_reduction <= 0:
        said = [
            "No policy beat clang's default inliner on the held-out code.",
            f"The best, from round {best.step}, is {_compared(best.linked_reduction)} once linked.",
            *_against_threshold(best),
        ]
    else:
        said = [
            f"The best policy makes held-out code {_compared(best.linked_reduction)} once linked.",
            *_against_threshold(best),
        ]
    if test := run.test:
        tuned = test.sizes.threshold_linked_reduction
        said.append(
            "On the test data, which had no part in choosing it, the policy's code is "
            + _compared(test.linked_reduction)
            + ("." if tuned is None else f", and the threshold's is {_compared(tuned)}.")
        )
    return said + _trend(run)


def _compared(reduction: float) -> str:
    if not reduction:
        return "the same size"
    digits = 1 if abs(reduction) >= 0.001 else 3
    return f"{abs(reduction):.{digits}%} {'smaller' if reduction > 0 else 'larger'}"


def _against_threshold(report: Report) -> list[str]:
    tuned = report.sizes.threshold_linked_reduction
    if tuned is None:
        return []
    flag = f"The best single flag, -mllvm -inline-threshold={report.threshold}, makes it"
    wins = tuned > 0 and tuned >= report.linked_reduction
    return [f"{flag} {_compared(tuned)}{', and no policy has beaten that' if wins else ''}."]


def _trend(run: RunRecord) -> list[str]:
    if run.best is None or len(run.reports) < _TREND_REPORTS:
        return []
    last = run.reports[-1].step
    earlier = [r.linked_reduction for r in run.reports if r.step <= last * 2 / 3 and not r.failed]
    if not earlier:
        return []
    gain = run.best.linked_reduction - max(earlier)
    if gain >= _STILL_GAINING:
        return [f"The last third of the run gained {gain * 100:.1f} points, so more may help."]
    return ["The last third of the run gained little or nothing."]


def remarks(report: Report) -> list[str]:
    """What a reader must know to trust the report's figures."""
    low, high = report.reduction_interval
    said = []
    if report.sizes.modules > 1:
        said.append(
            f"Over {report.sizes.modules:,} modules, the 95% interval for the saving in object "
            f"size is {saving(low)} to {saving(high)}."
        )
    if report.failed:
        names = _named(report.failures, report.failed)
        said.append(f"Failed under the policy, and counted at the default's size: {names}.")
    if report.left_out:
        names = _named(report.left_out_modules, report.left_out)
        said.append(f"Left out, as plain clang fails there: {names}.")
    if report.overlapping:
        said.append(f"Modules left out for being in the training data: {report.overlapping:,}.")
    if report.unlinked:
        said.append(f"Can't be linked, so object sizes stand in: {', '.join(report.unlinked)}.")
    return said


def run_remarks(run: RunRecord) -> list[str]:
    if failed := sum(bool(report.failed) for report in run.reports):
        return [
            f"{failed} of {len(run.reports)} snapshots could not be the best, since something "
            "failed under them. validation.jsonl says what."
        ]
    return []


def _named(problems: Sequence[Problem], count: int) -> str:
    names = ", ".join(problem.subject for problem in problems[:5])
    return f"{names} and {count - 5:,} more" if count > 5 else names
