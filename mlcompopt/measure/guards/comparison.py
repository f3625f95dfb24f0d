"""Compares a candidate's binary with the baseline's. docs/safety.md says what each guard covers."""

from collections.abc import Collection, Iterator

from mlcompopt.measure.guards import hardening, linking, recursion
from mlcompopt.measure.guards.facts import Facts
from mlcompopt.measure.guards.pairing import Finding, Pairing

_NEED_CALLS = ("placement", "interposition", "hardening", "runtime routines", "recursion")


def applicable(facts: Facts) -> list[str]:
    """The guards that can be told for this binary. Most need its symbols and its instructions."""
    has_calls = facts.isa and any(node.section for node in facts.nodes)
    return [*(_NEED_CALLS if has_calls else ()), "exports", "undefined symbols"]


def compare(
    baseline: Facts,
    candidate: Facts,
    weak: Collection[str] = (),
    inlined: Collection[tuple[str, str]] = (),
) -> Iterator[tuple[str, Finding]]:
    """Each broken guard's name, with what broke it.

    `weak` and `inlined` add what objects and remarks tell; see `linking`.
    """
    pair = Pairing(baseline, candidate)
    findings = {
        "placement": linking.placement(pair, inlined),
        "interposition": linking.interposition(pair, weak),
        "hardening": hardening.hardening(pair),
        "runtime routines": recursion.self_calls(pair),
        "recursion": recursion.recursion(pair),
        "exports": linking.exports(pair),
        "undefined symbols": linking.definitions(pair),
    }
    for guard in applicable(baseline):
        yield from ((guard, finding) for finding in dict.fromkeys(findings[guard]))
