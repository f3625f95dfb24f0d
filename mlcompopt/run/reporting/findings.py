"""The verdict, the remarks and the rows of sizes that the terminal and report.html share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlcompopt.measure.objective import SIZE
from mlcompopt.measure.report import NO_POLICY, FunctionChange, ProgramReport, Report, Sizes
from mlcompopt.measure.trial import Problem
from mlcompopt.run.reporting import standings
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.memory import shortfall
from mlcompopt.toolchains.rungs import GIVES_UP

_TREND_REPORTS = 8
_SHOWN_REFUSALS, _SHOWN_NAMES = 5, 10
_FEW_TRIALS = 10
_STILL_GAINING = 0.002


@dataclass(frozen=True)
class SizeRow:
    """One way of compiling one corpus. The default's reductions are None."""

    corpus: str
    inliner: str
    size: int | None
    """None for a program, whose binary is all that counts."""
    reduction: float | None
    linked_size: int
    linked_reduction: float | None


def saving(reduction: float | None) -> str:
    """A reduction as the share saved: 0.05 is `5.0%`, and growth is negative."""
    return "" if reduction is None else f"{reduction + 0.0:.1%}"


def rows(report: Report) -> list[SizeRow]:
    """Up to three rows for each corpus, and for their total. A group's first has its name."""
    groups = list(report.corpora.items())
    if len(groups) == len(report.programs) == 1:
        groups = [(program.name, report.sizes) for program in report.programs.values()]
    if len(groups) > 1:
        groups.append(("total", report.sizes))
    found = [row for name, sizes in groups for row in _group(name, sizes, report.threshold)]
    return [replace(row, size=None, reduction=None) for row in found] if is_real(report) else found


def is_real(report: Report) -> bool:
    """Whether all of its linked sizes are those of real programs."""
    return report.programs.keys() == report.corpora.keys()


def title(report: Report) -> str:
    """Of the table of a run's best policy."""
    what = "Text and data" if is_real(report) else "Held-out size"
    which = f"round {report.step}" if report.is_snapshot else report.role
    return f"{what} in bytes, for the best policy ({which})"


def progress_line(report: Report) -> str:
    name = f"Round {report.step}" if report.is_snapshot else f"Rival ({report.role})"
    start = f"{name}, {'fitted' if report.fitted else 'held out'}"
    end = " (best so far)" if report.best else " (failed)" if report.failed else ""
    if (own := report.against.get(NO_POLICY)) and own.low is not None and own.value:
        score = f"score {report.score:.2%}, " if report.score != report.gain else ""
        end = f" ({score}95% interval {standings.span(own)}){end}"
    if report.for_speed:
        return f"{start}: {report.costs[1]:,} instructions, {report.gain:.2%} saved{end}"
    if report.metric != SIZE:
        return f"{start}: {report.gain:.2%} saved by {report.metric}{end}"
    if is_real(report):
        size = report.sizes.policy_linked_size
        fit = "".join(map(_fit, report.programs.values()))
        return f"{start}: {size:,} bytes, {report.linked_reduction:.2%} saved{fit}{end}"
    saved = f"{report.reduction:.2%} saved as objects, {report.linked_reduction:.2%} linked"
    return f"{start}: {saved}{end}"


def stop_cause(patience: int | None, min_gain: float) -> str:
    """Why validation has ended a run."""
    snapshots = f"{patience} validated snapshots in a row" if patience else "validated snapshots"
    if not min_gain:
        return f"{snapshots} gained nothing."
    return f"{snapshots} gained less than {100 * min_gain:g} points."


def _fit(program: ProgramReport) -> str:
    if program.overflow:
        return "".join(f", and it {shortfall(name, n)}" for name, n in program.overflow.items())
    return ", and it fits" if any(each.overflow for each in program.default_usage) else ""


def _subject(report: Report) -> str:
    if not is_real(report):
        count = report.sizes.modules
        return f"the {count:,} held-out modules" if count > 1 else "the 1 held-out module"
    names = [program.name for program in report.programs.values()]
    return " and ".join([", ".join(names[:-1]), names[-1]] if names[1:] else names)


def _standing(report: Report) -> str:
    """How far the headline's figure can be trusted."""
    if report.fitted:
        return "That figure is the real binary's. It is fitted to this program, not held out."
    if is_real(report):
        return "That figure is the real binary's, which was held out of training."
    return "That is an estimate for those modules, and not your program's saving."


def _group(name: str, s: Sizes, threshold: int | None) -> list[SizeRow]:
    group = [SizeRow(name, "default", s.default_size, None, s.default_linked_size, None)]
    if s.threshold_size is not None and s.threshold_linked_size is not None:
        objects = s.threshold_size, s.threshold_reduction
        linked = s.threshold_linked_size, s.threshold_linked_reduction
        group.append(SizeRow("", f"threshold {threshold}", *objects, *linked))
    policy = s.policy_size, s.reduction, s.policy_linked_size, s.linked_reduction
    return [*group, SizeRow("", "policy", *policy)]


