"""The choices that a run's flags rule out. A policy from an earlier run may hold some."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import ADVISORS, NETWORK, Choices, choices_of


@dataclass(frozen=True)
class Bounds:
    """A `Guard`."""

    barred_options: Collection[str] = ()
    network: bool = True
    """False also rules out the register allocator's advisors, which need the launcher too."""
    flags: set[object] = field(default_factory=set)
    """The extra flags of the rungs that the search may start from."""

    def permitted(self, choices: Choices) -> Choices:
        hosted = (*NETWORK, *ADVISORS)
        return {
            key: value
            for key, value in choices.items()
            if value not in self.barred_options and (self.network or key[0] not in hosted)
        }

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        choices = choices_of(candidate.policy) if candidate.policy else {}
        flags = (
            {f for part in candidate.policy.config.extra for f in part}
            if candidate.policy
            else set()
        )
        if len(self.permitted(choices)) < len(choices) or flags - self.flags:
            yield Violation(
                "the bounds",
                "it has an advisor, an option or a rung that this run's flags rule out",
            )
