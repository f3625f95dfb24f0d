"""Decides at which places a repeat may be outlined, where it would go, and what that saves."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .instruction import Flow
from .listing import Listing
from .model import Function, Program
from .repeats import Place, Repeat, Step, first_of
from .target import NEAR

_UNWINDING_BYTES = {"": 0, "cantunwind": 2, "ehabi": 6, "eh_frame": 20}
"""The linker merges equal neighbours in EHABI's index, so its entries cost less than 8."""
_MOST_AHEAD = 1000
"""The bytes that may be placed ahead of a function, which must all reach it by a short jump."""


@dataclass
class Plan:
    """A function to outline, or more calls of one that exists."""

    steps: list[Step]
    link: int | None
    """The register through which it returns, or None for a tail."""
    places: list[Place]
    benefit: float = 0
    host: Function | None = None
    """It is placed next to this function."""
    is_ahead: bool = False
    joins_host: bool = False
    """It goes into the section of its host."""
    falls_through: bool = False
    """It ends by running on into its host."""
    existing: Function | None = None
    is_shared: bool = False
    is_in_place: bool = False
    """It is a tail that stays at the first of its places, and the others jump there."""

    @property
    def returns_at_end(self) -> bool:
        """It needs a return after its steps, which a call that comes last makes needless."""
        if self.link is None:
            return False
        length = len(self.steps)
        leads_to_end = any(step.distance == length - at for at, step in enumerate(self.steps))
        return leads_to_end or self.steps[-1].instruction.flow is not Flow.CALL


