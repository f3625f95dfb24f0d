"""`shrink` on a pool of the caller's: what is asked, and the parts that it is made of."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.api.validation import validate_fitted
from mlcompopt.base import secrets
from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.library import with_library
from mlcompopt.measure import fitting
from mlcompopt.measure.guards.builds import BinaryGuards, unreadable
from mlcompopt.measure.guards.exemptions import exempt_files
from mlcompopt.measure.joining import joined
from mlcompopt.measure.ladder import Ladder, MeasuredRung, check_names
from mlcompopt.measure.limits import NO_LIMITS, Limits
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.store import digest
from mlcompopt.measure.suitability import mismatch, own_build
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.gradient.settings import WarmStart
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.optimizers.search.assembling import SearchPlan, costs_of
from mlcompopt.optimizers.search.bounds import Bounds
from mlcompopt.optimizers.search.choices import Choices, choices_of
from mlcompopt.optimizers.search.lever import SearchProblem
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.optimizers.search.state import SearchState
from mlcompopt.pool import CpuPlan
from mlcompopt.run.context import PoolMaker, RunContext
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.front import Offer, keep_front
from mlcompopt.run.loop import optimize
from mlcompopt.toolchains.configuration import Verification
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.toolchains.rungs import LIBRARY

_LADDER_SHARE, _LADDER_SECONDS = 0.15, 30
"""The ladder's builds get this share of the budget, or these seconds if they are more."""
_LADDER_MOST = 0.25
"""But no more than this share of the time that is left."""
_SUBMIT_SECONDS = 10
"""Between two candidates for validation, each of which costs a run of the check."""
_MOSTLY_CHANGED = 0.6
"""If this share of the code has changed since an earlier policy, all is searched again."""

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
    """The rungs that the search starts with."""
    library_source: Path | None = None
    other_programs: Sequence[Corpus] = ()
    """Further programs of the same build. The one policy is for them all."""

    @property
    def corpora(self) -> list[Corpus]:
        return [self.corpus, *self.other_programs]

    def __post_init__(self) -> None:
        check_names(self.rungs)
        if not self.corpus.program_name:
            raise UserError(
                f"{self.corpus.path} has no link, so there is no binary to shrink. Extract it "
                "with --program or --link_command."
            )
        for other in self.other_programs:
            if (other.kind, other.triple) != (self.corpus.kind, self.corpus.triple):
                first, second = (
                    f"{c.program_name} is for {c.triple} with {c.kind.label}"
                    for c in (self.corpus, other)
                )
                raise UserError(
                    f"A policy is for one target and kind of build, but {first}, and {second}. "
                    "Shrink each with a --root_dir of its own."
                )
        if (self.experimental or self.search.options) and self.check is None:
            raise UserError(
                f"{'--experimental' if self.experimental else 'Search.options'} can break a "
                "program, so it needs a test. Add --check_command."
            )


def shrink(
    request: Shrinking,
    make_pool: PoolMaker,
    advise: Callable[[Sequence[MeasuredRung]], object] = lambda _: None,
    folder: RunFolder | None = None,
) -> None:
    """Searches in `request.root_dir`, from what that holds. `advise` gets the ladder early.

    `folder` is that same folder, if the caller has claimed it already.
    """
    started = time.monotonic() if request.started is None else request.started
    corpora, toolchain = request.corpora, request.toolchain
    with (folder or RunFolder(request.root_dir)).claim() as folder:
        if folder.command() == "train":
            raise UserError(
                f"{folder.root} holds a training run. Use another --root_dir, and start from "
                f"its policy with --policy_path={folder.best_policy}."
            )
        state, stored = SearchState.load(folder.root), _stored_policies(request, folder)
        folder.forget_rounds_after(state.round)
        budget = Budget(request.time_budget, started, state.elapsed_seconds)
        with RunContext(folder, make_pool, toolchain, request.cpus, corpora, budget) as context:
            check = request.check and dataclasses.replace(
                request.check, cutoff=budget.cutoff, record=str(folder.failed_checks)
            )
            measured = _baselines(context, check, request.limits.workload)
            baseline = joined(measured).build
            assert baseline is not None
            files = exempt_files(request.exempt_functions, request.exempt_files, baseline.each)
            bounds = _bounds(request)
            chosen = request.experimental, request.network, [*request.exempt_functions], [*files]
            settings = check and check.argv, chosen, *sorted(request.rungs)
            settings += (LIBRARY,) if request.library_source else ()
            objective = request.limits.objective(corpora, [bounds], check, settings)
            validate_fitted(context, corpora, objective, baselines=measured)
            pairs = zip(corpora, baseline.each, strict=True)
            fingerprints = [context.evaluators[each.path].fingerprint(own) for each, own in pairs]
            state = state.valid_for(digest(*fingerprints, *objective.settings))

            empty = _fitted(
                request, context, toolchain.empty_policy(request.corpus.kind, files), baseline
            )
            measure = context.evaluators.measure
            ladder = Ladder(corpora, empty, baseline, objective, measure, request.library_source)
            bounds.flags.update(ladder.permitted(request.rungs))
            rows = state.switches
            if request.search.switches and not request.limits.for_speed and not rows:
                seconds = max(_LADDER_SHARE * budget.seconds, _LADDER_SECONDS)
                limit = time.monotonic() + min(seconds, _LADDER_MOST * budget.left)
                rows.extend(ladder.climb(request.rungs, limit, budget.spent / 2))
            if rows[1:]:
                advise(rows)
            context.describe(command="shrink", switches=rows[1:] and rows, is_checked=bool(check))

            empty, start = ladder.start([*request.rungs, *(r.name for r in rows if r.is_taken)])
            empty = _fitted(request, context, empty, start)
            costs = costs_of([with_library(c, empty.config.extra.library) for c in corpora])
            pace = Pace(budget, request.search.rounds, costs, empty.config.has_lto)
            starts, focus = _starts(request, stored, empty, pace)
            delicate = _delicate(objective, start, empty)
            paths = [each.path for each in corpora]
            problem = SearchProblem(paths, objective, baseline, start, empty, pace, delicate, focus)
            about = request.seed, request.builtin, request.experimental, request.network
            plan = SearchPlan(corpora, toolchain, request.search, *about)
            search = plan.search(
                problem, len(context.pool.workers), [*map(bounds.permitted, starts)]
            )
            search.restore(state)
            optimize(context, search, "Searching", _SUBMIT_SECONDS)
            if offers := [Offer(*each) for each in search.front()]:
                keep_front(context, objective, offers)
            context.finish()


