"""`shrink`: advise the usual switches, search while validation checks the best, and finish."""

import dataclasses
import functools
import logging
import random
import time
from collections.abc import Callable, Sequence

from mlcompopt.measure.adapting import adapted, builtin_for
from mlcompopt.measure.scoring import mismatch
from mlcompopt.optimizers.search.bounds import BoundedScorer
from mlcompopt.optimizers.search.catalogue import moves_for
from mlcompopt.optimizers.search.choices import Choices, choices_of
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Lever
from mlcompopt.optimizers.search.network import NetworkLever
from mlcompopt.optimizers.search.offers import Offers
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.optimizers.search.record import Record
from mlcompopt.optimizers.search.search import BUILTIN, Searcher
from mlcompopt.optimizers.search.settings import Shrinking
from mlcompopt.optimizers.search.switches import Switch, try_switches
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import PoolMaker, RunFrame
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.policy import Policy

_SWITCHES_SHARE, _SWITCHES_SECONDS = 0.15, 30
"""The LTO builds for advice get this share of the budget, or these seconds if they are more."""
_LATE_SHARE = 0.25

_log = logging.getLogger(__name__)


def shrink(
    request: Shrinking,
    make_pool: PoolMaker,
    advise: Callable[[Sequence[Switch]], object] = lambda _: None,
) -> None:
    """Searches in `request.root_dir`, from what that holds. `advise` gets the switches early."""
    started = time.monotonic() if request.started is None else request.started
    deadline = started + request.time_budget
    with RunFolder(request.root_dir).claim() as folder:
        record = Record.load(folder)
        starts = _starts(request, folder)
        scoring = functools.partial(BoundedScorer, request)
        origin = started - record.elapsed_seconds
        with RunFrame(
            folder,
            make_pool,
            request.toolchain,
            request.cpus,
            [request.corpus],
            (),
            origin,
            scoring,
        ) as frame:
            (scorer,) = frame.programs
            assert isinstance(scorer, BoundedScorer)
            plain = scorer.baseline(frame.run)
            record = record.on(scorer.basis)
            levers = _levers(request, frame, scorer, deadline)
            if request.search.switches and not record.switches:
                limit = time.monotonic() + max(
                    _SWITCHES_SHARE * request.time_budget, _SWITCHES_SECONDS
                )
                record.switches = list(try_switches(frame, scorer.builder, plain, limit))
            if record.switches[1:]:
                advise(record.switches)
            frame.describe(command="shrink", switches=record.switches[1:] and record.switches)

            searcher = Searcher(scorer, levers, frame.run, _width(frame, scorer))
            record.restore(searcher, levers)
            searcher.start_from(starts)
            if request.builtin and "options" in levers and not searcher.best.choices:
                searcher.start_from([_builtin_start(request)], BUILTIN)
            offers = Offers(frame, scorer, searcher, lambda: record.save(frame, searcher, levers))
            try:
                stop_reason = _search(request, frame, searcher, offers, deadline)
            except KeyboardInterrupt:  # It has yet to pass the check, which a resumed run sees to.
                searcher.policy().save(folder.latest_policy)
                raise
            offers.close()
            frame.finish(stop_reason)


def _search(
    request: Shrinking, frame: RunFrame, searcher: Searcher, offers: Offers, deadline: float
) -> str:
    """Goes on until there is a reason to stop, and returns it."""
    budget, duration = request.time_budget, 0.0
    last_round = searcher.round + (request.search.rounds or 0)
    with frame.progress.bar("Searching", budget) as update, frame.profiler.phase("search"):
        while True:
            offers.tend()
            now = time.monotonic()
            update(min(budget - deadline + now, budget), f"{searcher.best.build.size:,} bytes")
            if request.search.rounds is not None and searcher.round >= last_round:
                return "rounds"
            closing = now + 2.2 * duration >= deadline
            if not searcher.step(closing):
                return "time budget" if closing else "nothing left to try"
            frame.log_round(searcher.round, searcher.builds, {"size": searcher.best.build.size})
            # What has been found is confirmed even past the deadline, or it would be lost.
            if closing and time.monotonic() + duration >= deadline:
                return "time budget"
            duration = (duration + min(time.monotonic() - now, 3 * duration or budget)) / 2


def _levers(
    request: Shrinking, frame: RunFrame, scorer: BoundedScorer, deadline: float
) -> dict[str, Lever]:
    builder, wanted, frozen = scorer.builder, request.search.levers, scorer.frozen
    levers: dict[str, Lever] = {}
    if "options" in wanted:
        late = deadline - _LATE_SHARE * request.time_budget
        moves, rng = moves_for(request, builder), random.Random(request.seed)
        levers["options"] = OptionLever(
            moves, builder, "files" in wanted, frozen, rng, lambda: time.monotonic() < late
        )
    if "answers" in wanted:
        levers["answers"] = AnswerLever(builder, scorer.baseline(frame.run), frozen)
    if "levels" in wanted:
        levers["levels"] = LevelLever(builder, scorer.baseline(frame.run), frozen)
    if "network" in wanted and request.network:
        levers["network"] = NetworkLever(request, frame, scorer.plain, deadline)
    return levers


def _width(frame: RunFrame, scorer: BoundedScorer) -> int:
    """An LTO link keeps one worker busy, and a build without LTO one for every few modules."""
    workers, builder = len(frame.pool.workers), scorer.builder
    return workers if builder.kind.has_lto else -(-workers * 4 // max(len(builder.jobs), 4))


def _starts(request: Shrinking, folder: RunFolder) -> list[Choices]:
    """What earlier runs in the folder have left, and the policy that the user has named."""
    stored = [Policy.load(p) for p in (folder.best_policy, folder.latest_policy) if p.exists()]
    starts: list[Choices] = []
    for policy in filter(None, [*stored, request.start]):
        if sentence := mismatch(policy.tuning, request.corpus):
            _log.warning("%s", sentence)
        if policy.tuning.fits(request.corpus.kind):
            policy.columns(request.toolchain.features)
            starts.append(choices_of(adapted(policy, request.toolchain)[0]))
    return starts


def _builtin_start(request: Shrinking) -> Choices:
    """Its options. Its network would slow every trial, so that is left to the network's lever."""
    policy = builtin_for(request.corpus.kind, request.corpus.triple, request.toolchain)
    policy = dataclasses.replace(policy, tuning=builtin.for_heuristic(policy.tuning))
    return choices_of(policy.without_network())
