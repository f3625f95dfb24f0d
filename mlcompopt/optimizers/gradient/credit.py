"""Works out what each overruled decision did to the size.

An explored compile differs from the greedy one in a few decisions, the flips. A flip can change
its callee, its caller, and whatever that caller is inlined into. It can also change the policy's
later answers, and is charged with those. Flips that change a common function are pooled, and share
the net change of the functions that they reach.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mlcompopt.measure.worker.exploration import FEW_USERS
from mlcompopt.measure.worker.interface import Episode

_KNOCK_ON_DEPTH = 3


@dataclass(frozen=True)
class Outcome:
    """Some flips, and the functions that they changed together."""

    flips: list[int]
    """Positions among the explored compile's decisions."""
    growth: dict[int, int]
    """Bytes gained or lost, by function."""


def assign_credit(greedy: Episode, explored: Episode) -> list[Outcome]:
    """Compares two compiles of one module. Flips that changed no size are left out."""
    # A policy treats folded functions alike, so a flip that parts them is charged as if it hadn't.
    growth = {
        function: round(change / max(each.copies.get(function, 1) for each in (greedy, explored)))
        for function in greedy.functions.keys() | explored.functions.keys()
        if (change := explored.functions.get(function, 0) - greedy.functions.get(function, 0))
    }
    sites = explored.sites.tolist()
    flips = [flip for flip in explored.flipped.nonzero()[0].tolist() if sites[flip][1]]

    _spread_bodies(growth, flips, greedy, explored)
    causes = _causes(growth, flips, greedy, explored)
    leaders = {flip: flip for flip in flips}

    def leader(flip: int) -> int:
        while leaders[flip] != flip:
            leaders[flip] = flip = leaders[leaders[flip]]
        return flip

    explained = sorted(function for function in growth if causes[function])
    for function in explained:
        first, *others = causes[function]
        for other in others:
            leaders[leader(other)] = leader(first)
    outcomes: defaultdict[int, Outcome] = defaultdict(lambda: Outcome([], {}))
    for flip in flips:
        outcomes[leader(flip)].flips.append(flip)
    for function in explained:
        outcomes[leader(min(causes[function]))].growth[function] = growth[function]
    return [outcome for outcome in outcomes.values() if outcome.growth]


def _causes(
    growth: dict[int, int], flips: list[int], greedy: Episode, explored: Episode
) -> defaultdict[int, set[int]]:
    """The flips that may have changed each function."""
    sites = explored.sites.tolist()
    before, after = (Counter(map(tuple, each.inlined.tolist())) for each in (greedy, explored))
    hosts, callers = callers_in(before | after), callers_in(greedy.sites.tolist() + sites)
    causes: defaultdict[int, set[int]] = defaultdict(set)
    for flip in flips:
        caller, callee = sites[flip]
        for function in (callee, *reachable(caller, hosts)):
            causes[function].add(flip)

    knock_ons = ((before - after) | (after - before)).keys() - {tuple(sites[f]) for f in flips}
    for _ in range(_KNOCK_ON_DEPTH):
        # Once a flip has inlined a callee's last call but one, the policy inlines the last. To have
        # the body's bytes and not pay for that copy would make inlining look better than it is.
        for caller, callee in sorted(knock_ons):
            for function in reachable(caller, hosts) & growth.keys():
                if callee in growth or not causes[function]:
                    causes[function] |= causes[callee]
        # A changed caller may take other answers later on, and so keep or lose other callees.
        causes |= {
            function: {cause for caller in callers[function] for cause in causes[caller]}
            for function in growth
            if not causes[function]
        }
    return causes


def _spread_bodies(
    growth: dict[int, int], flips: list[int], greedy: Episode, explored: Episode
) -> None:
    """Charges a few calls of a much-used callee only their part of the body that they bring back.

    In full, the body would outweigh any one call's saving, and inlining all of them would look best
    however much that costs.
    """
    decisions = explored.decisions
    users = decisions.observations[:, decisions.features.index("callee_users")]
    callees = explored.sites[:, 1]
    popular = {int(callees[flip]) for flip in flips}
    popular -= {int(callees[flip]) for flip in flips if users[flip] <= FEW_USERS}
    for callee in popular & growth.keys() - greedy.functions.keys():
        before, after = (np.sum(each.inlined[:, 1] == callee) for each in (greedy, explored))
        if after < before:
            growth[callee] = round(growth[callee] * (1 - after / before))


def callers_in(sites: Iterable[Sequence[int]]) -> defaultdict[int, set[int]]:
    callers: defaultdict[int, set[int]] = defaultdict(set)
    for caller, callee in sites:
        callers[callee].add(caller)
    return callers


def reachable(start: int, edges: defaultdict[int, set[int]]) -> set[int]:
    reached = {start}
    pending = list(reached)
    while pending:
        new = edges[pending.pop()] - reached
        reached |= new
        pending += new
    return reached
