"""Speed as a metric: the instructions that a program executes under the user's workload."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.measure.worker.checking import Check
from mlcompopt.measure.worker.counting import Counts
from mlcompopt.toolchains.gcc.callees import source_name

SPEED = "speed"
_ALLOWANCE_WORTH = 0.01
"""The share of the program's bytes for which all of the allowed slowdown may be spent."""
_LEAST_ALLOWANCE = 0.002


@dataclass(frozen=True)
class Instructions:
    """A `Goal`, for builds whose trial had this workload. It is a `Guard` too."""

    name = "instructions"

    workload: Check
    max_slowdown: float | None = None

    def cost(self, build: Build) -> int:
        return sum(self.by_function(build).values())

    def by_function(self, build: Build) -> Mapping[str, int]:
        return build.instructions[self.workload]

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        growth = self.cost(candidate) / self.cost(baseline) - 1
        if self.max_slowdown is not None and growth > self.max_slowdown:
            yield Violation(SPEED, "it executes more instructions than --max_slowdown allows")

    def toll(self, before: Build, after: Build, functions: Iterable[str] | None) -> float:
        """The bytes that a change must save to be worth what it slows these functions, or all."""
        if self.max_slowdown is None:
            return 0.0
        old, new = self.by_function(before), self.by_function(after)
        names = old.keys() | new.keys() if functions is None else functions
        if (added := sum(new.get(name, 0) - old.get(name, 0) for name in names)) <= 0:
            return 0.0
        allowance = max(self.max_slowdown, _LEAST_ALLOWANCE) * self.cost(before)
        return added / allowance * _ALLOWANCE_WORTH * before.size


def instructions_by_function(counts: Counts, build: Build) -> Counter[str]:
    """All that runs outside the build's own functions goes by the empty string."""
    # The lowest bit of an address may only say that the code is Thumb.
    starts = sorted((w.address & ~1, w.size, name) for name, w in build.weights.items())
    found = Counter[str]()
    for place, count in counts.items():
        if isinstance(place, str):
            name = place if place in build.weights else source_name(place)
        else:
            at = bisect.bisect(starts, (place + 1,)) - 1
            name = starts[at][2] if at >= 0 and place < starts[at][0] + starts[at][1] else ""
        found[name if name in build.weights else ""] += count
    return found
