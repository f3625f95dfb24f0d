"""The guards as the objective sees them: on two builds, with what their objects and remarks add."""

import weakref
from collections.abc import Iterator, Sequence

from mlcompopt.measure.guards.comparison import applicable, compare
from mlcompopt.measure.guards.facts import Facts, stem
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.binary.linkage import weak_functions
from mlcompopt.toolchains.symbols import demangle

_MEMORY = "memory"
_THE_SOURCE = "the source"
"""The guard against choices that only the launcher would withhold, and that an export applies."""


class BinaryGuards:
    """A `Guard`. It reads a binary only when that could win, and only once."""

    def __init__(self) -> None:
        self._baselines = weakref.WeakKeyDictionary[Build, tuple[Facts, frozenset[str]]]()
        self._found = weakref.WeakKeyDictionary[Build, list[Violation]]()

    def names(self, baseline: Build) -> list[str]:
        """Those of the guards that can be told for this program."""
        own = applicable(self._of_baseline(baseline)[0]) if baseline.binary else []
        return own + [_MEMORY] * bool(baseline.usage)

    def violations(self, baseline: Build, candidate: Build) -> list[Violation]:
        if candidate is baseline or not (baseline.binary and candidate.binary):
            return []
        if candidate not in self._found:
            facts, weak = self._of_baseline(baseline)
            inlined = _inlined(candidate) - _inlined(baseline)
            findings = compare(facts, facts_of(candidate), weak, inlined)
            found = [Violation(guard, *finding) for guard, finding in findings]
            self._found[candidate] = [
                *found,
                *_overflows(baseline, candidate),
                *_withheld(candidate),
            ]
        return self._found[candidate]

    def _of_baseline(self, build: Build) -> tuple[Facts, frozenset[str]]:
        if build not in self._baselines:
            paths = {each.file.path for each in build.objects.values()}
            contents = (faults.retry(path.read_bytes) for path in paths)
            weak = frozenset(name for each in contents for name in weak_functions(each))
            self._baselines[build] = facts_of(build), weak
        return self._baselines[build]


def as_in_baseline(
    violations: Sequence[Violation], baseline: Build, candidate: Build
) -> dict[str, bool]:
    """The answers that take back the inlining in which the functions concerned differ."""
    concerned = {stem(name) for each in violations for name in each.functions}
    before, after = _inlined(baseline), _inlined(candidate)
    changes = dict.fromkeys(after - before, False)
    changes |= dict.fromkeys(before & candidate.survey.refused - after, True)
    # Where a callee is named, its callers' other calls are innocent.
    for place in (1, 0):
        if found := {
            c[1]: answer for c, answer in sorted(changes.items()) if stem(c[place]) in concerned
        }:
            return found
    return {}


def facts_of(build: Build) -> Facts:
    assert build.binary is not None
    return Facts.of(faults.retry(build.binary.path.read_bytes))


def _inlined(build: Build) -> set[tuple[str, str]]:
    surveys = [build.survey, *(each.survey for each in build.objects.values())]
    return {call for survey in surveys for call in survey.inlined}


def _overflows(baseline: Build, candidate: Build) -> Iterator[Violation]:
    """Fewer bytes in all may still be more in one region."""
    for region, excess in candidate.overflow.items():
        if excess > baseline.overflow.get(region, 0):
            yield Violation(_MEMORY, f"it is {excess:,} bytes too large for {region}")


def _withheld(build: Build) -> Iterator[Violation]:
    surveys = [build.survey, *(each.survey for each in build.objects.values())]
    withheld = {option: name for survey in surveys for option, name in survey.withheld.items()}
    for option, name in sorted(withheld.items()):
        if name:
            message = f"its answer for {demangle(name)} could override a section or interposition"
        else:
            message = f"its option {option} would lose FORTIFY's checks"
        yield Violation(_THE_SOURCE, message, frozenset(filter(None, [name])))
