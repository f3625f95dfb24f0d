"""`train` on a pool of the caller's: what is asked, and the parts that it is made of."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.limits import NO_LIMITS, Limits
from mlcompopt.measure.overlap import without_overlap
from mlcompopt.measure.suitability import mismatch
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.links import kind_of
from mlcompopt.optimizers.gradient.optimizer import PolicyGradient
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.pool import CpuPlan
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import PoolMaker, RunFrame
from mlcompopt.run.loop import optimize
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.tuning import Tuning

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What to train on, where and for how long. The three settings come from gin by default."""

    root_dir: Path
    toolchain: Clang
    corpora: Sequence[Corpus]
    validation_corpora: Sequence[Corpus]
    test_corpora: Sequence[Corpus]
    time_budget: float
    seed: int
    cpus: CpuPlan
    warm_start: WarmStart = field(default_factory=lambda: configured(WarmStart))
    collection: Collection = field(default_factory=lambda: configured(Collection))
    learning: Learning = field(default_factory=lambda: configured(Learning))
    started: float | None = None
    """The `time.monotonic()` from which the budget counts, by default that of calling `train`."""
    limits: Limits = NO_LIMITS
    """Validation keeps to them. Training itself knows only sizes."""


def train(run: Run, make_pool: PoolMaker) -> None:
    """Trains in `run.root_dir`, going on from its checkpoint if it has one."""
    started = time.monotonic() if run.started is None else run.started
    seen = [*run.corpora, *run.validation_corpora]
    without_overlap(run.test_corpora, seen)
    tuning = Tuning(kind_of(run.corpora))
    for sentence in filter(None, (mismatch(tuning, corpus) for corpus in run.validation_corpora)):
        _log.warning("%s", sentence)
    # With nothing held out, a real program is still worth scoring: the user ships it.
    scored = run.validation_corpora or [corpus for corpus in run.corpora if corpus.program]
    objective = run.limits.objective(scored)
    with RunFolder(run.root_dir).claim() as folder:
        if folder.search.exists():
            raise UserError(f"{folder.root} holds a run of `shrink`. Train in another --root_dir.")
        checkpoint = Checkpoint.load(folder.root)
        folder.forget_rounds_after(checkpoint.manifest.step if checkpoint else -1)
        earlier = checkpoint.manifest.elapsed_seconds if checkpoint else 0.0
        budget = Budget(run.time_budget, started, earlier)
        settings = run.warm_start, run.collection, run.learning
        trainer = PolicyGradient(run.corpora, run.toolchain, budget, run.seed, settings)
        if checkpoint:
            trainer.restore(checkpoint)
        with RunFrame(folder, make_pool, run.toolchain, run.cpus, seen, budget) as frame:
            if run.validation_corpora:
                frame.validate(scored, objective, trained_on=run.corpora)
            elif scored:
                frame.validate(scored, objective, fitted=True)
            if (workers := len(frame.pool.workers)) > 2 * run.collection.modules_per_round:
                _log.warning(
                    "A round is too small to keep %d workers busy. Add "
                    "--gin_bindings=Collection.modules_per_round=%d",
                    workers,
                    workers,
                )
            optimize(frame, trainer, "Training")
            frame.finish(run.test_corpora)
