"""The lever of LLVM's options, for the whole program and for single files, and of its passes.

Each move has a hope, the bytes that it is expected to save. That starts from the catalogue, and
follows what the move and its relatives have done to this program.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlcompopt.measure.programs import ProgramBuild, ProgramBuilder
from mlcompopt.optimizers.search.catalogue import Move, relatives
from mlcompopt.optimizers.search.choices import Change, changed
from mlcompopt.optimizers.search.lever import Candidate, Find, Trial, savings

_SAMPLE = 0.2
"""Without LTO, a move is first tried on this share of the code."""
_SAMPLES_AT_ONCE = 3
_LEAST_FOR_A_FILE = 12
"""The bytes that make it worth giving a file options of its own."""
_PRELINK_COST = 2.5
_PUT_OFF = 0.001
"""A move that slows all later builds waits for the end, unless nothing else is left."""
_UNDOING_HOPE = 1e-4
_LEAST_HOPE = 1e-6


@dataclass
class _Record:
    hope: float
    """As a share of the program's size."""
    tries: int = 0
    sampled: bool = False


class OptionLever:
    def __init__(
        self,
        moves: Sequence[Move],
        builder: ProgramBuilder,
        per_file: bool,
        frozen: Collection[str],
        rng: random.Random,
        is_early: Callable[[], bool],
    ) -> None:
        self._moves = {move.name: move for move in moves}
        self._records = {move.name: _Record(move.hope) for move in moves}
        self._builder, self._frozen, self._rng = builder, frozen, rng
        self._is_early = is_early
        self._per_file = per_file and not builder.kind.has_lto
        self._sampling = not builder.kind.has_lto and len(builder.costs) >= 8
        self._seconds = 0.0
        self._busy: set[str] = set()

    def promise(self, best: Candidate) -> float:
        if not (ranked := self._ranked(best)):
            return 0.0
        return (
            self._rate(ranked[0], best) * best.build.size / (self._seconds or self._builder.seconds)
        )

    def propose(self, best: Candidate) -> list[Trial]:
        trials: list[Trial] = []
        for name in self._ranked(best)[:_SAMPLES_AT_ONCE]:
            change = self._change(name, best)
            if not self._is_sampled(name):
                return trials or [self._trial(name, change, None)]
            sample = self._sample()
            own: Change = {
                ("file", m, key[1]): value or "" for m in sample for key, value in change.items()
            }
            trials.append(self._trial(name, own, sample))
        return trials

    def judge(
        self, trial: Trial, before: Candidate, after: ProgramBuild | None, seconds: float
    ) -> list[Find]:
        name, sample = trial.notes
        self._busy.discard(name)
        record, size = self._records[name], before.build.size
        if after is None:  # This clang lacks the option, or crashes on it.
            record.hope = 0.0
            return []
        saved = savings(before.build, after)
        gain: float = size - after.size
        by_file = self._by_file(saved, before.build, after)
        if sample:
            scale = sum(self._builder.costs.values()) / sum(self._builder.costs[m] for m in sample)
            possible = sum(n for n in by_file.values() if n >= _LEAST_FOR_A_FILE)
            best = max(gain, possible * self._per_file * 0.7)
            # One sample may miss the few places where a move of good repute works.
            record.hope = max(best * scale / size, 0) + record.hope * (0.1 if best >= 0 else 0.02)
            record.sampled = best > 0
            return []
        self._seconds = self._seconds or seconds
        record.tries, record.sampled = record.tries + 1, False
        up = sum(n for n in saved.values() if n > 0)
        down = up - sum(saved.values())
        # What helps some functions may help the whole once other choices have changed.
        record.hope = 0.03 * min(up, down + 20) ** 2 / (up + down + 1) / size / record.tries**2
        if gain > 0:
            for other in relatives(self._moves[name], self._moves.values()):
                if not self._records[other].tries and self._records[other].hope:
                    self._records[other].hope = max(self._records[other].hope, gain / size / 3)
        if self._per_file and (find := self._for_files(trial.change, before, by_file, gain)):
            return [find]
        return [Find(trial.change, gain)] if gain > 0 else []

    def state(self) -> Any:
        return {name: [r.hope, r.tries, r.sampled] for name, r in self._records.items()}

    def restore(self, state: Any) -> None:
        self._records |= {
            name: _Record(*each) for name, each in state.items() if name in self._moves
        }

    def _trial(self, name: str, change: Change, sample: list[str] | None) -> Trial:
        self._busy.add(name)
        return Trial(change, whole=sample is None, notes=(name, sample))

    def _ranked(self, best: Candidate) -> list[str]:
        names = (
            n for n, r in self._records.items() if r.hope > _LEAST_HOPE and n not in self._busy
        )
        return sorted(
            (n for n in names if self._change(n, best)), key=lambda n: -self._rate(n, best)
        )

    def _rate(self, name: str, best: Candidate) -> float:
        move, record = self._moves[name], self._records[name]
        prelink = any(key[0] == "prelink" for key in move.change)
        cost = _PRELINK_COST if prelink else 0.6 if self._is_sampled(name) else 1
        rate = record.hope / cost
        if move.slows and self._is_early():
            return rate * _PUT_OFF
        return rate if self._change(name, best) is move.change else min(rate, _UNDOING_HOPE)

    def _is_sampled(self, name: str) -> bool:
        return self._sampling and not self._records[name].sampled and self._moves[name].is_single

    def _change(self, name: str, best: Candidate) -> Change:
        """The move, or its undoing if it has been made."""
        move = self._moves[name]
        if changed(best.choices, move.change) != best.choices:
            return move.change
        return dict.fromkeys(move.change) if move.is_single else {}

    def _sample(self) -> list[str]:
        costs = self._builder.costs
        sample, left = [], _SAMPLE * sum(costs.values())
        for module in self._rng.sample(sorted(costs), len(costs)):
            if left > 0:
                sample.append(module)
                left -= costs[module]
        return sample

    def _by_file(
        self, saved: Mapping[str, float], before: ProgramBuild, after: ProgramBuild
    ) -> dict[str, float]:
        """A function counts for the first file that has it. An exempt one must stay as it is."""
        owners: dict[str, str] = {}
        totals: defaultdict[str, float] = defaultdict(float)
        for module, old in before.objects.items() if not self._builder.kind.has_lto else ():
            were, are = old.survey.functions, after.objects[module].survey.functions
            for function in were.keys() | are.keys():
                if owners.setdefault(function, module) == module:
                    totals[module] += saved.get(function, 0)
                    if function in self._frozen and were.get(function) != are.get(function):
                        totals[module] = -before.size
        return totals

    def _for_files(
        self, change: Change, before: Candidate, by_file: Mapping[str, float], gain: float
    ) -> Find | None:
        """The change for all files but those that it harms, or for just those that it helps."""
        helped = {m: n for m, n in by_file.items() if n >= _LEAST_FOR_A_FILE}
        harmed = {m: n for m, n in by_file.items() if n <= -_LEAST_FOR_A_FILE}
        if helped and (gain <= 0 or len(helped) < len(harmed)):
            own: Change = {
                ("file", m, key[1]): value or "" for m in helped for key, value in change.items()
            }
            return Find(own, sum(helped.values()))
        if helped and harmed:
            kept: Change = {
                ("file", m, key[1]): before.choices.get(
                    ("file", m, key[1]), before.choices.get(key, "")
                )
                for m in harmed
                for key in change
            }
            return Find({**change, **kept}, min(gain - sum(harmed.values()), sum(helped.values())))
        return None
