"""`train` on a pool of the caller's: what is asked, and the parts that it is made of."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlcompopt.api.resources import as_path
from mlcompopt.api.validation import validate_fitted, validate_held_out
from mlcompopt.base import secrets
from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.evaluator import Evaluator
from mlcompopt.measure.joining import joined
from mlcompopt.measure.limits import NO_LIMITS, Limits
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import without_overlap
from mlcompopt.measure.store import digest
from mlcompopt.measure.suitability import mismatch, own_build, vocabulary_of
from mlcompopt.measure.trial import Trial
from mlcompopt.optimizers.evolution.genomes import genome_of
from mlcompopt.optimizers.evolution.optimizer import Evolution, EvolutionState, EvolutionStrategies
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint
from mlcompopt.optimizers.gradient.links import kind_of
from mlcompopt.optimizers.gradient.optimizer import CostSensitiveTrainer
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.imitation.optimizer import Imitation
from mlcompopt.optimizers.protocol import Budget, Optimizer
from mlcompopt.optimizers.search.assembling import SearchPlan, costs_of
from mlcompopt.optimizers.search.choices import choices_of
from mlcompopt.optimizers.search.lever import SearchProblem
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.optimizers.search.state import SearchState
from mlcompopt.pool import CpuPlan
from mlcompopt.run.context import PoolMaker, RunContext
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.loop import optimize
from mlcompopt.toolchains.configuration import ForGcc, Verification
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.embeddings import read_vocabulary
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

OPTIMIZERS = ("imitation", "gradient", "evolution", "search")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What to train on, where and for how long. The three settings come from gin by default."""

    root_dir: Path
    toolchain: Toolchain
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
    """Validation keeps to them. Training itself knows only the metric that is to fall."""
    advisor: str = "inliner"
    optimizer: str | None = None
    """By default `imitation` where that can do the job, or else `evolution`. A run that is
    resumed keeps its own."""
    start: Policy | None = None
    """All of it is kept but the advisor's own part, from which training starts."""

    def __post_init__(self) -> None:
        if self.optimizer not in (None, *OPTIMIZERS):
            raise UserError(
                f"--optimizer is {self.optimizer!r}. Give one of {', '.join(OPTIMIZERS)}."
            )
        if self.searches and (self.optimizer not in (None, "search") or self.advisor != "inliner"):
            cause = "--optimizer=search trains" if self.toolchain.features else "GCC has"
            raise UserError(
                f"{cause} no advisor: `train` searches the compiler's options. Leave out --advisor "
                "and --optimizer."
            )
        if self.optimizer in ("gradient", "imitation") and not self._is_inlining_for_size:
            raise UserError(
                f"--optimizer={self.optimizer} trains only the inliner, for size. "
                "Give --optimizer=evolution."
            )
        if self.optimizer == "gradient" and self.start:
            raise UserError(
                "--optimizer=gradient takes no --policy_path. Give --optimizer=imitation."
            )

    @property
    def searches(self) -> bool:
        return self.optimizer == "search" or not self.toolchain.features

    @property
    def evolves(self) -> bool:
        return self.optimizer == "evolution" or not self._is_inlining_for_size

    @property
    def _is_inlining_for_size(self) -> bool:
        return self.advisor == "inliner" and not self.limits.for_speed


def train(run: Run, make_pool: PoolMaker) -> None:
    """Trains in `run.root_dir`, going on from its checkpoint if it has one."""
    started = time.monotonic() if run.started is None else run.started
    seen = [*run.corpora, *run.validation_corpora]
    without_overlap(run.test_corpora, seen)
    empty = _empty_policy(run)
    for corpus in (*run.validation_corpora, *run.test_corpora):
        if sentence := mismatch(empty.config, corpus):
            _log.warning("%s", sentence)
    # With nothing held out, a real program is still worth scoring: the user ships it.
    scored = run.validation_corpora or [corpus for corpus in run.corpora if corpus.program]
    objective = run.limits.objective(scored, is_for_any_source=True)
    has_programs = any(corpus.program for corpus in run.test_corpora)
    of_test = (run.limits if has_programs else NO_LIMITS).objective(
        run.test_corpora, is_for_any_source=True
    )
    with RunFolder(run.root_dir).claim() as folder:
        own = (
            folder.search
            if run.searches
            else folder.evolution
            if run.evolves
            else folder.checkpoint
        )
        if (command := folder.command()) not in ("", "train"):
            raise UserError(
                f"{folder.root} holds a run of `{command}`. Train in another --root_dir."
            )
        if command and not own.exists():
            raise UserError(
                f"{folder.root} holds a run of another --optimizer. Train in another --root_dir."
            )
        prepare = _search if run.searches else _evolution if run.evolves else _learner
        start = _start(run)
        make_trainer, budget = prepare(run, folder, started)
        about = run.toolchain, run.cpus, seen, budget, _arguments(run)
        with RunContext(folder, make_pool, *about) as context:
            if run.validation_corpora:
                validate_held_out(context, scored, objective, run.corpora, start)
            elif scored:
                validate_fitted(context, scored, objective, start)
            context.describe(command="train")
            workers = len(context.pool.workers)
            if own == folder.checkpoint and workers > 2 * run.collection.modules_per_round:
                _log.warning(
                    "A round is too small to keep %d workers busy. Add "
                    "--gin_bindings=Collection.modules_per_round=%d",
                    workers,
                    workers,
                )
            optimize(context, make_trainer(context), "Training")
            context.finish(run.test_corpora, of_test)


_Prepared = tuple[Callable[[RunContext], Optimizer], Budget]


