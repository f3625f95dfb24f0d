"""Writes down a run as it goes: its logs, TensorBoard events, statistics and checkpoints."""

import dataclasses
import logging
import time
from collections.abc import Mapping

import gin

from mlcompopt.files import write_atomically, write_json
from mlcompopt.lending import Scheduler
from mlcompopt.pool import ResourceProfiler, WorkerPool
from mlcompopt.reporting import Scalars
from mlcompopt.training.folder import log_round
from mlcompopt.training.trainer import Metrics, Run, Trainer
from mlcompopt.validation import Report

FORMAT_VERSION = 1
_STATS_SECONDS = 20

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Journal:
    run: Run
    trainer: Trainer
    scalars: Scalars
    scheduler: Scheduler
    profiler: ResourceProfiler
    pools: Mapping[str, WorkerPool]
    origin: float
    """The `time.monotonic()` at which the run would have begun, had it never been stopped."""
    _stats_due: float = 0.0

    def describe(self, stop_reason: str | None = None) -> None:
        run, trainer = self.run, self.trainer
        description = {
            "version": FORMAT_VERSION,
            "compiler": run.toolchain.version,
            "corpora": [corpus.name for corpus in run.corpora],
            "seed": run.seed,
            "threshold": trainer.threshold,
            "thresholds": trainer.thresholds,
            "stop_reason": stop_reason,
        }
        write_json(run.root_dir / "run.json", description)
        write_atomically(run.root_dir / "operative_config.gin", gin.operative_config_str().encode())

    def record_round(self, metrics: Metrics) -> None:
        """The line goes first: a resumed run drops a line that has no checkpoint."""
        elapsed = time.monotonic() - self.origin
        step, compiles = self.trainer.step, self.trainer.compiles
        line = {"step": step, "compiles": compiles, "elapsed_seconds": elapsed, **metrics}
        log_round(self.run.root_dir, {"version": FORMAT_VERSION, **line})
        self.trainer.checkpoint(elapsed).save(self.run.root_dir)
        self.scalars.write("training", step, line)
        if time.monotonic() > self._stats_due:
            self.record_stats()

    def record_report(self, report: Report) -> None:
        self.scalars.write("validation", report.step, report.to_json())
        linked = report.linked_reduction
        _log.info(
            "Round %d, held out: %s saved as objects%s%s",
            report.step,
            f"{report.reduction:.2%}",
            "" if linked is None else f", {linked:.2%} linked",
            " (best so far)" if report.best else "",
        )

    def record_stats(self) -> None:
        phases = self.profiler.report()
        stats = {
            "version": FORMAT_VERSION,
            "phases": {name: dataclasses.asdict(usage) for name, usage in phases.items()},
            "pools": {name: dataclasses.asdict(pool.stats()) for name, pool in self.pools.items()},
        }
        write_json(self.run.root_dir / "stats.json", stats)
        write_json(self.run.root_dir / "timeline.json", self.scheduler.timeline())
        self._stats_due = time.monotonic() + _STATS_SECONDS
