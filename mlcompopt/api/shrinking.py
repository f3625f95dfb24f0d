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
from mlcompopt.measure.limits import NO_LIMITS, Limits
from mlcompopt.measure.store import digest
from mlcompopt.measure.suitability import mismatch, own_build
from mlcompopt.measure.switches import Switch, try_switches
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.gradient.optimizer import PolicyGradient
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.optimizers.search.bounds import Bounds
from mlcompopt.optimizers.search.choices import Choices, choices_of
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Lever, Subject
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.network import NetworkLever
from mlcompopt.optimizers.search.optimizer import LocalSearch
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.optimizers.search.state import SearchState
from mlcompopt.pool import CpuPlan
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import PoolMaker, RunFrame
from mlcompopt.run.loop import optimize
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

_SWITCHES_SHARE, _SWITCHES_SECONDS = 0.15, 30
"""The builds for advice get this share of the budget, or these seconds if they are more."""
_SWITCHES_MOST = 0.25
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

    def __post_init__(self) -> None:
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
    advise: Callable[[Sequence[Switch]], object] = lambda _: None,
) -> None:
    """Searches in `request.root_dir`, from what that holds. `advise` gets the switches early."""
    started = time.monotonic() if request.started is None else request.started
    corpus, toolchain = request.corpus, request.toolchain
    with RunFolder(request.root_dir).claim() as folder:
        if folder.checkpoint.exists() and not folder.search.exists():
            raise UserError(
                f"{folder.root} holds a training run. Use another --root_dir, and start from "
                f"its policy with --policy_path={folder.best_policy}."
            )
        state, starts = SearchState.load(folder.root), _starts(request, folder)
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
            chosen = request.experimental, request.network, [*patterns[0]], [*exempt.files]
            settings = request.check and request.check.argv, chosen
            check = request.check and dataclasses.replace(request.check, cutoff=budget.cutoff)
            objective = request.limits.objective([corpus], [bounds, exempt], check, settings)
            frame.validate([corpus], objective, fitted=True, baseline=measured)
            fingerprint = frame.evaluators[corpus.path].fingerprint(baseline)
            state = state.valid_for(digest(fingerprint, *objective.settings))

            if request.search.switches and corpus.program and not state.switches:
                seconds = max(_SWITCHES_SHARE * budget.seconds, _SWITCHES_SECONDS)
                limit = time.monotonic() + min(seconds, _SWITCHES_MOST * budget.left)
                measure = frame.evaluators.measure
                state.switches.extend(try_switches(corpus, measured, measure, limit))
            if state.switches[1:]:
                advise(state.switches)
            frame.describe(command="shrink", switches=state.switches[1:] and state.switches)

            costs = {module.name: faults.retry(module.byte_size) for module in corpus.modules}
            costs |= corpus.watched.costs if corpus.watched else {}
            pace = Pace(budget, request.search.rounds, costs, corpus.kind.has_lto)
            empty = toolchain.empty_policy(corpus.kind, exempt.files)
            seconds = pace.seconds(measured)
            subject = Subject(
                corpus.path,
                corpus.kind,
                objective,
                baseline,
                empty,
                costs,
                seconds,
                exempt.functions,
            )
            workers = len(frame.pool.workers)
            levers = _levers(request, subject, pace, workers)
            # An LTO link keeps one worker busy, and a build without LTO one for every few modules.
            width = workers if corpus.kind.has_lto else -(-workers * 4 // max(len(costs), 4))
            width = 1 if corpus.watched and corpus.watched.obstacle else width
            shipped = _builtin_start(request) if request.builtin and "options" in levers else None
            search = LocalSearch(
                subject, levers, pace, width, [*map(bounds.permitted, starts)], shipped
            )
            search.restore(state)
            optimize(frame, search, "Searching", _SUBMIT_SECONDS)
            frame.finish()


def _bounds(request: Shrinking) -> Bounds:
    catalogue = request.toolchain.catalogue(request.corpus.kind, request.corpus.triple)
    barred = (
        () if request.experimental else catalogue.experimental.keys() - {*request.search.options}
    )
    return Bounds(barred, request.network)


def _levers(request: Shrinking, subject: Subject, pace: Pace, workers: int) -> dict[str, Lever]:
    corpus, wanted = request.corpus, request.search.levers
    levers: dict[str, Lever] = {}
    if "options" in wanted:
        catalogue = request.toolchain.catalogue(corpus.kind, corpus.triple)
        more = dict(catalogue.experimental if request.experimental else {})
        moves = moves_of(
            catalogue, more | dict.fromkeys(request.search.options, _USERS_OWN_PERCENT)
        )
        per_file = "files" in wanted and (catalogue.per_file_under_lto or not corpus.kind.has_lto)
        levers["options"] = OptionLever(subject, pace, moves, per_file, request.seed)
    if "answers" in wanted:
        levers["answers"] = AnswerLever(subject)
    if not isinstance(toolchain := request.toolchain, Clang):
        return levers
    if "levels" in wanted:
        levels = faults.retry(
            lambda: Counter(m.command().optimization_level for m in corpus.modules)
        )
        steps = corpus.watched.steps if corpus.watched else ()
        levels.update(optimization_level(step.argv) for step in steps if step.sources)
        levers["levels"] = LevelLever(subject, levels.most_common(1)[0][0])
    if "network" in wanted and request.network and corpus.modules:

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


def _starts(request: Shrinking, folder: RunFolder) -> list[Choices]:
    """What earlier runs in the folder have left, and the policy that the user has named."""
    stored = [Policy.load(p) for p in (folder.best_policy, folder.latest_policy) if p.exists()]
    starts: list[Choices] = []
    is_gcc = not isinstance(request.toolchain, Clang)
    for policy in filter(None, [*stored, request.start]):
        if sentence := mismatch(policy.tuning, request.corpus):
            _log.warning("%s", sentence)
        if policy.tuning.fits(request.corpus.kind) and bool(policy.tuning.gcc) == is_gcc:
            policy.columns(request.toolchain.features)
            starts.append(choices_of(request.toolchain.adapt(policy)[0]))
    return starts


def _builtin_start(request: Shrinking) -> Choices | None:
    """Its options. Its network would slow every trial, so that is left to the network's lever."""
    policy = request.toolchain.builtin(request.corpus.kind, request.corpus.triple)
    if policy is None:
        return None
    return choices_of(policy.without_network())
