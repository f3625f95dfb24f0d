"""Scores one policy at once, with no loop around it."""

import logging
from collections.abc import Sequence

from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus import Corpus
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import Report
from mlcompopt.measure.scoring import Scorer
from mlcompopt.measure.suitability import mismatch
from mlcompopt.measure.work import Executor, OnProgress
from mlcompopt.pool import WorkerPool
from mlcompopt.run.lending import Scheduler
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

_log = logging.getLogger(__name__)


def evaluate(
    pool: WorkerPool,
    toolchain: Toolchain,
    corpora: Sequence[Corpus],
    policy: Policy,
    *,
    threshold: int | None = None,
    training_corpora: Sequence[Corpus] = (),
    progress: OnProgress | None = None,
    objective: Objective | None = None,
) -> Report:
    """Scores one policy, with all of a pool of `Builder` workers."""
    if toolchain.features:
        policy.columns(toolchain.features)
    policy, warning = toolchain.adapt(policy)
    for sentence in filter(None, [warning, *(mismatch(policy.config, each) for each in corpora)]):
        _log.warning("%s", sentence)
    held_out = HeldOut(corpora, training_corpora)
    executor = Executor(Scheduler(pool, None).run)
    executor.progress = progress
    with scratch_folder() as folder:
        scorer = Scorer(
            executor,
            toolchain,
            held_out,
            objective or NO_LIMITS.objective(corpora),
            folder,
            folder,
        )
        return scorer.score(policy, threshold)
