"""Where the bytes of a program are, by function and by source."""

import dataclasses
import functools
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mlcompopt.measure.trial import Object
from mlcompopt.toolchains.functions import Function, LinkedFunction, Places, places_of, weigh
from mlcompopt.toolchains.gcc.callees import Callee, source_name
from mlcompopt.toolchains.survey import Survey

_SMALL = 32
"""A function of so few bytes has likely been inlined somewhere, even if it is in the binary."""
_CALL_COST = 35
"""Costs are in LLVM's units, by which the search passes over trivial callees. Keeping one of those
apart never pays, and can keep alive code that doesn't link."""


class Weighed(NamedTuple):
    survey: Survey
    weights: Mapping[str, LinkedFunction]
    objects: Mapping[str, Object]
    """Each with the functions that the program has of it, also where LTO made their code."""


def weighed(
    binary: bytes,
    of_link: Survey,
    objects: Mapping[str, Object],
    at_start: Mapping[str, Object],
    has_lto: bool,
) -> Weighed:
    """`at_start` has the objects of a build without choices, of which GCC has told more."""
    sources = {name: each.survey.callees for name, each in at_start.items() if each.survey.callees}
    survey = Survey.merged([of_link, *(each.survey for each in objects.values() if not has_lto)])
    places = places_of(binary, is_clangs=not sources)
    if not survey.functions:  # The link kept no objects, so the binary has to do.
        lengths = {name: found[0][1] for name, found in places.items()}
        functions = {name: Function(n, False, n, 0, {}) for name, n in lengths.items()}
        survey = dataclasses.replace(survey, functions=functions)
    if not sources:
        return Weighed(survey, weigh([survey.functions], places), objects)
    survey, places = _by_source_name(survey, places)
    survey = _with_calls(survey, sources.values(), has_lto)
    own = {}
    for name, each in objects.items():
        names = sources.get(name, {}).keys() | {*map(source_name, each.survey.functions)}
        kept = {n: survey.functions[n] for n in names if n in survey.functions}
        told = dataclasses.replace(each.survey, functions=kept, callees=sources.get(name, {}))
        own[name] = dataclasses.replace(each, survey=told, compiled=each)
    return Weighed(survey, weigh([survey.functions], places), own)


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
