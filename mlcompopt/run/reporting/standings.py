"""How policies stand against each other, and how sure that is: sentences, and one table."""

from collections.abc import Mapping

from mlcompopt.measure.objective import SIZE, reduction
from mlcompopt.measure.report import BUILTIN, NO_POLICY, START, THRESHOLD, Lead, Report
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.validation.statistics import LEAST_UNITS, lead_of

RIVAL_NAMES = {
    NO_POLICY: "the build without a policy",
    BUILTIN: "the untrained `builtin`",
    START: "the start",
}


def lead(report: Report, rival: Report | None = None) -> Lead:
    """By default the rival is no policy."""
    return lead_of(report.corpus_costs.values(), rival.corpus_costs.values() if rival else None)


def percent(fraction: float) -> str:
    return f"{fraction + 0.0:.1%}"


def span(lead: Lead) -> str:
    """The interval's ends."""
    if lead.low is None or lead.high is None:
        return "too few"
    # An end that is nearly zero decides the matter, and must not be rounded to it.
    digits = 1 if all(not 0 < abs(end) < 0.0005 for end in (lead.low, lead.high)) else 3
    return f"{lead.low + 0.0:.{digits}%} to {lead.high + 0.0:.{digits}%}"


def figure_name(report: Report) -> str:
    """What the ranked figure is called."""
    if report.score != report.gain:
        return "score"
    return "linked saving" if report.metric == SIZE and not report.for_speed else "saving"


def interval_remarks(report: Report) -> list[str]:
    """None where the figure is exact: on the very programs that the policy was made for."""
    if report.fitted or any(each.verified_sizes for each in report.programs.values()):
        return []
    if not report.ranked:
        return _earlier_interval(report)
    own, said = lead(report), []
    if report.score != report.gain:
        said.append(
            f"Its score is {percent(report.score)}: the total saving, less the growth of the "
            "corpus that grew most."
        )
    if own.low is None:
        units = own.unit if own.units > 1 else "module or program"
        return [
            *said,
            f"There is no 95% interval, since that takes {LEAST_UNITS} modules or programs and "
            f"this figure has {own.units} {units}. So it may not hold for other code.",
        ]
    said.append(
        f"Over {report.sizes.modules if own.unit == 'modules' else own.units:,} {own.unit}, the "
        f"95% interval for the {figure_name(report)} is {span(own)}."
    )
    return said


def _earlier_interval(report: Report) -> list[str]:
    """The reports of earlier releases have one for the objects alone."""
    low, high = map(percent, report.reduction_interval)
    if report.sizes.modules < LEAST_UNITS:
        return []
    return [f"The 95% interval for the saving in object size is {low} to {high}."]


def nothing_added(run: RunRecord) -> list[str]:
    """If a rival is the best, or no snapshot is proven better than the strongest of them."""
    best = run.best
    if best is None or run.facts.command == "shrink":
        return []
    if best.role:
        return [f"Training has added nothing: no snapshot beat {RIVAL_NAMES[best.role]}."]
    rival = _strongest(run)
    if best.fitted or rival is None or rival.role == NO_POLICY:
        return []
    ahead = lead(best, rival)
    if ahead.low is None or ahead.is_proven:
        return []
    return [
        f"Training has added nothing that can be told from chance: the best policy leads "
        f"{RIVAL_NAMES[rival.role]} by {percent(ahead.value)}, with a 95% interval of "
        f"{span(ahead)}."
    ]


def grown_corpora(report: Report) -> list[str]:
    if len(report.corpora) == 1:  # The headline has said so.
        return []
    what = "larger" if report.metric == SIZE and not report.for_speed else "costlier"
    changes = {name: reduction(*each.pair) for name, each in report.corpus_costs.items()}
    return [f"It makes {name} {-r:.2%} {what}." for name, r in changes.items() if r < 0]


def against_threshold(report: Report) -> str:
    """The end of a sentence on the best threshold."""
    ahead = report.against.get(THRESHOLD)
    if ahead is None or ahead.low is None:
        return ""
    return f" The best policy's lead over that is {percent(ahead.value)} ({span(ahead)})."


def rivals_of(run: RunRecord) -> dict[str, Report]:
    """The best policy and then its rivals, by name. Empty if there is nothing to compare."""
    best = run.best
    if best is None or run.facts.command == "shrink" or not run.rivals:
        return {}
    entries = [best, *filter(None, [run.best_trained]), *reversed(run.rivals.values())]
    return {each.role or f"round {each.step}": each for each in entries}


def comparison(reports: Mapping[str, Report]) -> list[list[str]]:
    """A table, with its head. Each policy is paired with the first, if it was scored alike."""
    (first_name, first), *_ = reports.items()
    cost = "bytes" if first.metric == SIZE and not first.for_speed else "cost"
    table = [["policy", cost, "score", "95% interval", f"lead over {first_name}", "95% interval"]]
    for name, report in reports.items():
        own, paired = lead(report), ["", ""]
        if report.basis != first.basis:
            paired = ["", "scored on other code"]
        elif report is not first:
            ahead = lead(report, first)
            paired = [percent(ahead.value), "exact" if report.fitted else span(ahead)]
        label = f"{name} (failed)" if report.failed else name
        total = report.costs[1]
        figures = f"{total:,}" if isinstance(total, int) else f"{total:,.6g}", percent(own.value)
        table.append([label, *figures, "exact" if report.fitted else span(own), *paired])
    return table


def _strongest(run: RunRecord) -> Report | None:
    sound = (each for each in run.rivals.values() if not each.failed)
    return max(sound, key=lambda each: each.score, default=None)
