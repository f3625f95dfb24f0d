"""The report's charts, as SVG. No text that a user chose is drawn in them."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mlcompopt.measure.objective import SIZE
from mlcompopt.measure.report import BUILTIN, NO_POLICY
from mlcompopt.run.folder import LoggedRound
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.validation.lending.timeline import StoredTimeline

_BLUE, _PALE, _GREEN, _AMBER, _RED, _INK = (
    "#2f6fb3",
    "#a9c4e0",
    "#1b9470",
    "#e8a020",
    "#c4432b",
    "#39424e",
)
USES = {
    "training": ("training", _PALE),
    "update": ("network update", _INK),
    "validation": ("validation on idle time", _GREEN),
    "share": ("validation on its share", _AMBER),
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mlcompopt",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "legend.frameon": False,
}
_MAX_POINTS = 600
_SHOWN_ROUNDS = 4


def validation_curve(run: RunRecord) -> str:
    """The figure that is ranked, with its 95% interval."""
    shown = (r for r in run.reports if r.is_snapshot or (r.fitted and r.role == NO_POLICY))
    reports = sorted({r.step: r for r in shown}.values(), key=lambda report: report.step)
    whole = [report for report in reports if not report.failed]
    whole, last = [*whole[: -1 : len(whole) // _MAX_POINTS + 1], *whole[-1:]], run.reports[-1]
    is_size = last.metric == SIZE and not last.for_speed
    with matplotlib.rc_context(_STYLE):
        figure, axes = _curve_frame()
        steps = [report.step for report in whole]
        marker = "." if len(steps) < 40 else ""
        label = "linked" if is_size else "instructions" if last.for_speed else "your metric"
        axes.plot(steps, [r.score for r in whole], marker + "-", c=_GREEN, label=label)
        leads = [report.against.get(NO_POLICY) for report in whole]
        ends = np.array([(e.low, e.high) if e else (None, None) for e in leads], float)
        if np.isfinite(ends).any():
            axes.fill_between(steps, *ends.T, color=_GREEN, alpha=0.15, lw=0, label="95%")
        if is_size and not last.programs:
            axes.plot(steps, [r.reduction for r in whole], marker + "-", c=_PALE, label="objects")
        if is_size and (tuned := last.sizes.threshold_linked_reduction) is not None:
            axes.axhline(tuned, c=_INK, ls="--", lw=1, label="best threshold")
        if shipped := run.rivals.get(BUILTIN):
            axes.axhline(shipped.score, c=_BLUE, ls=":", lw=1.2, label="builtin")
        if failed := [report for report in reports if report.failed][-_MAX_POINTS:]:
            values = [report.score for report in failed]
            axes.plot([report.step for report in failed], values, "x", c=_RED, label="failed")
        if best := run.best:
            axes.plot(best.step, best.score, "*", c=_AMBER, ms=14, mec=_INK, label="best")
        return _svg(figure)


def training_curve(rounds: Sequence[LoggedRound]) -> str:
    """`rounds` must each have a reduction."""
    steps = np.array([entry.step for entry in rounds])
    values = np.array([entry.reduction for entry in rounds], float)
    window = np.ones(max(len(rounds) // 8, 1))
    mean = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    shown = slice(None, None, len(rounds) // _MAX_POINTS + 1)
    with matplotlib.rc_context(_STYLE):
        figure, axes = _curve_frame()
        axes.plot(steps[shown], values[shown], ".", c=_PALE, label="one round's objects")
        axes.plot(steps[shown], mean[shown], c=_BLUE, label="moving mean")
        return _svg(figure)


def size_against_speed(run: RunRecord) -> str:
    """Of a search that has a workload and a best policy."""
    assert run.best is not None
    (program,), sizes = run.best.programs.values(), run.best.sizes
    counts = program.others["instructions"]
    own = np.array([sizes.default_linked_size, counts[0]])
    series = (
        (run.facts.candidates, ".", _PALE, "builds"),
        ([point[1:] for point in run.facts.front], "o-", _GREEN, "front"),
        ([own], "s", _INK, "yours"),
        ([(sizes.policy_linked_size, counts[1])], "*", _AMBER, "best"),
    )
    with matplotlib.rc_context(_STYLE):
        figure = Figure((5, 2.7), layout="constrained")
        axes = figure.subplots()
        for points, style, colour, label in series:
            x, y = (np.reshape(points, (-1, 2)) / own - 1).T
            axes.plot(x, y, style, c=colour, ms=12 if style == "*" else 5, label=label)
        axes.set(xlabel="bytes", ylabel="executed instructions")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.grid(c="#eceff2")
        return _svg(figure)


def cpu_timeline(timeline: StoredTimeline) -> str:
    """The last few rounds, a row for each CPU."""
    slots, spans = timeline.slots, timeline.spans
    start, end = _window(spans)
    machines = list(dict.fromkeys(slot.node for slot in slots))
    labels = [
        (f"machine {machines.index(slot.node) + 1}, " if machines[1:] else "") + f"CPU {slot.cpu}"
        for slot in slots
    ]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((10, 0.95 + 0.3 * len(slots)), layout="constrained")
        axes = figure.subplots()
        for row in range(len(slots)):
            for use, (_, colour) in USES.items():
                bars = [(a, b - a) for r, u, a, b in spans if (r, u) == (row, use) and b > start]
                axes.broken_barh(bars, (row - 0.4, 0.8), facecolor=colour, linewidth=0)
        axes.set(xlim=(start, end), ylim=(len(slots) - 0.5, -0.5), xlabel="seconds")
        axes.set_yticks(range(len(slots)), labels)
        axes.spines["left"].set_visible(False)
        axes.tick_params(left=False)
        handles = [Patch(color=colour, label=label) for label, colour in USES.values()]
        figure.legend(handles=handles, loc="outside upper right", ncols=len(handles))
        return _svg(figure)


def _window(spans: Sequence[Sequence[Any]]) -> tuple[float, float]:
    updates = sorted({end for _, use, _, end in spans if use == "update"})
    if len(updates) > _SHOWN_ROUNDS:
        return updates[-_SHOWN_ROUNDS - 1], updates[-1]
    start = min(span[2] for span in spans)
    return start, max(start + 0.001, *(span[3] for span in spans))


def _curve_frame() -> tuple[Figure, Axes]:
    figure = Figure((5, 2.7), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="round", ylabel="saved of the default")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.axhline(0, c="#9aa3ad", lw=0.8)
    axes.grid(axis="y", c="#eceff2")
    return figure, axes


def _svg(figure: Figure) -> str:
    if not figure.legends:
        figure.legend(loc="outside upper right", ncols=4, columnspacing=1, handlelength=1.4)
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