def _baselines(
    context: RunContext, check: Check | None, workload: Check | None
) -> list[Measurement]:
    measured = context.measure(
        [Trial(c.path, check=check, workload=workload) for c in context.corpora]
    )
    for corpus, result in zip(context.corpora, measured, strict=True):
        if reason := unreadable(own_build(corpus, result)):
            raise UserError(f"No guard can read {corpus.program_name}, since {reason}.")
    return measured


def _bounds(request: Shrinking) -> Bounds:
    corpus = request.corpus
    catalogue = request.toolchain.catalogue(corpus.kind, corpus.triple, request.limits.for_speed)
    barred = catalogue.experimental.keys() - {*request.search.options}
    return Bounds(() if request.experimental else barred, request.network)


def _fitted(request: Shrinking, context: RunContext, empty: Policy, start: Build) -> Policy:
    """`start` is the build of `empty`."""
    pairs = zip(request.corpora, start.each, strict=True)
    units = [(c, context.evaluators[c.path].units(own.start or own)) for c, own in pairs]
    graph = request.corpus.program
    words = secrets.redacted(graph.commands.build) if graph else ()
    limits = (*request.exempt_functions,), request.limits.max_stack_growth
    return fitting.fitted_to(empty, units, Verification({}, fitting.portable(words), *limits))


def _delicate(objective: Objective, start: Build, empty: Policy) -> dict[str, int | None]:
    """Where programs differ on how much of a function must stay, all of it does."""
    guards = (guard for guard in objective.guards if isinstance(guard, BinaryGuards))
    found: dict[str, int | None] = {}
    for guard, own in itertools.product(guards, start.each):
        for name, how in guard.frozen(own.start or own, empty.config).items():
            found[name] = how.length if found.get(name, how.length) == how.length else None
    return found


def _starts(
    request: Shrinking, stored: Sequence[Policy], empty: Policy, pace: Pace
) -> tuple[list[Choices], frozenset[str]]:
    """The stored policies' choices that still match something, and the modules to focus on."""
    starts, focus, units = [], None, empty.config.units
    for policy in (request.toolchain.adapt(each)[0] for each in stored):
        config = policy.config
        if config.build not in (None, empty.config.build) and (config.is_fitted or not config.gcc):
            continue
        choices: Choices = {}
        for corpus in request.corpora:
            own = fitting.rebased(config, corpus, units)
            choices = {**choices, **choices_of(dataclasses.replace(policy, config=own))}
        starts.append(choices)
        if config.is_fitted and choices:
            changed = {
                name for c in request.corpora for name in fitting.changed_units(config, c, units)
            }
            focus = changed if focus is None else min(focus, changed, key=len)
    share = sum(pace.costs[name] for name in focus or ()) / sum(pace.costs.values())
    if focus and share < _MOSTLY_CHANGED:
        _log.info("The search keeps to the %d of the sources that have changed.", len(focus))
        return starts, frozenset(focus)
    return starts, frozenset()


def _stored_policies(request: Shrinking, folder: RunFolder) -> list[Policy]:
    """What earlier runs in the folder have left, what the build has, and what the user names."""
    paths = [
        folder.best_policy,
        folder.latest_policy,
        *sorted(folder.earlier_best.glob("round-*"))[-1:],
    ]
    paths += sorted(folder.front.glob("*-bytes")) if request.limits.workload else ()
    paths += map(
        Path, filter(None, request.corpus.program.policies if request.corpus.program else ())
    )
    policies = []
    for policy in filter(None, [*(Policy.load(p) for p in paths if p.exists()), request.start]):
        if sentence := mismatch(policy.config, request.corpus):
            _log.warning("%s", sentence)
        if bool(policy.config.gcc) != bool(request.toolchain.features):
            policy.require(request.toolchain.features)
            policies.append(policy)
    return policies
