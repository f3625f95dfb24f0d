"""The tables of levers, switches and memory regions, for the terminal and report.html."""

from collections.abc import Sequence

from mlcompopt.measure.report import Report
from mlcompopt.measure.switches import Switch
from mlcompopt.run.reporting.findings import saving
from mlcompopt.run.reporting.record import RunRecord


def search_tables(run: RunRecord) -> list[tuple[str, list[list[str]]]]:
    """What `shrink` has found of its levers and of the usual switches, as titled tables."""
    tables = []
    levers, sizes = run.facts.levers, run.best.sizes if run.best else None
    total = sizes.default_linked_size if sizes else 0
    # They speak of the search's latest policy, which validation may not have passed.
    if levers and sizes and sum(n for _, n, _ in levers) == total - sizes.policy_linked_size:
        lines = [[name, f"{n:,}", saving(n / total), what] for name, n, what in levers]
        tables.append(("What each lever gave", [["lever", "bytes", "saved", ""], *lines]))
    if switches := run.facts.switches:
        tables.append(switch_table(switches))
    return tables


def region_tables(report: Report) -> list[tuple[str, list[list[str]]]]:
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
        ]
        head = ["region", "default", "policy", ""]
        tables += [(f"Memory of {program.name} in bytes, with padding", [head, *lines])] * bool(
            lines
        )
    return tables


def switch_table(switches: Sequence[Switch]) -> tuple[str, list[list[str]]]:
    """The first is the user's own build."""
    own = switches[0].size or 0
    lines = [
        [name, f"{size:,}", saving(1 - size / own) * bool(flags), flags]
        if size
        else [name, "fails" if size is None else "not tried", "", flags]
        for name, size, flags in switches
    ]
    head = ["build", "bytes", "saved", "flags for compiles and the link"]
    return "The usual switches, without a policy. They are advice, and not applied", [head, *lines]