def verdict(run: RunRecord) -> list[str]:
    """Is it good, and can I stop? The first sentence is the headline."""
    best = run.best
    if not run.reports:
        validated = run.facts.validated  # The first release didn't say.
        validated = run.folder.validation_cache.is_dir() if validated is None else validated
        pending = validated and not run.facts.stop_reason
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
    elif best.gain <= 0 and _was_cut_short(run):
        trials = run.facts.trials
        when = f"after only {trials} trial{'s' * (trials != 1)}" if trials else "before any trial"
        said = [
            f"The time budget ran out {when}, so the best policy leaves the build as it is.",
            "Run the same command with a larger --time_budget to go on.",
        ]
    elif best.gain <= 0:
        said = [
            f"No policy beat the default build on {_subject(best)}.",
            "The best policy leaves the build as it is."
            if best.fitted or best.role == NO_POLICY
            else f"The best, of round {best.step}, is {_compared(best.linked_reduction)} linked.",
            *_against_threshold(best),
        ]
    elif best.for_speed and best.fitted:
        said = [
            f"Under the best policy, {_subject(best)} executes {best.gain:.1%} fewer instructions, "
            f"and is {_compared(best.linked_reduction)}.",
            "That count is fitted to this workload. It leaves out caches, stalls and the kernel.",
        ]
    else:
        said = [_headline(best), _standing(best), *_against_threshold(best)]
    said = [*standings.nothing_added(run), *said]
    said += standings.grown_corpora(best) if best else []
    if step := run.facts.next_step:
        said.append(
            f"The image is padded. Its size falls again once {step:,} more bytes are saved."
        )
    if best and best.gain > 0 and _was_cut_short(run):
        said.append("The time budget ran out early in the search, so more should help.")
    if run.facts.stop_reason == "nothing left to try":
        return [*said, "The search stopped early, since it had nothing left to try."]
    if test := run.test:
        tuned, own = test.sizes.threshold_linked_reduction, standings.lead(test)
        said.append(
            "On the test data, which had no part in choosing it, the policy's code is "
            + _compared(test.linked_reduction)
            + ("." if tuned is None else f", and the threshold's is {_compared(tuned)}.")
        )
        if own.value and own.low is not None and not own.is_proven:
            said.append(f"That may be chance: its 95% interval is {standings.span(own)}.")
    if run.facts.stop_reason == "patience":
        cause = stop_cause(run.facts.patience, run.facts.min_gain)
        return [*said, f"Training stopped early, since {cause}"]
    return said + _trend(run)


def _headline(best: Report) -> str:
    """Of a policy that gains. A gain that may be chance is never stated bare."""
    subject = _subject(best)
    if best.for_speed:
        effect = f"has {subject} execute {best.gain:.1%} fewer instructions"
    elif best.metric != SIZE:
        effect = f"lowers the {best.metric} of {subject} by {best.gain:.1%}"
    else:
        effect = f"makes {subject} {_compared(best.linked_reduction)}"
        effect += "" if is_real(best) else " once linked"
    if best.fitted or not best.ranked:
        return f"The best policy {effect}."
    own = standings.lead(best)
    if own.low is None:
        return f"The best policy {effect}, but too little is held out to tell that from chance."
    interval = f"95% interval for its {standings.figure_name(best)} is {standings.span(own)}"
    if own.low > 0:
        return f"The best policy {effect}. The {interval}."
    return f"No gain is proven: the best policy {effect}, but the {interval}."


def larger_win(run: RunRecord) -> list[str]:
    """What the rungs that are only advice save, if that is more than the search does."""
    rows = [row for row in run.facts.switches[1:] if row.size]
    advised = [row for row in rows if not row.is_taken]
    if not (advised and run.best and rows[-1].size):
        return []
    own, taken = run.facts.switches[0].size or 0, [row.size or 0 for row in rows if row.is_taken]
    start = min([own, *taken])
    if start - rows[-1].size <= start - run.best.sizes.policy_linked_size:
        return []
    names = ",".join(row.name for row in rows if not row.is_taken or GIVES_UP[row.name])
    return [
        "The larger win is in the build's own flags: they make it "
        f"{_compared(1 - rows[-1].size / own)}.",
        f"The ladder says what they give up. To tune that build, add --rungs={names} to this "
        "command.",
    ]


def _was_cut_short(run: RunRecord) -> bool:
    trials = run.facts.trials
    return run.facts.stop_reason == "time budget" and trials is not None and trials < _FEW_TRIALS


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
    if wins:
        return [f"{flag} {_compared(tuned)}, and no policy has beaten that."]
    return [f"{flag} {_compared(tuned)}.{standings.against_threshold(report)}"]


