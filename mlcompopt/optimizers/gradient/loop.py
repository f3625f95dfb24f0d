"""The training loop: start or resume, run rounds while validation runs beside them, and finish."""

import logging
import time

from mlcompopt.base.errors import UserError
from mlcompopt.measure.overlap import without_overlap
from mlcompopt.measure.program_scoring import ProgramScorer
from mlcompopt.measure.scoring import mismatch
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.learner import Learner
from mlcompopt.optimizers.gradient.links import kind_of
from mlcompopt.optimizers.gradient.run import Run
from mlcompopt.optimizers.gradient.trainer import Metrics, Trainer
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import PoolMaker, RunFrame
from mlcompopt.toolchains.tuning import Tuning

_log = logging.getLogger(__name__)


def train(run: Run, make_pool: PoolMaker) -> None:
    """Trains in `run.root_dir`, going on from its checkpoint if it has one."""
    started = time.monotonic() if run.started is None else run.started
    without_overlap(run.test_corpora, [*run.corpora, *run.validation_corpora])
    tuning = Tuning(kind_of(run.corpora))
    for sentence in filter(None, (mismatch(tuning, corpus) for corpus in run.validation_corpora)):
        _log.warning("%s", sentence)
    # With nothing held out, a real program is still worth scoring: it is what the user ships.
    fitted = [corpus for corpus in run.corpora if corpus.program and not run.validation_corpora]
    learner = Learner(run.learning, run.toolchain, run.seed)
    with RunFolder(run.root_dir).claim() as folder:
        if folder.search.exists():
            raise UserError(f"{folder.root} holds a run of `shrink`. Train in another --root_dir.")
        if checkpoint := Checkpoint.load(folder.checkpoint):
            checkpoint.check_fits(list(learner.features), list(run.learning.hidden_layers))
        folder.forget_rounds_after(checkpoint.manifest.step if checkpoint else -1)
        origin = started - (checkpoint.manifest.elapsed_seconds if checkpoint else 0)
        scored, unscored = (fitted, ()) if fitted else (run.validation_corpora, run.corpora)
        scoring = ProgramScorer if fitted else None
        with RunFrame(
            folder, make_pool, run.toolchain, run.cpus, scored, unscored, origin, scoring
        ) as frame:
            trainer = Trainer(run, learner, frame)
            if checkpoint:
                trainer.restore(checkpoint)
            else:
                _save(frame, trainer, trainer.warm_start())
            frame.describe(
                corpora=[corpus.name for corpus in run.corpora],
                seed=run.seed,
                threshold=trainer.threshold,
                thresholds=trainer.thresholds,
            )
            if frame.validation:
                frame.validation.set_threshold(trainer.threshold)
            stop_reason = _run_rounds(run, frame, trainer, started)
            frame.finish(stop_reason, run.test_corpora, trainer.threshold)


def _run_rounds(run: Run, frame: RunFrame, trainer: Trainer, started: float) -> str:
    """Goes on until there is a reason to stop, and returns it."""
    deadline = started + run.time_budget
    with frame.progress.bar("Training", run.time_budget) as update:
        while True:
            with frame.profiler.phase("publish"):
                frame.publish(trainer.policy())
                frame.poll()
            spent = min(time.monotonic() - started, run.time_budget)
            update(spent, f"round {trainer.step}, {trainer.compiles:,} compiles")
            if run.collection.rounds is not None and trainer.step >= run.collection.rounds:
                return "rounds"
            if frame.validation and frame.validation.should_stop:
                return "patience"
            if spent >= run.time_budget or (metrics := trainer.train_round(deadline)) is None:
                return "time budget"
            with frame.profiler.phase("checkpoint"):
                _save(frame, trainer, metrics)


def _save(frame: RunFrame, trainer: Trainer, metrics: Metrics) -> None:
    """The line goes first: a resumed run drops a line that has no checkpoint."""
    frame.log_round(trainer.step, trainer.compiles, metrics)
    trainer.checkpoint(frame.elapsed_seconds).save(frame.folder.checkpoint)
