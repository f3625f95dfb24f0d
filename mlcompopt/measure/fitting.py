"""The guard that keeps an image within its memory."""

from collections.abc import Iterator

from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build


class Fitting:
    """A `Guard`. Fewer bytes in all may still be more in one region."""

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        for region, excess in candidate.overflow.items():
            if excess > baseline.overflow.get(region, 0):
                yield Violation("the memory", f"it is {excess:,} bytes too large for {region}")
