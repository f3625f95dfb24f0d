"""Fits a policy to a program that it wasn't verified on, by dropping what breaks a guard."""

import dataclasses
from collections.abc import Callable

from mlcompopt.measure import fitting
from mlcompopt.measure.evaluator import Evaluator
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.suitability import own_build
from mlcompopt.measure.trial import Build, Measurement
from mlcompopt.optimizers.search.choices import FOR_FUNCTIONS, Choices, choices_of, policy_of
from mlcompopt.optimizers.search.lever import Solution
from mlcompopt.optimizers.search.repairing import Repairer
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.policy import Policy

_MAX_REPAIRS = 12
_SHOWN = 5


@dataclasses.dataclass
class Repairs:
    """`remarks` hears what is dropped, and why."""

    evaluator: Evaluator
    measure: Callable[[Policy | None], Measurement]
    remarks: list[str]

    def run(self, policy: Policy, may_repair: bool) -> Build | None:
        """The build of the policy, less what breaks a guard. Its policy is for this program."""
        corpus, config = self.evaluator.corpus, policy.config
        baseline = start = own_build(corpus, self.measure(None))
        kind = config.kind_in(corpus.kind)
        bare = dataclasses.replace(
            policy.start(), config=config.without_choices()._replace(build=kind)
        )
        if config.extra.chosen:
            start = own_build(corpus, self.measure(bare))
        units = self.evaluator.units(start.start or start)
        if dead := fitting.dead_entries(config, [(corpus, units)]) if may_repair else []:
            self.remarks.append(f"These entries of the policy match nothing: {_listed(dead)}.")
        own = fitting.rebased(config, corpus, units)
        strangers = (
            []
            if may_repair
            else [n for n, old in fitting.names_in(config, corpus).items() if not old]
        )
        bare = dataclasses.replace(
            bare, config=bare.config._replace(exempt_files=(*own.exempt_files, *strangers))
        )
        empty = fitting.fitted_to(bare, [(corpus, units)], config.verification)
        choices: Choices | None = choices_of(dataclasses.replace(policy, config=own))
        objective, repairer = NO_LIMITS.objective([corpus]), Repairer(start, empty.config)
        for _ in range(_MAX_REPAIRS if may_repair else 1):
            if choices is None:
                break
            tried = policy_of(choices, empty, policy.step)
            result = self.measure(tried)
            if result.build is None or result.failures:
                self._note(f"{result.failures[0].subject} fails")
                choices = _without_module(choices, result.failures[0].module, empty)
            elif violations := objective.violations(baseline, result.build):
                self._note(violations[0].message)
                choices = repairer.repaired({}, Solution(choices, result.build), violations)
            else:
                return dataclasses.replace(result.build, policy=tried)
        last = self.measure(empty).build if may_repair else None
        if last is None or objective.violations(baseline, last):
            return None
        self.remarks.append(
            "That leaves none of the policy's choices. Run `mlcompopt shrink` again."
        )
        return dataclasses.replace(last, policy=empty)

    def _note(self, cause: str) -> None:
        if len(self.remarks) < _SHOWN:
            name = self.evaluator.corpus.program_name
            self.remarks.append(
                f"Part of the policy is dropped for {name}, since under it {cause}."
            )


def _without_module(choices: Choices, module: str | None, empty: Policy) -> Choices | None:
    """Less all that reaches a source which doesn't compile with them."""
    if module is None or module not in empty.config.units:
        return None
    functions = {*map(stem, empty.config.units[module].functions)}
    kept = {
        k: v for k, v in choices.items() if k[0] not in FOR_FUNCTIONS or stem(k[1]) not in functions
    }
    kept |= {("file", module, key[-1]): "" for key in choices if key[0] in ("option", "file")}
    return None if kept == choices else kept


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    return f"{shown} and {len(names) - _SHOWN:,} more" if names[_SHOWN:] else shown
