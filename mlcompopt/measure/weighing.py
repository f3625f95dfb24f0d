"""Where the bytes of a watched build's binary are, by function and by source."""

import dataclasses
import functools
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mlcompopt.measure.worker.survey import Survey
from mlcompopt.toolchains.functions import Function, Places, Weight, places_of, weigh
from mlcompopt.toolchains.gcc.callees import Callee, source_name

_SMALL = 32
"""A function of so few bytes has likely been inlined somewhere, even if it is in the binary."""
_CALL_COST = 35
"""Costs are in LLVM's units, by which the search passes over trivial callees. Keeping one of those
apart never pays, and can keep alive code that doesn't link."""


class Weighed(NamedTuple):
    survey: Survey
    weights: Mapping[str, Weight]


def weighed(
    binary: bytes, survey: Survey, callees: Mapping[str, Mapping[str, Callee]], has_lto: bool
) -> Weighed:
    """`survey` is what the tools told. `callees` has a GCC build's functions, by source."""
    places = places_of(binary, is_clangs=bool(survey.functions) and not callees)
    if not survey.functions:  # The steps kept no objects, so the binary has to do.
        lengths = {name: found[0][1] for name, found in places.items()}
        functions = {name: Function(n, False, n, 0, {}) for name, n in lengths.items()}
        survey = dataclasses.replace(survey, functions=functions)
    if callees:
        survey, places = _by_source_name(survey, places)
        survey = _with_calls(survey, callees.values(), has_lto)
    return Weighed(survey, weigh([survey.functions], places))


def _by_source_name(survey: Survey, places: Places) -> tuple[Survey, Places]:
    """GCC's clones and parts of a function have other names from one build to the next."""
    merged: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    functions: dict[str, Function] = {}
    clones: dict[str, tuple[str, ...]] = {}
    for symbol in sorted(survey.functions.keys() & places.keys()):
        name, new = source_name(symbol), survey.functions[symbol]
        merged[name] += places[symbol]
        if old := functions.get(name):
            checksum = zlib.crc32(b"%d" % new.checksum, old.checksum)
            new = Function(old.size + new.size, False, old.length + new.length, checksum, {})
        functions[name], clones[name] = new, (*clones.get(name, ()), symbol)
    return dataclasses.replace(survey, functions=functions, clones=clones), merged


def _with_calls(survey: Survey, sources: Collection[Mapping[str, Callee]], has_lto: bool) -> Survey:
    """GCC's inlining is inferred: a callee of the sources that the binary lacks was inlined."""
    present = survey.functions.keys()
    inlined, refused = {}, set()
    callees = {name: each for source in sources for name, each in source.items()}
    for caller, source in ((name, each) for each in sources for name in each):
        for name in source[caller].calls.keys() & (callees if has_lto else source).keys():
            if name in present:
                refused.add((caller, name))
            if name not in present or callees[name].size <= _SMALL:
                inlined[caller, name] = callees[name].size * 3 // 2 - _CALL_COST
    entered: set[str] = set()

    @functools.cache
    def references(caller: str) -> Counter[str]:
        found = Counter[str]()
        entered.add(caller)
        for name, count in callees[caller].calls.items() if caller in callees else ():
            if name in present:
                found[name] += count
            elif name not in entered:
                found.update({each: n * count for each, n in references(name).items()})
        entered.remove(caller)
        return found

    return dataclasses.replace(
        survey,
        functions={n: f._replace(references=references(n)) for n, f in survey.functions.items()},
        inlined=inlined,
        refused=frozenset(refused),
        bound=frozenset(name for name, each in callees.items() if not each.takes_answer),
    )
