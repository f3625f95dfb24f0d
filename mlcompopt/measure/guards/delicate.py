"""The guard for code that stays instruction for instruction, and for the entries of placed
tables.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlcompopt.measure.guards import exemptions, placing
from mlcompopt.measure.guards.code import Code, Listing
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Breach
from mlcompopt.measure.guards.startup import StartUp
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.gcc.callees import frame_name
from mlcompopt.toolchains.symbols import demangle

_FRAME = re.compile(r"(c\.)?(push|pop|add|sub|stp|stmdb|s[wd](sp)?\b).*\b(sp|lr)\b.*")


class Frozen(NamedTuple):
    reason: str
    """What follows `which` in a sentence about the function."""
    length: int | None = None
    """If given, only so many of its first instructions count, and their registers may change."""
    may_be_inlined: bool = True


def frozen_in(
    start: Build, facts: BinaryFacts, code: Code, patterns: Sequence[str], files: Sequence[str]
) -> dict[str, Frozen]:
    """By their stems. `patterns` and `files` are what the user has exempted."""
    assert start.program is not None
    found = {}
    if start.program.is_bare_metal:
        for name, length in StartUp(facts, code).functions():
            if length is None or name not in found:
                found[name] = Frozen("is start-up code", length)
    for name, section in placing.placed_functions(start.program, facts, code):
        found[name] = Frozen(f"is placed in {section}", may_be_inlined=False)
    if not facts.isa:
        found |= dict.fromkeys(
            _beyond_judging(start, code), Frozen("can't be judged on this machine")
        )
    exempt = exemptions.with_hosts(exemptions.exempt_functions(patterns, files, start), start, code)
    found |= dict.fromkeys(exempt, Frozen("is exempt", may_be_inlined=False))
    return {n: each for n, each in found.items() if n in code.holders and n in facts.by_name}


def changes(frozen: Mapping[str, Frozen], old: Code, new: Code) -> Iterator[Breach]:
    for name, (reason, length, _) in sorted(frozen.items()):
        if old.holders[name] == new.holders.get(name):
            continue
        before, after = old.listings(name), new.listings(name)
        if length is not None and after:
            shape = _shape(max(before, key=len)[:length])
            is_same = _shape(max(after, key=len))[: len(shape)] == shape
        else:
            is_same = before == after
        if not is_same:
            yield Breach(f"it changes {demangle(name)}, which {reason}", frozenset([name]))


def lost_entries(
    start: Build, old: BinaryFacts, candidate: Build, new: BinaryFacts
) -> Iterator[Breach]:
    assert start.program is not None and candidate.program is not None
    before = placing.placed_data(start.program, old)
    for section in sorted(before - placing.placed_data(candidate.program, new)):
        yield Breach(f"it drops or merges entries of {section}")


def _shape(listing: Listing) -> list[tuple[str, tuple[str, ...]]]:
    """What is done, and to which symbols. The frame may differ, but for the FPU's registers."""
    kept = (each for each in listing if not _FRAME.fullmatch(f"{each.mnemonic} {each.operands}"))
    return [(each.mnemonic.removeprefix("c.").removesuffix(".w"), each.targets) for each in kept]


def _beyond_judging(start: Build, code: Code) -> set[str]:
    """Without instructions to read: what computes with floats, and what has no known frame."""
    callees = (each.survey.callees for each in start.objects.values())
    names = {name for source in callees for name, told in source.items() if told.has_floats}
    framed = {stem(frame_name(symbol)) for symbol in start.survey.frames}
    return exemptions.with_hosts(names, start, code) | code.holders.keys() - framed