class Planner:
    def __init__(self, program: Program, listing: Listing) -> None:
        self.program, self.listing, self.target = program, listing, program.target
        self.passes = program.settings.passes
        self.by_name = {function.name: function for function in program.functions()}
        self.bytes_ahead: dict[Function, int] = {}

    def plan(
        self, repeat: Repeat, links: Sequence[int | None], existing: Sequence[Plan], is_shared: bool
    ) -> Plan | None:
        """The best that can be done with the places that are still free."""
        taken = self.listing.taken
        free = [p for p in repeat.places if taken.find(1, first_of(p), p[0] + 1) < 0]
        if len(free) < (1 if existing or is_shared else 2):
            return None
        steps = repeat.steps()
        last = steps[-1].instruction
        if last.flow is Flow.CALL:
            links = [link for link in links if link == last.link]
        plans: list[Plan] = []
        for link in links:
            draft = Plan(steps, link, self._legal_places(free, steps, link))
            if not draft.places:
                continue
            for earlier in existing:
                if earlier.link == link:
                    plans.append(self._priced(replace(earlier, places=draft.places), 0))
            if is_shared:
                if self._can_stand_alone(draft):
                    plans.append(self._priced(replace(draft, is_shared=True), 0))
            elif draft.places[1:]:
                plans += self._placements(draft, repeat.size)
        return max(plans, key=lambda plan: plan.benefit, default=None)

    def _legal_places(
        self, places: list[Place], steps: list[Step], link: int | None
    ) -> list[Place]:
        legal: list[Place] = []
        end = -1
        written = 0
        for step in steps:
            written |= step.instruction.writes
        for place in places:
            if first_of(place) > end and self._is_legal(place, link, written):
                legal.append(place)
                end = place[0]
        return legal

    def _is_legal(self, place: Place, link: int | None, written: int) -> bool:
        """Whether a call through `link`, or else a jump, can replace the place's instructions."""
        listing, target = self.listing, self.target
        anchor, top, _, _ = place
        first, nodes = first_of(place), listing.nodes
        live = 0
        for node in nodes[first : top + 2]:
            live |= node.live_in
        starts_region = listing.owners[anchor].has_handlers and any(
            node.starts_region for node in nodes[first + 1 : anchor + 1]
        )
        if link is None:
            if not target.has_far_jump and listing.busy[target.link][top + 1]:
                return False
            return not live & target.jump_scratch and not starts_region
        if live & (target.scratch(link) | 1 << link):
            return False
        if nodes[anchor].instruction.flow is Flow.CALL:
            return (
                listing.busy[link].find(1, first, anchor) < 0
                and listing.reframes.find(1, first, anchor) < 0
                and not nodes[anchor].live_in & target.jump_scratch & ~target.call_scratch
            )
        # The caller's unwinder doesn't know of a save within the sequence until it has returned.
        has_save = listing.saves.find(1, first, anchor + 1) >= 0
        if starts_region or (has_save and written & target.callee_saved):
            return False
        return listing.busy[link].find(1, first, anchor + 1) < 0

    def _placements(self, draft: Plan, size: float) -> list[Plan]:
        """The ways to make a new copy: in place, ahead of its callee, or among its users."""
        listing, target = self.listing, self.target
        owner = listing.owners[draft.places[0][0]]
        last = draft.steps[-1]
        has_exits = any(step.exit for step in draft.steps)
        plans = []
        if draft.link is None and owner is listing.owners[draft.places[-1][0]]:
            plans += self._in_place(draft)
        if draft.link is None and has_exits:
            return plans
        size = self.body_size(draft, size)
        callee = self.by_name.get(last.instruction.callee)
        if callee and not has_exits and self._can_precede(callee, draft, size):
            falls = (
                "fallthrough" in self.passes
                and len(draft.steps) > 1
                and not draft.returns_at_end
                and not (callee.ahead and callee.ahead[-1].precedes)
            )
            plan = replace(draft, host=callee, is_ahead=True, joins_host=True, falls_through=falls)
            jump = 0 if falls else target.short
            plans.append(self._priced(plan, size - last.instruction.size + jump))
        if self._can_stand_alone(draft):
            plan = self._near_users(draft, has_exits)
            if plan.joins_host or not has_exits:
                plans.append(self._priced(plan, size))
        return plans

    def body_size(self, plan: Plan, size: float) -> float:
        """Adds the return, the padding and the unwinding tables to the `size` of the steps."""
        size += _UNWINDING_BYTES[self.listing.owners[plan.places[0][0]].unwinding]
        if plan.returns_at_end:
            size += self.target.short
        return size + 1 if any(step.pool_bytes for step in plan.steps) else size

    def _can_stand_alone(self, plan: Plan) -> bool:
        """Thumb-1 can turn a call into a jump only from just ahead of the callee."""
        last = plan.steps[-1].instruction
        return self.target.has_far_jump or plan.link is None or not last.callee

    def _in_place(self, draft: Plan) -> list[Plan]:
        whole = [place for place in draft.places if not place[2]]
        if not whole:
            return []
        kept = whole[len(whole) // 2]
        addresses, jump = self.listing.addresses, self.target.jump()
        plan = replace(draft, places=[kept], is_in_place=True)
        for place in draft.places:
            distance = addresses[kept[1] + 1] - addresses[place[1] + 1]
            saving = place[3] - self.target.branch_size(jump, distance) - self._penalty(place)
            if place is not kept and saving > 0:
                plan.places.append(place)
                plan.benefit += saving
        return [plan]

    def _can_precede(self, callee: Function, draft: Plan, size: float) -> bool:
        """Whether the sequence can go into the section of the function that it ends in."""
        symbols, section = self.program.symbols, callee.section
        if section.is_grouped or section.is_closed or callee.name in symbols.weak:
            return False
        if callee.padding > self.target.short - 2:
            return False
        if self.bytes_ahead.get(callee, 0) + size > _MOST_AHEAD:
            return False
        # The callee may be kept when all that use the sequence are dropped, with what they name.
        if any(step.instruction.symbols or step.instruction.callee for step in draft.steps[:-1]):
            owners = self.listing.owners
            return any(section.roots <= owners[p[0]].section.roots for p in draft.places)
        return True

    def _near_users(self, draft: Plan, has_exits: bool) -> Plan:
        """Places it at the start or end of one of its users, with as many as possible in reach."""
        listing = self.listing
        sites = [listing.addresses[place[0]] for place in draft.places]
        users = list(dict.fromkeys(listing.owners[place[0]] for place in draft.places))
        choices = []
        for user in users:
            first, last = listing.spans[user]
            for is_ahead, index in ((False, last), (True, first)):
                if is_ahead and user.name in self.program.symbols.exported:
                    continue  # It may be an entry point that has to come first in the image.
                address = listing.addresses[index]
                near = bisect_right(sites, address + NEAR) - bisect_left(sites, address - NEAR)
                choices.append((near, user, is_ahead))
        _, host, is_ahead = max(choices, key=lambda choice: choice[0])
        section = host.section
        joins = not section.is_closed and all(
            user.section is section
            or (user.section.roots <= section.roots and not section.is_grouped)
            for user in users
        )
        return replace(draft, host=host, is_ahead=is_ahead, joins_host=joins)

    def _priced(self, plan: Plan, size: float) -> Plan:
        """Keeps the places that gain, and works out the benefit."""
        listing, target = self.listing, self.target
        address = None
        if plan.host in listing.spans:
            first, last = listing.spans[plan.host]
            address = listing.addresses[first if plan.is_ahead else last]
        run = plan.host.run if plan.host and plan.joins_host else None
        by_linker = target.linker_shortens and plan.link in (None, target.link)
        places, plan.benefit = [], -size
        for place in plan.places:
            is_near = address is not None and abs(listing.addresses[place[0]] - address) < NEAR
            by_assembler = plan.link is None and listing.owners[place[0]].run == run
            cost = target.short if is_near and (by_linker or by_assembler) else target.far
            saving = place[3] - cost - self._penalty(place)
            if saving > 0:
                places.append(place)
                plan.benefit += saving
        plan.places = places
        return plan

    def _penalty(self, place: Place) -> int:
        return self.program.settings.loop_cost if self.listing.nodes[place[0]].in_leaf_loop else 0

    def note(self, plan: Plan) -> None:
        """Takes account of a function that has been added."""
        if plan.host and plan.is_ahead:
            size = sum(step.instruction.size + step.pool_bytes for step in plan.steps)
            self.bytes_ahead[plan.host] = self.bytes_ahead.get(plan.host, 0) + size
