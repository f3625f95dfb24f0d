"""The guards as the objective sees them. docs/safety.md says what each covers."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlcompopt.measure.guards import delicate, hardening, linking, recursion
from mlcompopt.measure.guards.code import Code
from mlcompopt.measure.guards.effects import Effects
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Breach, Pairing
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.binary.linkage import weak_functions
from mlcompopt.toolchains.configuration import Configuration, stem
from mlcompopt.toolchains.memory import shortfall

DELICATE, MEMORY, READABLE = "delicate code", "memory", "readable code"
OUTLINER = "outlining"
_NAMES = (
    *("placement", "kept entries", "wipes", "rounding", "tail calls", "interposition"),
    *("hardening", "runtime routines", "recursion", "exports", "undefined symbols"),
)
_facts = weakref.WeakKeyDictionary[Build, BinaryFacts]()


class _Start:
    """What is worked out once of the build that others are compared with."""

    def __init__(self, build: Build) -> None:
        self.code = Code(build)
        contents = (faults.retry(each.file.path.read_bytes) for each in build.objects.values())
        self.weak = frozenset(name for each in contents for name in weak_functions(each))
        self.frozen: dict[object, dict[str, delicate.Frozen]] = {}


class BinaryGuards:
    """A `Guard`. It reads a binary only when it is asked, and only once.

    Without `freezes`, delicate code may change. That suits a policy for any source: `run` and
    `shrink` keep it from the delicate code of whichever program it is applied to.
    """

    def __init__(self, freezes: bool = True) -> None:
        self._freezes = freezes
        self._starts = weakref.WeakKeyDictionary[Build, _Start]()
        self._found = weakref.WeakKeyDictionary[Build, list[Violation]]()

    def names(self, baseline: Build) -> list[str]:
        return [
            *([DELICATE] if self._freezes else []),
            *_NAMES,
            *([MEMORY] if baseline.usage else []),
        ]

    def frozen(self, start: Build, config: Configuration) -> dict[str, delicate.Frozen]:
        """The functions that must stay as they are under a policy with these exemptions."""
        known, exempt = (
            self._of_start(start),
            (config.verification.exempt_functions, config.exempt_files),
        )
        if exempt not in known.frozen:
            known.frozen[exempt] = delicate.frozen_in(start, facts_of(start), known.code, *exempt)
        return known.frozen[exempt]

    def violations(self, baseline: Build, candidate: Build) -> list[Violation]:
        if candidate is baseline or not (baseline.program and candidate.program):
            return []
        if candidate not in self._found:
            findings = dict.fromkeys(self._findings(baseline, candidate))
            self._found[candidate] = [Violation(guard, *finding) for guard, finding in findings]
        return self._found[candidate]

    def compare(self, baseline: Build, candidate: Build) -> list[Violation]:
        """The same for any two builds, such as those with and without a rung."""
        return [
            Violation(guard, *finding) for guard, finding in self._findings(baseline, candidate)
        ]

    def _findings(self, baseline: Build, candidate: Build) -> Iterator[tuple[str, Breach]]:
        if reason := unreadable(baseline) or unreadable(candidate):
            yield READABLE, Breach(f"no guard can tell what it does, since {reason}")
            return
        assert candidate.policy is not None
        frozen = self.frozen(baseline, candidate.policy.config) if self._freezes else {}
        if (compiled := candidate.as_compiled) is not baseline:
            yield from self._of_compiler(baseline, compiled, frozen)
        if compiled is not candidate:
            yield from ((OUTLINER, each) for each in _of_outliner(compiled, candidate, frozen))
        for region, excess in candidate.overflow.items():  # Fewer bytes in all may be more in one.
            if excess > baseline.overflow.get(region, 0):
                yield MEMORY, Breach(f"it {shortfall(region, excess)}")

    def _of_compiler(
        self, baseline: Build, candidate: Build, frozen: Mapping[str, delicate.Frozen]
    ) -> Iterator[tuple[str, Breach]]:
        assert baseline.program is not None
        start, code = self._of_start(baseline), Code(candidate)
        pair = Pairing(facts_of(baseline), facts_of(candidate))
        effects = Effects(pair, start.code, code)
        inlined = _inlined(candidate) - _inlined(baseline)
        findings: Sequence[Iterable[Breach]] = (
            linking.placement(pair, inlined),
            delicate.lost_entries(baseline, pair.old, candidate, pair.new),
            effects.wipes(),
            effects.roundings(baseline.program.has_loose_math),
            effects.tail_calls(),
            linking.interposition(pair, start.weak),
            hardening.hardening(pair),
            recursion.self_calls(pair),
            recursion.recursion(pair),
            linking.exports(pair),
            linking.definitions(pair),
        )
        for guard, found in zip(_NAMES, findings, strict=True):
            yield from ((guard, each) for each in found)
        yield from ((DELICATE, each) for each in delicate.changes(frozen, start.code, code))
        whole = {name: each.reason for name, each in frozen.items() if not each.may_be_inlined}
        yield from ((DELICATE, each) for each in effects.copies(whole))

    def _of_start(self, build: Build) -> _Start:
        if build not in self._starts:
            self._starts[build] = _Start(build)
        return self._starts[build]


def _of_outliner(
    compiled: Build, outlined: Build, frozen: Mapping[str, delicate.Frozen]
) -> Iterator[Breach]:
    """It moves instructions and changes none, so what matters is which it moves, and where to."""
    pair = Pairing(facts_of(compiled), facts_of(outlined))
    yield from delicate.changes(frozen, Code(compiled), Code(outlined))
    yield from delicate.lost_entries(compiled, pair.old, outlined, pair.new)
    yield from linking.placement(pair, set())
    yield from linking.exports(pair)
    yield from linking.definitions(pair)


def unreadable(build: Build) -> str | None:
    """Why the guards can't read this program, if they can't."""
    assert build.program is not None
    if not build.program.code:
        return "its linker doesn't show the code that LTO makes. Link with lld"
    if not any(node.section for node in facts_of(build).nodes):
        return "its link discards the symbols of its functions. Have a later step strip them"
    return None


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


def facts_of(build: Build) -> BinaryFacts:
    assert build.program is not None
    if build not in _facts:
        binary = faults.retry(build.program.binary.path.read_bytes)
        _facts[build] = BinaryFacts.of(binary, build.survey.frames)
    return _facts[build]


def _inlined(build: Build) -> set[tuple[str, str]]:
    surveys = [build.survey, *(each.survey for each in build.objects.values())]
    return {call for survey in surveys for call in survey.inlined}