def _trend(run: RunRecord) -> list[str]:
    if run.best is None or len(run.reports) < _TREND_REPORTS:
        return []
    last = max(report.step for report in run.reports)
    sound = [report for report in run.reports if report.is_snapshot and not report.failed]
    earlier = [report.gain for report in sound if report.step <= last * 2 / 3]
    if not earlier:
        return []
    gain = (run.best_trained or run.best).gain - max(earlier)
    if gain >= _STILL_GAINING:
        return [f"The last third of the run gained {gain * 100:.1f} points, so more may help."]
    return ["The last third of the run gained little or nothing."]


def remarks(report: Report) -> list[str]:
    """What a reader must know to trust the report's figures."""
    said = standings.interval_remarks(report)
    if not is_real(report):
        others = " of the corpora without a link" if report.programs else ""
        said.append(f"The linked sizes{others} are estimates; `extract --program` gives real ones.")
    if report.unmodelled:
        said.append(
            f"Warning: the build uses {' and '.join(report.unmodelled)}, which an estimate knows "
            "nothing of. The real program may gain far less, or grow."
        )
    for name, program in report.programs.items():
        said += _program_remarks(program)
        now = report.corpora[name].default_linked_size, report.corpora[name].policy_linked_size
        if (then := program.verified_sizes) and then != now:
            said.append(
                f"The policy saved {then[0] - then[1]:,} bytes of {program.name} when it was made, "
                f"and saves {now[0] - now[1]:,} now."
            )
    if held := [program.guards for program in report.programs.values() if program.guards]:
        everywhere = (name for name in held[0] if all(name in own for own in held))
        said.append(f"These guards held: {', '.join(everywhere)}.")
    if dead := report.dead_entries:
        said.append(f"These entries of the policy match nothing: {_listed(dead)}.")
    if report.failed and not any(program.violations for program in report.programs.values()):
        names = _named(report.failures, report.failed)
        said.append(f"Failed under the policy, and counted at the default's size: {names}.")
    if report.left_out:
        names = _named(report.left_out_modules, report.left_out)
        said.append(f"Left out, since they fail without a policy too: {names}.")
    if report.overlapping:
        said.append(f"Modules left out for being in the training data: {report.overlapping:,}.")
    if report.unlinked:
        said.append(f"Can't be linked, so object sizes stand in: {', '.join(report.unlinked)}.")
    return said


def _program_remarks(program: ProgramReport) -> list[str]:
    said = [
        f"With the policy, {program.name} {shortfall(region, excess)}."
        for region, excess in program.overflow.items()
    ]
    if not said and (over := [each.name for each in program.default_usage if each.overflow]):
        said.append(f"With the policy, {program.name} fits. Without, it overflows {over[0]}.")
    said += [f"The policy breaks a guard: {each}." for each in program.violations]
    if program.changed_sources:
        said.append(f"Changed since the policy was verified: {_listed(program.changed_sources)}.")
    if counts := program.others.get("instructions"):
        said.append(
            f"Under the workload it executes {counts[1]:,} instructions, against {counts[0]:,} "
            f"without the policy ({counts[1] / counts[0] - 1:+.2%})."
        )
    if depths := program.others.get("stack"):
        said.append(
            f"Its deepest chain of direct calls takes {depths[1]:,} bytes of stack, against "
            f"{depths[0]:,} without the policy."
        )
    if program.check_seconds is not None and program.default_check_seconds is not None:
        said.append(
            f"The check passed in {program.check_seconds:.2f} s, against "
            f"{program.default_check_seconds:.2f} s without the policy (one run each)."
        )
    return said


def function_groups(program: ProgramReport) -> list[tuple[str, list[FunctionChange]]]:
    """Titled lists of functions, largest change first. None is empty."""
    kept = [each for each in program.functions if each.after]
    groups = {
        "Functions that shrank most": [each for each in kept if each.after < each.before],
        "Functions that grew most": [each for each in kept if each.after > each.before],
        "Functions that went": [each for each in program.functions if not each.after],
        "Stack frames that grew most": list(program.frames),
    }
    return [(title, group) for title, group in groups.items() if group]


def run_remarks(run: RunRecord) -> list[str]:
    said = [f"The check failed with {each}, so that was dropped." for each in run.facts.dropped]
    refusals = run.facts.refusals[:_SHOWN_REFUSALS]
    return (said or _failed_snapshots(run)) + [
        f"A guard refused a smaller build, since {each}." for each in refusals
    ]


def _failed_snapshots(run: RunRecord) -> list[str]:
    snapshots = [report for report in run.reports if report.is_snapshot]
    if failed := sum(bool(report.failed) for report in snapshots):
        return [
            f"{failed} of {len(snapshots)} snapshots could not be the best, since something "
            "failed under them. validation.jsonl says what."
        ]
    return []


def _named(problems: Sequence[Problem], count: int) -> str:
    names = ", ".join(problem.subject for problem in problems[:5])
    return f"{names} and {count - 5:,} more" if count > 5 else names


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_SHOWN_NAMES])
    return f"{shown} and {len(names) - _SHOWN_NAMES:,} more" if names[_SHOWN_NAMES:] else shown
