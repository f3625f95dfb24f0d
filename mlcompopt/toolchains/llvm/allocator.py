"""The register allocator's two advisors: which live range to evict, and which to allocate next.

Each answers by a formula with a few weights. With all of them 0, that comes close to LLVM's own
heuristic, which can't be asked. The launcher hosts these, so they use no numpy.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.toolchains.configuration import ANY_FUNCTION, PROMOTED, Configuration
from mlcompopt.toolchains.llvm.channel import Advisor, Header

EVICTION_FEATURES = (
    *("nr_rematerializable", "nr_defs_and_uses", "weighed_reads_by_max", "weighed_writes_by_max"),
    *("weighed_read_writes_by_max", "weighed_indvars_by_max", "hint_weights_by_max"),
    *("start_bb_freq_by_max", "end_bb_freq_by_max", "hottest_bb_freq_by_max", "liverange_size"),
)
"""An eviction's weights are for these, and then for the range that asks and for a broken hint."""
BROKEN_HINT = 6.0
"""What it adds to the worth of a register's ranges that one of them is where it wants to be."""
LEAST_WEIGHT, MOST_WEIGHT = 1e-9, 1e9
SPLIT_STAGE, SPILL_STAGE = 2, 4
SHORT_RANGE = 256.0
"""In slots, of which an instruction has 16. Shorter ranges tie, and so go in the code's order."""
MIDDLE_PRIORITY, PRIORITY_STEP, SPLIT_DELAY = 2.0**22, 256.0, 20.0

_INDEX, _PRIORITY = struct.Struct("=q").pack, struct.Struct("=f").pack


class Eviction(NamedTuple):
    """An `Advisor`. A question has a column for each register, and a last for the range that asks.

    The worth of a column is the logarithm of its spill weight, plus its weighted features. The
    asking range takes the cheapest register that is worth less than itself, or none.
    """

    weights: Mapping[str, Sequence[float]]

    @staticmethod
    def flags(base: Path) -> list[str]:
        return [
            *("-mllvm", "-regalloc-enable-advisor=release"),
            *("-mllvm", f"-regalloc-evict-interactive-channel-base={base}"),
        ]

    def responder(self, header: Header, function: str) -> Callable[[bytes], bytes]:
        *weights, own_bias, hint_bias = _weights_of(self.weights, function, SIZES["eviction"])
        terms = [
            (w, header.reader(n)) for w, n in zip(weights, EVICTION_FEATURES, strict=True) if w
        ]
        names = ("mask", "use_def_density", "nr_broken_hints", "nr_urgent", "is_hint", "is_local")
        readers = [*map(header.reader, (*names, "max_stage"))]

        def reply(raw: bytes) -> bytes:
            mask, density, broken, urgent, is_hint, is_local, stage = [r(raw) for r in readers]
            features, own = [(weight, read(raw)) for weight, read in terms], len(mask) - 1

            def worth(at: int) -> float:
                return _log_weight(density[at]) + sum([w * values[at] for w, values in features])

            limit = worth(own) + own_bias if mask[own] else math.inf
            best, least = own, None
            for at in range(own):
                if not mask[at] or (least and is_local[at]):
                    continue
                if is_hint[at] and not broken[at] and stage[at] < SPILL_STAGE:
                    return _INDEX(at)
                cost = urgent[at], broken[at], worth(at)
                is_cheap = cost[2] + (BROKEN_HINT + hint_bias) * (broken[at] > 0) < limit
                if (is_cheap or not mask[own]) and (least is None or cost < least):
                    best, least = at, cost
            return _INDEX(best)

        return reply


class Priority(NamedTuple):
    """An `Advisor`. Long ranges go first, and those that wait to be split go last.

    The weights are for the length, the spill weight, the limit of a short range, having been
    split, being unspillable, and the height and frequency of a ripple that reorders near ties.
    """

    weights: Mapping[str, Sequence[float]]

    @staticmethod
    def flags(base: Path) -> list[str]:
        return [
            *("-mllvm", "-regalloc-enable-priority-advisor=release"),
            *("-mllvm", f"-regalloc-priority-interactive-channel-base={base}"),
        ]

    def responder(self, header: Header, function: str) -> Callable[[bytes], bytes]:
        weights = _weights_of(self.weights, function, SIZES["priority"])
        by_length, by_weight, short, if_split, if_fixed, ripple, frequency = weights
        sizes, stages, spills = map(header.reader, ("li_size", "stage", "weight"))
        floor = shortest(short)

        def reply(raw: bytes) -> bytes:
            (size,), (stage,), (weight,) = sizes(raw), stages(raw), spills(raw)
            rank = (
                (1 + by_length) * math.log(max(size, floor))
                + by_weight / 2 * _log_weight(weight) * (weight < MOST_WEIGHT)
                + if_fixed * 2 * (weight >= MOST_WEIGHT)
                + if_split * (stage > SPLIT_STAGE)
                - SPLIT_DELAY * (stage == SPLIT_STAGE)
                + ripple / 2 * math.sin(size * (1 + frequency))
            )
            # LLVM casts the reply to an unsigned integer.
            priority = MIDDLE_PRIORITY + PRIORITY_STEP * rank
            return _PRIORITY(min(max(priority, 0), 2 * MIDDLE_PRIORITY))

        return reply


SIZES = {"eviction": len(EVICTION_FEATURES) + 2, "priority": 7}
"""How many weights each has."""
STEPS = {"eviction": 1.5, "priority": 0.8}
"""By about how much a weight must change to make a difference."""


def allocators(config: Configuration) -> list[Advisor]:
    """Those that the policy has weights for."""
    both = Eviction(config.eviction), Priority(config.priority)
    return [advisor for advisor in both if advisor.weights]


def shortest(weight: float) -> float:
    """The length under which ranges tie."""
    return max(SHORT_RANGE * math.exp(min(weight, 20)), 1)


def _weights_of(table: Mapping[str, Sequence[float]], function: str, count: int) -> Sequence[float]:
    return table.get(function.partition(PROMOTED)[0]) or table.get(ANY_FUNCTION) or [0.0] * count


def _log_weight(weight: float) -> float:
    """An unspillable range's weight is infinite, or NaN once LLVM has normalised it."""
    return math.log(max(weight, LEAST_WEIGHT) if weight < MOST_WEIGHT else MOST_WEIGHT)
