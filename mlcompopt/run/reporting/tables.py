"""The tables of the terminal and of report.html. Most have a name, two figures and a remark."""

from collections.abc import Sequence

from mlcompopt.measure.ladder import MeasuredRung
from mlcompopt.measure.report import Report
from mlcompopt.run.reporting.findings import saving
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.rungs import GIVES_UP

Table = tuple[str, list[list[str]]]


def search_tables(run: RunRecord) -> list[Table]:
    """What `shrink` has found of its levers, of the ladder and of the front."""
    tables, best, levers = [], run.best, run.facts.levers
    before, after = best.costs if best else (0, 0)
    # They speak of the search's latest policy, which validation may not have passed.
    if levers and best and sum(n for _, n, _ in levers) == before - after:
        head = ["lever", "instructions" if best.for_speed else "bytes", "saved", ""]
        lines = [[name, f"{n:,}", saving(n / before), what] for name, n, what in levers]
        tables.append(("What each lever gave", [head, *lines]))
    if run.facts.switches:
        tables.append(ladder_table(run.facts.switches, run.facts.is_checked))
    if best and run.facts.front:
        size = best.sizes.default_linked_size
        count = sum(program.others["instructions"][0] for program in best.programs.values())
        lines = [
            [
                f"{run.folder.front.name}/{point.name}",
                f"{point.size:,}",
                f"{point.instructions:,}",
                f"{point.size / size - 1:+.2%} and {point.instructions / count - 1:+.2%}",
            ]
            for point in run.facts.front
        ]
        title = "Policies that no other beats in both size and speed"
        tables.append((title, [["policy", "bytes", "instructions", "against yours"], *lines]))
    return tables


def choice_table(run: RunRecord, most: int | None = None) -> Table | None:
    """What the program loses without each of the search's choices, if it has no more than these."""
    choices, best = run.facts.choices, run.best
    if not (choices and best and best.fitted and best.gain > 0):
        return None
    lines = [
        [
            what,
            "" if n is None else f"{n:,}",
            "" if n is None else f"{n / best.costs[0]:.2%}",
            remark,
        ]
        for what, n, remark in choices[:most]
    ]
    if rest := choices[len(lines) :]:
        total = sum(n or 0 for _, n, _ in rest)
        lines.append([f"{len(rest):,} more", f"{total:,}", "", "report.html lists them all"])
    head = ["choice", "instructions" if best.for_speed else "bytes", "saved", ""]
    return "What each choice saves", [head, *lines]


def part_tables(report: Report) -> list[Table]:
    tables = []
    for name, program in report.programs.items():
        total = report.corpora[name].policy_linked_size
        lines = [
            [
                f"  {each.name}" if each.within else each.name,
                f"{each.size:,}",
                saving(each.size / total),
                each.remark,
            ]
            for each in program.parts
        ]
        title = f"Where the bytes of {program.name} are, under the policy"
        if lines:
            tables.append((title, [["part", "bytes", "share", ""], *lines]))
    return tables


def region_tables(report: Report) -> list[Table]:
    """For each image, its memory as the linker counts it, but for any fill."""
    tables = []
    for program in report.programs.values():
        before = {each.name: f"{each.used:,}" for each in program.default_usage}
        lines = [
            [
                each.name,
                before.get(each.name, ""),
                f"{each.used:,}",
                f"of {each.capacity:,}, with {abs(each.capacity - each.used):,} "
                + ("too many" if each.overflow else "to spare"),
            ]
            for each in program.usage
            if not each.is_assertion
        ]
        head = ["region", "default", "policy", ""]
        if lines:
            tables.append((f"Memory of {program.name} in bytes, with padding", [head, *lines]))
    return tables


def pool_table(run: RunRecord) -> Table | None:
    """It has seven columns of figures."""
    lines = [
        [
            name,
            f"{each.calls:,}",
            *(f"{n:,.1f}" for n in (each.running_seconds, each.paused_seconds)),
            *(f"{n:,.1f}" for n in (each.queued_seconds, each.cpu_seconds)),
            f"{each.cancelled:,}",
            f"{each.timed_out:,}",
        ]
        for name, each in run.pools().items()
    ]
    head = ["pool", "calls", "running", "paused", "queued", "CPU", "cancelled", "timed out"]
    title = "The workers' calls, and their seconds, since the run last started"
    return (title, [head, *lines]) if lines else None


def ladder_table(rows: Sequence[MeasuredRung], is_checked: bool) -> Table:
    """The first row is the user's own build."""
    own, lines = rows[0].size or 0, []
    for name, size, flags, is_taken in rows:
        figures = [f"{size:,}", saving(1 - size / own) if flags else ""] if size else []
        figures = figures or ["fails" if size is None else "not tried", ""]
        lines.append([f"{name} (taken)" if is_taken else name, *figures, flags])
        if size and GIVES_UP.get(name):
            lines.append(["", "", "", f"  gives up {GIVES_UP[name]}"])
    title = "The ladder: real builds, each on top of those above"
    title += ", that passed the check" if is_checked else ", not tested"
    head = ["rung", "bytes", "saved", "flags for compiles and the link; --rungs takes a rung"]
    return title, [head, *lines]
