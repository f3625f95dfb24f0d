"""`shrink` on a pool of the caller's: what is asked, and the parts that it is made of."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.command import optimization_level
from mlcompopt.measure.exemptions import Exemptions
from mlcompopt.measure.ladder import Ladder, Row, check_names
from mlcompopt.measure.limits import NO_LIMITS, Limits
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.store import digest
from mlcompopt.measure.suitability import mismatch, own_build
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.gradient.optimizer import PolicyGradient
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.optimizers.search.bounds import Bounds
from mlcompopt.optimizers.search.choices import choices_of
from mlcompopt.optimizers.search.function_options import FunctionOptionLever
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Lever, Subject
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.network import NetworkLever
from mlcompopt.optimizers.search.optimizer import LocalSearch
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.registers import RegisterLever
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.optimizers.search.state import SearchState
from mlcompopt.pool import CpuPlan
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import PoolMaker, RunFrame
from mlcompopt.run.front import Offer, keep_front
from mlcompopt.run.loop import optimize
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Catalogue, Toolchain
from mlcompopt.toolchains.tuning import Kind

_LADDER_SHARE, _LADDER_SECONDS = 0.15, 30
"""The ladder's builds get this share of the budget, or these seconds if they are more."""
_LADDER_MOST = 0.25
"""But no more than this share of the time that is left."""
_SUBMIT_SECONDS = 10
"""Between two candidates for validation, each of which costs a run of the check."""
_USERS_OWN_PERCENT = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shrinking:
    """Which program to shrink, where, for how long, and within what bounds."""

    root_dir: Path
    toolchain: Toolchain
    corpus: Corpus
    time_budget: float
    cpus: CpuPlan
    seed: int = 0
    check: Check | None = None
    experimental: bool = False
    """Whether to try the options that LLVM leaves off."""
    network: bool = True
    exempt_functions: Sequence[str] = ()
    exempt_files: Sequence[str] = ()
    start: Policy | None = None
    search: Search = field(default_factory=lambda: configured(Search))
    started: float | None = None
    """The `time.monotonic()` from which the budget counts, by default that of calling `shrink`."""
    builtin: bool = field(default_factory=lambda: configured(WarmStart).builtin)
    limits: Limits = NO_LIMITS
    rungs: Sequence[str] = ()
    """Those of the ladder to start from."""

    def __post_init__(self) -> None:
        check_names(self.rungs)
        if not self.corpus.program_name:
            raise UserError(
                f"{self.corpus.path} has no link, so there is no binary to shrink. Extract it "
                "with --program or --link_command."
            )
        if (self.experimental or self.search.options) and self.check is None:
            raise UserError(
                f"{'--experimental' if self.experimental else 'Search.options'} can break a "
                "program, so it needs a test. Add --check_command."
            )


def shrink(
    request: Shrinking,
    make_pool: PoolMaker,
    advise: Callable[[Sequence[Row]], object] = lambda _: None,
) -> None:
    """Searches in `request.root_dir`, from what that holds. `advise` gets the ladder early."""
    started = time.monotonic() if request.started is None else request.started
    corpus, toolchain = request.corpus, request.toolchain
    with RunFolder(request.root_dir).claim() as folder:
        if (folder.checkpoint.exists() or folder.evolution.exists()) and not folder.search.exists():
            raise UserError(
                f"{folder.root} holds a training run. Use another --root_dir, and start from "
                f"its policy with --policy_path={folder.best_policy}."
            )
        state, stored = SearchState.load(folder.root), _stored_policies(request, folder)
        folder.forget_rounds_after(state.round)
        budget = Budget(request.time_budget, started, state.elapsed_seconds)
        with RunFrame(folder, make_pool, toolchain, request.cpus, [corpus], budget) as frame:
            (measured,) = frame.measure(
                [Trial(corpus.path, check=request.check, workload=request.limits.workload)]
            )
            baseline = own_build(corpus, measured)
            patterns = request.exempt_functions, request.exempt_files
            exempt = Exemptions.matching(*patterns, corpus, baseline, frame.measure)
            bounds = _bounds(request)
            objective = _objective(request, bounds, exempt, budget)
            frame.validate([corpus], objective, fitted=True, baseline=measured)
            fingerprint = frame.evaluators[corpus.path].fingerprint(baseline)
            state = state.valid_for(digest(fingerprint, *objective.settings))

            empty = toolchain.empty_policy(corpus.kind, exempt.files)
            ladder = Ladder(corpus, empty, baseline, objective, frame.evaluators.measure)
            bounds.flags.update(ladder.permitted(request.rungs))
            rows = state.switches
            if request.search.switches and not request.limits.for_speed and not rows:
                seconds = max(_LADDER_SHARE * budget.seconds, _LADDER_SECONDS)
                limit = time.monotonic() + min(seconds, _LADDER_MOST * budget.left)
                rows.extend(ladder.climb(request.rungs, limit, measured.cpu_seconds))
            if rows[1:]:
                advise(rows)
            frame.describe(
                command="shrink", switches=rows[1:] and rows, is_checked=bool(request.check)
            )
            empty, start = ladder.start([*request.rungs, *(r.name for r in rows if r.is_taken)])

            subject, pace = _subject(request, objective, measured, start, empty, exempt, budget)
            search = _search(request, subject, pace, len(frame.pool.workers), bounds, stored)
            search.restore(state)
            optimize(frame, search, "Searching", _SUBMIT_SECONDS)
            if offers := [Offer(*each) for each in search.front()]:
                keep_front(frame, objective, offers)
            frame.finish()


