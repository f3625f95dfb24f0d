"""Outlines repeated sequences and merges equal tails, the most profitable first."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from . import extraction, sharing
from .listing import Listing
from .liveness import find_liveness
from .model import Node, Program
from .planning import Plan, Planner
from .repeats import Finder, Repeat


def outline_sequences(program: Program) -> None:
    catalogue = sharing.Catalogue(program.settings.shared)
    for _ in range(program.settings.rounds):
        if not Round(program, catalogue).run():
            break


@dataclass
class Candidate:
    repeat: Repeat
    links: Sequence[int | None]
    """The registers through which it may return. A tail has just None."""
    is_shared: bool = False
    done: list[Plan] = field(default_factory=list)


class Round:
    """Finds all repeats once, and takes those that pay and don't overlap."""

    def __init__(self, program: Program, catalogue: sharing.Catalogue) -> None:
        self.program, self.catalogue = program, catalogue
        functions = [f for f in program.functions() if not f.is_hot and not f.is_final]
        for function in functions:
            find_liveness(function, program.target)
        self.listing = Listing(program, functions)
        self.planner = Planner(program, self.listing)
        self.removed: set[Node] = set()

    def run(self) -> bool:
        """Returns whether anything was outlined."""
        candidates = list(self._candidates())
        queue = [
            (-self._most_benefit(c.repeat, c.links, c.is_shared), n)
            for n, c in enumerate(candidates)
        ]
        heapq.heapify(queue)
        has_changed = False
        while queue:
            _, number = heapq.heappop(queue)
            candidate = candidates[number]
            plan = self.plan(candidate)
            is_free = plan and (plan.existing or plan.is_shared or plan.is_in_place)
            if not plan or plan.benefit < max(
                0 if is_free else self.program.settings.least_benefit, 1
            ):
                continue
            if not queue or -plan.benefit <= queue[0][0]:
                self.apply(plan)
                has_changed = True
                if plan.existing:
                    candidate.done.append(plan)
            # The places that are left may pay for another copy, nearer to them.
            heapq.heappush(queue, (-plan.benefit, number))
        self.program.remove(self.program.functions(), self.removed)
        return has_changed

    def _most_benefit(self, repeat: Repeat, links: Sequence[int | None], is_shared: bool) -> float:
        target = self.program.target
        site = target.short if None in links or target.linker_shortens else target.far
        size = 0 if is_shared else repeat.size
        if repeat.last.instruction.callee and not is_shared:
            size -= target.far
        return sum(place[3] for place in repeat.places) - site * len(repeat.places) - size

    def _candidates(self) -> Iterator[Candidate]:
        passes, nodes = self.program.settings.passes, self.listing.nodes
        for is_tail in (True, False):
            if ("tails" if is_tail else "sequences") not in passes:
                continue
            finder = Finder(self.listing, is_tail, exits=is_tail or "exits" in passes)
            indices = (n.index for n in nodes if not (is_tail and n.instruction.falls_through))
            anchors = finder.anchors(indices)
            for repeat, link in self.catalogue.repeats(self.program, finder, anchors):
                yield Candidate(repeat, [link], is_shared=True)
            links: Sequence[int | None] = [None] if is_tail else self.program.target.links
            for repeat in finder.repeats(anchors):
                if self._most_benefit(repeat, links, is_shared=False) >= 1:
                    yield Candidate(repeat, links)

    def plan(self, candidate: Candidate) -> Plan | None:
        return self.planner.plan(
            candidate.repeat, candidate.links, candidate.done, candidate.is_shared
        )

    def apply(self, plan: Plan) -> None:
        if plan.is_in_place:
            extraction.merge_in_place(self.listing, plan, self.removed)
            return
        users = [self.listing.owners[place[0]] for place in plan.places]
        if plan.is_shared:
            plan.existing = sharing.shared_function(self.program, plan, users)
        elif not plan.existing:
            plan.existing = extraction.add_function(self.program, plan, users)
            self.planner.note(plan)
        extraction.replace_places(self.listing, plan, plan.existing, self.removed)
