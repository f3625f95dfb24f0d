"""The lever of the compiler's options, for the program and for single files, and of its passes.

Each move has an expected gain. That starts from the catalogue's figure, and follows
what the move and its relatives have done to this program.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import Change, changed
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, SearchProblem, Solution
from mlcompopt.optimizers.search.moves import Move, neighbours, relatives

_SAMPLE = 0.2
"""Without LTO, a move is first tried on this share of the code."""
_SAMPLES_AT_ONCE = 3
_LEAST_FOR_A_FILE = 12
"""The bytes that make it worth giving a file options of its own."""
_PRELINK_COST, _ROUGH_COST = 2.5, 0.4
_ROUGH_ERROR = 3
"""The bytes by which a rough build may seem better than a real one."""
_PUT_OFF = 0.001
"""A move that slows all later builds waits for a while, unless nothing else is left."""
_UNDOING_GAIN = 1e-4
_LEAST_GAIN = 1e-6


@dataclass
class _Record:
    expected_gain: float
    """As a share of the program's cost."""
    tries: int = 0
    sampled: bool = False


class OptionLever(Lever):
    state_model = dict[str, tuple[float, int, bool]]

    def __init__(
        self, problem: SearchProblem, moves: Sequence[Move], per_file: bool, seed: int
    ) -> None:
        if problem.focus:  # Only what can be said of single files is open.
            moves = [m for m in moves if per_file and all(key[0] == "option" for key in m.change)]
        self._moves = {move.name: move for move in moves}
        self._records = {move.name: _Record(move.prior_gain) for move in moves}
        self._problem, self._pace, self._rng = problem, problem.pace, random.Random(seed)
        self._per_file = per_file
        self._sampling = not problem.kind.has_lto and len(problem.pace.costs) >= 8
        self._sampling &= not problem.focus
        self._seconds = 0.0
        self._busy: set[str] = set()

    def expected_gain_per_second(self, best: Solution) -> float:
        if not (ranked := self._ranked(best)):
            return 0.0
        return (
            self._rate(ranked[0], best)
            * self._problem.objective.metric.cost(best.build)
            / (self._seconds or self._pace.build_seconds)
        )

    def propose(self, best: Solution) -> list[Proposal]:
        proposals: list[Proposal] = []
        for name in self._ranked(best)[:_SAMPLES_AT_ONCE]:
            change = self._change(name, best)
            if self._is_rough(name, best) and not proposals[1:]:
                self._busy.add(name)
                proposals.append(Proposal(change, False, (name, None), is_rough=True))
                continue
            if self._problem.focus:
                own = _in_files(self._moves[name].change, sorted(self._problem.focus))
                is_made = (
                    changed(best.choices, own) == best.choices
                    or change is not self._moves[name].change
                )
                self._busy.add(name)
                return [Proposal(dict.fromkeys(own, "") if is_made else own, False, (name, None))]
            if not self._is_sampled(name):
                return proposals or [self._proposal(name, change, None)]
            sample = self._sample()
            proposals.append(self._proposal(name, _in_files(change, sample), sample))
        return proposals

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        name, sample = proposal.notes
        self._busy.discard(name)
        objective = self._problem.objective
        record, size = self._records[name], objective.metric.cost(before.build)
        if after is None:  # This compiler lacks the option, or crashes on it.
            record.expected_gain = 0.0
            return []
        saved = objective.savings(before.build, after)
        gain = objective.gain(before.build, after) - objective.toll(before.build, after, None)
        gain -= _ROUGH_ERROR if after.is_rough else 0
        by_file = self._by_file(saved, before.build, after)
        if sample:
            scale = sum(self._pace.costs.values()) / sum(self._pace.costs[m] for m in sample)
            possible = sum(n for n in by_file.values() if n >= _LEAST_FOR_A_FILE)
            best = max(gain, possible * 0.7 if self._per_file else 0)
            # One sample may miss the few places where a move of good repute works.
            record.expected_gain = max(best * scale / size, 0) + record.expected_gain * (
                0.1 if best >= 0 else 0.02
            )
            record.sampled = best > 0
            return []
        self._seconds = self._seconds or seconds / (_ROUGH_COST if after.is_rough else 1)
        record.tries, record.sampled = record.tries + 1, False
        up = sum(n for n in saved.values() if n > 0)
        down = up - sum(saved.values())
        # What helps some functions may help the whole once other choices have changed.
        record.expected_gain = (
            0.03 * min(up, down + 20) ** 2 / (up + down + 1) / size / record.tries**2
        )
        if gain > 0:
            is_made = proposal.change is self._moves[name].change
            for move in neighbours(self._moves[name]) if is_made else ():
                self._moves.setdefault(move.name, move)
                self._records.setdefault(move.name, _Record(_LEAST_GAIN))
            for other in relatives(self._moves[name], self._moves.values()):
                if not self._records[other].tries and self._records[other].expected_gain:
                    self._records[other].expected_gain = max(
                        self._records[other].expected_gain, gain / size / 3
                    )
        if self._problem.focus:
            helped = {m: n for m, n in by_file.items() if n >= _LEAST_FOR_A_FILE / 2}
            own = {key: value for key, value in proposal.change.items() if key[1] in helped}
            return [Candidate(own, sum(helped.values()))] if own else []
        if self._per_file and (
            candidate := self._for_files(proposal.change, before, by_file, gain)
        ):
            return [candidate]
        return [Candidate(proposal.change, gain)] if gain > 0 else []

    def state(self) -> Any:
        return {name: [r.expected_gain, r.tries, r.sampled] for name, r in self._records.items()}

    def restore(self, state: Any) -> None:
        self._records |= {
            name: _Record(*each) for name, each in state.items() if name in self._moves
        }

    def _proposal(self, name: str, change: Change, sample: list[str] | None) -> Proposal:
        self._busy.add(name)
        return Proposal(change, whole=sample is None, notes=(name, sample))

    def _ranked(self, best: Solution) -> list[str]:
        names = (
            n
            for n, r in self._records.items()
            if r.expected_gain > _LEAST_GAIN and n not in self._busy
        )
        return sorted(
            (n for n in names if self._change(n, best)), key=lambda n: -self._rate(n, best)
        )

    def _rate(self, name: str, best: Solution) -> float:
        move, record = self._moves[name], self._records[name]
        prelink = any(key[0] == "prelink" for key in move.change)
        cost = _PRELINK_COST if prelink else 0.6 if self._is_sampled(name) else 1
        rate = record.expected_gain / (_ROUGH_COST if self._is_rough(name, best) else cost)
        if move.slows and self._pace.is_early:
            return rate * _PUT_OFF
        return rate if self._change(name, best) is move.change else min(rate, _UNDOING_GAIN)

    def _is_rough(self, name: str, best: Solution) -> bool:
        return self._moves[name].is_late and bool(best.build.optimized)

    def _is_sampled(self, name: str) -> bool:
        return self._sampling and not self._records[name].sampled and self._moves[name].is_single

    def _change(self, name: str, best: Solution) -> Change:
        """The move, or its undoing if it has been made."""
        move = self._moves[name]
        if changed(best.choices, move.change) != best.choices:
            return move.change
        return dict.fromkeys(move.change) if move.is_single else {}

    def _sample(self) -> list[str]:
        costs = self._pace.costs
        sample, left = [], _SAMPLE * sum(costs.values())
        for module in self._rng.sample(sorted(costs), len(costs)):
            if left > 0:
                sample.append(module)
                left -= costs[module]
        return sample

    def _by_file(self, saved: Mapping[str, float], before: Build, after: Build) -> dict[str, float]:
        """A function counts for the first file that has it. None may break a guard."""
        is_due = self._per_file and any(each > 0 for each in saved.values())
        spoiled = self._problem.spoiled(after) if is_due else frozenset()
        owners: dict[str, str] = {}
        totals: defaultdict[str, float] = defaultdict(float)
        for module, old in before.objects.items():
            were, are = old.survey.functions, after.objects[module].survey.functions
            for function in sorted(were.keys() | are.keys()):
                if owners.setdefault(function, module) == module:
                    totals[module] += saved.get(function, 0)
            if not spoiled.isdisjoint(were.keys() | are.keys()):
                totals[module] = -math.inf
        return totals

    def _for_files(
        self, change: Change, before: Solution, by_file: Mapping[str, float], gain: float
    ) -> Candidate | None:
        """The change for all files but those that it harms, or for just those that it helps."""
        helped = {m: n for m, n in by_file.items() if n >= _LEAST_FOR_A_FILE}
        harmed = {m: n for m, n in by_file.items() if n <= -_LEAST_FOR_A_FILE}
        is_unsafe = -math.inf in harmed.values()
        if helped and ((gain <= 0 and not is_unsafe) or len(helped) < len(harmed)):
            return Candidate(_in_files(change, helped), sum(helped.values()))
        if is_unsafe and (gain := sum(n for m, n in by_file.items() if m not in harmed)) <= 0:
            return Candidate(_in_files(change, helped), sum(helped.values())) if helped else None
        if harmed and (helped or is_unsafe):
            kept: Change = {
                ("file", m, key[1]): before.choices.get(
                    ("file", m, key[1]), before.choices.get(key, "")
                )
                for m in harmed
                for key in change
            }
            rest = gain if is_unsafe else min(gain - sum(harmed.values()), sum(helped.values()))
            return Candidate({**change, **kept}, rest)
        return None


def _in_files(change: Change, modules: Iterable[str]) -> Change:
    return {("file", m, key[1]): value or "" for m in modules for key, value in change.items()}
