"""The choices that a run's flags rule out. A policy from an earlier run may hold some."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.optimizers.search.choices import NETWORK, Choices, choices_of


@dataclass(frozen=True)
class Bounds:
    """A `Guard`."""

    barred_options: Collection[str] = ()
    network: bool = True

    def permitted(self, choices: Choices) -> Choices:
        return {
            key: value
            for key, value in choices.items()
            if value not in self.barred_options and (self.network or key != NETWORK)
        }

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        choices = choices_of(candidate.policy) if candidate.policy else {}
        if len(self.permitted(choices)) < len(choices):
            yield Violation(
                "the bounds", "it has a network or an option that this run's flags rule out"
            )