def _catalogue(request: Shrinking, kind: Kind) -> Catalogue:
    return request.toolchain.catalogue(kind, request.corpus.triple, request.limits.for_speed)


def _bounds(request: Shrinking) -> Bounds:
    experimental = _catalogue(request, request.corpus.kind).experimental.keys()
    barred = () if request.experimental else experimental - {*request.search.options}
    return Bounds(barred, request.network)


def _objective(request: Shrinking, bounds: Bounds, exempt: Exemptions, budget: Budget) -> Objective:
    chosen = request.experimental, request.network, [*request.exempt_functions], [*exempt.files]
    settings = request.check and request.check.argv, chosen, *sorted(request.rungs)
    check = request.check and dataclasses.replace(request.check, cutoff=budget.cutoff)
    return request.limits.objective([request.corpus], [bounds, exempt], check, settings)


def _subject(
    request: Shrinking,
    objective: Objective,
    measured: Measurement,
    start: Build,
    empty: Policy,
    exempt: Exemptions,
    budget: Budget,
) -> tuple[Subject, Pace]:
    corpus, kind = request.corpus, empty.tuning.kind_in(request.corpus.kind)
    costs = {module.name: faults.retry(module.byte_size) for module in corpus.modules}
    costs |= corpus.watched.costs if corpus.watched else {}
    pace = Pace(budget, request.search.rounds, costs, kind.has_lto)
    baseline = own_build(corpus, measured)
    about = empty, costs, pace.seconds(measured), exempt.functions
    return Subject(corpus.path, kind, objective, baseline, start, *about), pace


def _search(
    request: Shrinking,
    subject: Subject,
    pace: Pace,
    workers: int,
    bounds: Bounds,
    stored: Sequence[Policy],
) -> LocalSearch:
    corpus, toolchain = request.corpus, request.toolchain
    levers = _levers(request, subject, pace, workers)
    # An LTO link keeps one worker busy, and a build without LTO one for every few modules.
    width = workers if subject.kind.has_lto else -(-workers * 4 // max(len(subject.costs), 4))
    width = 1 if corpus.watched and corpus.watched.obstacle else width
    starts = [
        bounds.permitted(choices_of(toolchain.adapt(policy)[0]))
        for policy in stored
        if policy.tuning.build in (None, subject.kind)
    ]
    shipped = None
    if request.builtin and "options" in levers and not request.limits.for_speed:
        # Its network would slow every trial, so that is left to the network's lever.
        shipped = choices_of(toolchain.builtin(subject.kind, corpus.triple).without_network())
    return LocalSearch(subject, levers, pace, width, starts, shipped)


def _levers(request: Shrinking, subject: Subject, pace: Pace, workers: int) -> dict[str, Lever]:
    corpus, wanted = request.corpus, request.search.levers
    catalogue = _catalogue(request, subject.kind)
    levers: dict[str, Lever] = {}
    if "options" in wanted:
        more = dict(catalogue.experimental if request.experimental else {})
        moves = moves_of(
            catalogue, more | dict.fromkeys(request.search.options, _USERS_OWN_PERCENT)
        )
        per_file = "files" in wanted and (catalogue.per_file_under_lto or not subject.kind.has_lto)
        levers["options"] = OptionLever(subject, pace, moves, per_file, request.seed)
    if "answers" in wanted:
        levers["answers"] = AnswerLever(subject)
    if "functions" in wanted:
        levers["functions"] = FunctionOptionLever(subject, catalogue.function_options)
    if not isinstance(toolchain := request.toolchain, Clang):
        return levers
    if "registers" in wanted and request.network and not subject.frozen:
        levers["registers"] = RegisterLever(subject, pace, request.seed)
    if request.limits.for_speed:
        return levers
    if "levels" in wanted:
        levels = faults.retry(
            lambda: Counter(m.command().optimization_level for m in corpus.modules)
        )
        steps = corpus.watched.steps if corpus.watched else ()
        levels.update(optimization_level(step.argv) for step in steps if step.sources)
        levers["levels"] = LevelLever(subject, levels.most_common(1)[0][0])
    if "network" in wanted and request.network and corpus.modules and subject.kind == corpus.kind:

        def make_trainer() -> PolicyGradient:
            warm_start = dataclasses.replace(configured(WarmStart), builtin=request.builtin)
            settings = warm_start, configured(Collection), configured(Learning)
            return PolicyGradient([corpus], toolchain, pace.budget, request.seed, settings)

        in_cxx = sum(subject.costs[m.name] for m in corpus.modules if not faults.retry(m.is_c))
        share = in_cxx / sum(subject.costs.values())
        levers["network"] = NetworkLever(
            subject, pace, workers, share, request.root_dir, make_trainer
        )
    return levers


def _stored_policies(request: Shrinking, folder: RunFolder) -> list[Policy]:
    """What earlier runs in the folder have left, and the policy that the user has named."""
    paths = [folder.best_policy, folder.latest_policy]
    paths += sorted(folder.front.glob("*-bytes")) if request.limits.workload else ()
    policies = []
    for policy in filter(None, [*(Policy.load(p) for p in paths if p.exists()), request.start]):
        if sentence := mismatch(policy.tuning, request.corpus):
            _log.warning("%s", sentence)
        if bool(policy.tuning.gcc) != isinstance(request.toolchain, Clang):
            policy.columns(request.toolchain.features)
            policies.append(policy)
    return policies
