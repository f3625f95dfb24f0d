"""How the search spends its budget: by the clock, or by rounds, when nothing depends on timing."""

import math
import time

from mlcompopt.measure.trial import Build, Measurement
from mlcompopt.optimizers.protocol import Budget

_EARLY_SHARE, _LATE_SHARE = 0.3, 0.45
_AUDIT_SHARE = 0.1
"""The most of the budget that is kept for measuring what each choice saves."""
_LEAST_SECONDS = 0.01
_BYTES_PER_SECOND = 500_000
"""Of bitcode, through a typical compiler."""
_LTO_LINK_SHARE, _LINK_SHARE = 0.6, 0.02
"""What the link takes of a whole build's time, with LTO and without."""


class Pace:
    """With `rounds`, a build's cost is worked out from what it compiles, and isn't measured."""

    def __init__(
        self, budget: Budget, rounds: int | None, costs: dict[str, int], lto: bool
    ) -> None:
        self.budget, self.rounds, self.costs = budget, rounds, costs
        self._link_share = _LTO_LINK_SHARE if lto else _LINK_SHARE
        self._done, self._round_seconds = 0, 0.0
        self.build_seconds = _LEAST_SECONDS if rounds is None else self.seconds(Measurement())
        """The CPU time of the longest build so far, which stands for a whole one."""

    def seconds(self, measurement: Measurement, before: Build | None = None) -> float:
        """The CPU time that a build took, when `before` was at hand."""
        if self.rounds is None:
            self.build_seconds = max(self.build_seconds, measurement.cpu_seconds)
            return max(measurement.cpu_seconds, _LEAST_SECONDS)
        old, new = (build.objects if build else {} for build in (before, measurement.build))
        same = {name for name in old.keys() & new.keys() if old[name].key == new[name].key}
        compiled = sum(cost for name, cost in self.costs.items() if name not in same)
        linked = self._link_share * sum(self.costs.values())
        linked /= 2 if measurement.build and measurement.build.is_rough else 1
        return max((linked + (1 - self._link_share) * compiled) / _BYTES_PER_SECOND, _LEAST_SECONDS)

    def count_round(self, started: float) -> None:
        self._done += 1
        longest = 3 * self._round_seconds or math.inf  # One slow round says little of the next.
        self._round_seconds = (self._round_seconds + min(time.monotonic() - started, longest)) / 2

    @property
    def has_rounds_left(self) -> bool:
        return self.rounds is None or self._done < self.rounds

    @property
    def is_early(self) -> bool:
        """For a while, choices that slow every later build are put off."""
        return self._share_spent < _EARLY_SHARE

    @property
    def is_late(self) -> bool:
        """From then on, the time goes to choices that any other would undo."""
        return self._share_spent >= _LATE_SHARE

    @property
    def _share_spent(self) -> float:
        if self.rounds is not None:
            return self._done / max(self.rounds, 1)
        return self.budget.spent / max(self.budget.seconds, 1e-3)

    def has_time_for(self, rounds: float, audits: int = 0) -> bool:
        """With time left after that for so many rounds of the audit, up to its share."""
        kept = min(audits * self._round_seconds, _AUDIT_SHARE * self.budget.seconds)
        return self.budget.left - kept > rounds * self._round_seconds
