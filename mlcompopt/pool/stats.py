"""Counters over finished calls, in memory that doesn't grow with their number."""

import dataclasses
import math
import operator
from collections import Counter
from typing import Literal, get_args

from mlcompopt.pool.call import CallTiming

Outcome = Literal["ok", "error", "cancelled", "timeout", "crash", "serialization", "unavailable"]
"""`error` is the worker's own exception; `unavailable` a WorkerStartError or NodeLostError."""

_FIELDS = [field.name for field in dataclasses.fields(CallTiming)]
_values = operator.attrgetter(*_FIELDS)
_BUCKETS_PER_OCTAVE = 16
_SHORTEST_SECONDS = 1e-7


@dataclasses.dataclass(frozen=True)
class Percentiles:
    """Seconds, right to within 3%. The maximum is exact."""

    p50: float
    p90: float
    p99: float
    max: float


@dataclasses.dataclass(frozen=True)
class CallStats:
    """A set of finished calls: how many, how they ended, and the sums of their timings."""

    calls: int
    outcomes: dict[str, int]
    totals: CallTiming
    queued_seconds: Percentiles
    running_seconds: Percentiles
    cpu_seconds: Percentiles


@dataclasses.dataclass(frozen=True)
class PoolStats:
    """A pool at one moment. `dataclasses.asdict` makes it fit for JSON."""

    workers: int
    paused_workers: int
    replaced_workers: int
    queued: int
    running: int
    total: CallStats
    methods: dict[str, CallStats]


class _Histogram:
    """Logarithmic buckets: under 700 of them between 100 ns and a week."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._max = 0.0

    def add(self, seconds: float) -> None:
        if seconds > self._max:
            self._max = seconds
        if seconds > _SHORTEST_SECONDS:
            self._counts[int(math.log2(seconds / _SHORTEST_SECONDS) * _BUCKETS_PER_OCTAVE)] += 1
        else:
            self._counts[-1] += 1

    def merge(self, other: "_Histogram") -> None:
        self._counts.update(other._counts)
        self._max = max(self._max, other._max)

    def percentiles(self) -> Percentiles:
        return Percentiles(self._at(0.5), self._at(0.9), self._at(0.99), self._max)

    def _at(self, fraction: float) -> float:
        remaining = fraction * self._counts.total()
        for bucket in sorted(self._counts):
            remaining -= self._counts[bucket]
            if remaining <= 0:
                middle = _SHORTEST_SECONDS * math.exp2((bucket + 0.5) / _BUCKETS_PER_OCTAVE)
                return 0.0 if bucket < 0 else min(middle, self._max)
        return 0.0


class Tally:
    """The running form of CallStats."""

    def __init__(self) -> None:
        self._outcomes: Counter[str] = Counter(dict.fromkeys(get_args(Outcome), 0))
        self._totals = list(_values(CallTiming()))
        self._queued, self._running, self._cpu = _Histogram(), _Histogram(), _Histogram()

    def add(self, outcome: Outcome, timing: CallTiming) -> None:
        self._outcomes[outcome] += 1
        self._totals = list(map(operator.add, self._totals, _values(timing)))
        self._queued.add(timing.queued_seconds)
        self._running.add(timing.running_seconds)
        self._cpu.add(timing.cpu_seconds)

    def merge(self, other: "Tally") -> None:
        self._outcomes.update(other._outcomes)
        self._totals = list(map(operator.add, self._totals, other._totals))
        self._queued.merge(other._queued)
        self._running.merge(other._running)
        self._cpu.merge(other._cpu)

    def snapshot(self) -> CallStats:
        return CallStats(
            calls=self._outcomes.total(),
            outcomes=dict(self._outcomes),
            totals=CallTiming(*self._totals),
            queued_seconds=self._queued.percentiles(),
            running_seconds=self._running.percentiles(),
            cpu_seconds=self._cpu.percentiles(),
        )
