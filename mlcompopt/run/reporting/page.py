"""report.html: one file that needs no network and runs no script."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from mlcompopt.base.files import write_atomically
from mlcompopt.run.reporting import findings, standings, tables
from mlcompopt.run.reporting.record import RunRecord


def write_report(root_dir: Path) -> Path:
    """Replaces the run's report.html, and returns its path."""
    import jinja2  # These two take a second, which a command with only a progress bar is spared.

    from mlcompopt.run.reporting import charts

    run = RunRecord.read(root_dir)
    rounds = [entry for entry in run.rounds if entry.reduction is not None]
    stored, rivals = run.timeline(), standings.rivals_of(run)
    timeline = charts.cpu_timeline(stored) if stored and stored.spans else None
    shares = _shares(stored.seconds) if stored and timeline else {}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        run=run,
        name=root_dir.absolute().name,
        findings=findings,
        tables=tables,
        rivals=standings.comparison(rivals) if rivals else None,
        learnt=run.facts.explanation,
        validation_curve=charts.validation_curve(run) if run.reports else None,
        training_curve=charts.training_curve(rounds) if rounds else None,
        front=charts.size_against_speed(run) if run.best and run.facts.candidates else None,
        timeline=timeline,
        shares=[(charts.USES.get(use, (use,))[0], share) for use, share in shares.items()],
    )
    path = run.folder.report
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def _shares(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {use: value / total for use, value in seconds.items()} if total else {}
