"""report.html: one file that needs no network and runs no script."""

import logging
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from mlcompopt.base.files import write_atomically
from mlcompopt.measure.explanation import Explanation
from mlcompopt.run.reporting import findings
from mlcompopt.run.reporting.record import RunRecord

_log = logging.getLogger(__name__)


def write_report(root_dir: Path) -> Path:
    """Replaces the run's report.html, and returns its path."""
    import jinja2  # These two take a second, which a command with only a progress bar is spared.

    from mlcompopt.run.reporting import charts

    run = RunRecord.read(root_dir)
    rounds = [entry for entry in run.rounds if entry.reduction is not None]
    try:
        timeline = charts.cpu_timeline(run.timeline) if run.timeline.get("spans") else None
        shares = _shares(run.timeline["seconds"]) if timeline else {}
    except (AttributeError, LookupError, TypeError, ValueError):
        _log.warning("%s is damaged, and is left out.", run.folder.timeline)
        timeline, shares = None, {}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        run=run,
        name=root_dir.absolute().name,
        findings=findings,
        learnt=_explanation(run),
        validation_curve=charts.validation_curve(run) if run.reports else None,
        training_curve=charts.training_curve(rounds) if rounds else None,
        timeline=timeline,
        shares=[(charts.USES.get(use, (use,))[0], share) for use, share in shares.items()],
    )
    path = run.folder.report
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def _explanation(run: RunRecord) -> Explanation | None:
    try:
        return Explanation.from_json(run.facts["explanation"])
    except (LookupError, TypeError):  # The run has no network, or has yet to finish.
        return None


def _shares(seconds: Mapping[str, Any]) -> dict[str, float]:
    total = sum(seconds.values())
    return {use: value / total for use, value in seconds.items()} if total else {}
