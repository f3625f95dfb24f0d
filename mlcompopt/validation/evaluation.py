"""Scores policies at once, with no loop around them."""

import logging
from collections.abc import Sequence

from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus import Corpus
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import Report
from mlcompopt.measure.suitability import mismatch
from mlcompopt.measure.work import Executor, OnProgress
from mlcompopt.pool import WorkerPool
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.validation.lending import Scheduler
from mlcompopt.validation.scoring import Scorer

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
    held_out = HeldOut(corpora, training_corpora)
    return evaluate_each(pool, toolchain, held_out, [policy], threshold, progress, objective)[0]


def evaluate_each(
    pool: WorkerPool,
    toolchain: Toolchain,
    held_out: HeldOut,
    policies: Sequence[Policy],
    threshold: int | None = None,
    progress: OnProgress | None = None,
    objective: Objective | None = None,
) -> list[Report]:
    """Scores several against one baseline."""
    corpora = [*held_out.corpora.values()]
    policies = [adapted(policy, toolchain, corpora) for policy in policies]
    objective = objective or NO_LIMITS.objective(corpora)
    executor, reports = Executor(Scheduler(pool, None).run), []
    executor.progress = progress
    with scratch_folder() as folder:
        scorer = Scorer(executor, toolchain, held_out, objective, folder, folder)
        scorer.prepare(threshold, len(policies))
        for policy in policies:
            scorer.start_clock_for(policy)
            reports.append(scorer.score(policy, threshold, explains_all=True))
    return reports


def adapted(policy: Policy, toolchain: Toolchain, corpora: Sequence[Corpus]) -> Policy:
    """The policy for this compiler, with a warning for each corpus on which it steps aside."""
    if toolchain.features:
        policy.require(toolchain.features)
    if policy.vocabulary and isinstance(toolchain, Clang):
        toolchain.require_embeddings()
    policy, warning = toolchain.adapt(policy)
    for sentence in filter(None, [warning, *(mismatch(policy.config, each) for each in corpora)]):
        _log.warning("%s", sentence)
    return policy