def _arguments(run: Run) -> dict[str, object]:
    """A script's own command line wouldn't tell these."""
    workload = run.limits.workload
    return {
        "data_path": [corpus.path for corpus in run.corpora],
        "validation_data_path": [corpus.path for corpus in run.validation_corpora],
        "test_data_path": [corpus.path for corpus in run.test_corpora],
        "time_budget": run.time_budget,
        "seed": run.seed,
        "advisor": run.advisor,
        "optimizer": run.optimizer,
        "objective": "speed" if run.limits.for_speed else "size",
        "workload_command": secrets.redacted(workload.argv) if workload else None,
        "max_slowdown": run.limits.max_slowdown,
        "max_stack_growth": run.limits.max_stack_growth,
        "num_workers": len(run.cpus.workers),
    }


def _empty_policy(run: Run) -> Policy:
    """GCC's options suit any of its targets, with LTO or without."""
    if run.toolchain.features:
        return run.toolchain.empty_policy(kind_of(run.corpora))
    empty = run.toolchain.empty_policy(run.corpora[0].kind)
    return replace(empty, config=empty.config._replace(gcc=ForGcc("")))


def _search(run: Run, folder: RunFolder, started: float) -> _Prepared:
    """The options that make all the training programs smaller together."""
    state, empty = SearchState.load(folder.root), _empty_policy(run)
    folder.forget_rounds_after(state.round)
    budget, settings = Budget(run.time_budget, started, state.elapsed_seconds), configured(Search)
    earlier = [Policy.load(folder.latest_policy)] if folder.latest_policy.exists() else []
    starts = [
        {key: value for key, value in choices_of(policy).items() if key[0] == "option"}
        for policy in filter(None, [*earlier, _start(run)])
    ]
    objective = run.limits.objective(run.corpora) if run.limits.for_speed else Objective()
    objective = replace(objective, guards=(), limits=(), spares_each=False)

    def make(context: RunContext) -> Optimizer:
        results = context.measure([Trial(c.path, workload=objective.workload) for c in run.corpora])
        builds = [*map(own_build, run.corpora, results)]
        baseline = joined(results).build
        assert baseline is not None
        pace = Pace(budget, settings.rounds, costs_of(run.corpora), empty.config.has_lto)
        paths = [corpus.path for corpus in run.corpora]
        problem = SearchProblem(paths, objective, baseline, baseline, empty, pace)
        plan = SearchPlan(run.corpora, run.toolchain, settings, run.seed, run.warm_start.builtin)
        search = plan.search(problem, len(context.pool.workers), starts)
        known = map(Evaluator.fingerprint, map(context.evaluators.__getitem__, paths), builds)
        search.restore(state.valid_for(digest(*known)))
        return search

    return make, budget


def _learner(run: Run, folder: RunFolder, started: float) -> _Prepared:
    checkpoint = Checkpoint.load(folder.root)
    folder.forget_rounds_after(checkpoint.manifest.step if checkpoint else -1)
    earlier = checkpoint.manifest.elapsed_seconds if checkpoint else 0.0
    budget = Budget(run.time_budget, started, earlier)
    assert isinstance(run.toolchain, Clang)
    settings = run.warm_start, run.collection, run.learning
    if vocabulary := _vocabulary(run, checkpoint):
        run.toolchain.require_embeddings()
    about = run.corpora, run.toolchain, budget, run.seed, settings, vocabulary
    was_gradient = checkpoint is not None and CostSensitiveTrainer.wrote(checkpoint)
    imitates = run.optimizer == "imitation" or run.start or not (run.optimizer or was_gradient)
    trainer = Imitation(*about, _start(run)) if imitates else CostSensitiveTrainer(*about)
    if checkpoint:
        trainer.restore(checkpoint)
    return lambda _: trainer, budget


def _vocabulary(run: Run, checkpoint: Checkpoint | None) -> str:
    """That of the embeddings which the network is to read, if any."""
    if run.learning.vocabulary:
        return read_vocabulary(as_path(run.learning.vocabulary))
    if checkpoint:
        return checkpoint.manifest.vocabulary
    return (run.start and run.start.vocabulary) or vocabulary_of(run.corpora)


def _start(run: Run) -> Policy | None:
    """The given policy, for this compiler and kind of build."""
    if run.start is None:
        return None
    general = run.start.config._replace(units={}, verification=Verification())
    if sentence := mismatch(general, run.corpora[0]):
        raise UserError(f"{sentence} Give --policy_path one for this build.")
    policy = run.toolchain.adapt(run.start)[0]
    config = policy.config._replace(build=policy.config.build or _empty_policy(run).config.build)
    if len(run.corpora) > 1 or run.validation_corpora or mismatch(config, run.corpora[0]):
        config = config._replace(units={}, verification=Verification())
    return replace(policy, compiler=run.toolchain.version, step=0, config=config)


def _evolution(run: Run, folder: RunFolder, started: float) -> _Prepared:
    kind, first = kind_of(run.corpora), run.corpora[0]
    base = _start(run) or run.toolchain.empty_policy(kind)
    genome = genome_of(run.advisor, base, run.toolchain.builtin(kind, first.triple))
    if run.limits.for_speed and not all(corpus.program for corpus in run.corpora):
        raise UserError("--objective=speed trains on a real program. Extract it with --program.")
    objective = run.limits.objective(run.corpora) if run.limits.for_speed else Objective()
    state = EvolutionState.load(folder.root)
    budget = Budget(run.time_budget, started, state.elapsed_seconds if state else 0.0)
    about = run.corpora, objective, configured(Evolution), budget, run.seed
    trainer = EvolutionStrategies(run.advisor, genome, base, *about)
    if state:
        trainer.restore(state)
    folder.forget_rounds_after(state.step if state else -1)
    return lambda _: trainer, budget
