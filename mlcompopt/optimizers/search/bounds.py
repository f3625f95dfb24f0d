"""What the user has ruled out: changes to exempt functions and files, and some sorts of choice."""

import dataclasses
import fnmatch
import functools
from collections.abc import Iterable, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.measure.program_scoring import ProgramScorer
from mlcompopt.measure.programs import ProgramBuild, ProgramBuilder, Settle
from mlcompopt.measure.store import digest
from mlcompopt.optimizers.search.catalogue import EXPERIMENTAL
from mlcompopt.optimizers.search.choices import NETWORK, Choices, Key, choices_of
from mlcompopt.optimizers.search.settings import Shrinking
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.symbols import demangle


class BoundedScorer(ProgramScorer):
    """Fails a policy that is out of bounds, as one from an earlier run may be."""

    def __init__(self, request: Shrinking, builder: ProgramBuilder, unpaused: Settle) -> None:
        super().__init__(builder, unpaused, request.check)
        self._request, self._settle = request, unpaused
        self._files = _matching(
            request.exempt_files, list(builder.costs), "--exempt_files", "source"
        )
        tuning = builder.plain.tuning._replace(exempt_files=tuple(self._files))
        self.plain = dataclasses.replace(builder.plain, tuning=tuning)
        """The policy that makes no choice."""

    @property
    def basis(self) -> str:
        request = self._request
        check = request.check and request.check.argv
        bounds = request.experimental, request.network, [*request.exempt_functions], self._files
        return digest(super().basis, check, bounds)

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        """The functions of the plain binary that are exempt, or that hold an exempt one's code."""
        assert self.default is not None
        default, patterns = self.default, self._request.exempt_functions
        surveys = [default.survey, *(each.survey for each in default.objects.values())]
        inlined = {call for survey in surveys for call in survey.inlined}
        known = sorted({*default.weights, *(callee for _, callee in inlined)})
        names = set(_matching(patterns, known, "--exempt_functions", "function"))
        for file in self._files:
            names |= self.builder.defined_in(file, self._settle)
        while hosts := {caller for caller, callee in inlined if callee in names} - names:
            names |= hosts
        return frozenset(names & default.weights.keys())

    def permitted(self, choices: Choices) -> dict[Key, object]:
        request = self._request
        barred = () if request.experimental else EXPERIMENTAL.keys() - {*request.search.options}
        return {
            key: value
            for key, value in choices.items()
            if value not in barred and (request.network or key != NETWORK)
        }

    def objection(self, policy: Policy, build: ProgramBuild) -> str | None:
        choices = choices_of(policy)
        if len(self.permitted(choices)) < len(choices):
            return "it has a network or an option that this run's flags rule out"
        return self.disturbed(build)

    def disturbed(self, build: ProgramBuild) -> str | None:
        assert self.default is not None
        for name in sorted(self.frozen):
            old, new = self.default.survey.functions[name], build.survey.functions.get(name)
            if new is None or (old.length, old.checksum) != (new.length, new.checksum):
                return f"it changes {demangle(name)}, which is exempt"
        return None


def _matching(patterns: Iterable[str], names: Sequence[str], flag: str, what: str) -> list[str]:
    """A pattern that matches nothing is refused, since the user would think something exempt."""
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if _matches(pattern, name, what)}):
            raise UserError(
                f"{flag}={pattern} matches no {what} of the program. Write a name such as "
                f"{demangle(names[0]).partition('(')[0]}, with * for any text."
            )
        found |= matches
    return sorted(found)


def _matches(pattern: str, name: str, what: str) -> bool:
    if what == "source":  # Its name has lost the folders that all sources share.
        spellings = [name, name.rpartition("/")[2]]
        parts = pattern.split("/")
        patterns = ["/".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]
        patterns += [parts[-1]] * ("/" not in name and "*" not in parts[-1])
    else:
        spellings = [name, name.partition(".")[0], demangle(name), demangle(name).partition("(")[0]]
        patterns = [pattern]
    return any(fnmatch.fnmatchcase(each, form) for each in spellings for form in patterns)
