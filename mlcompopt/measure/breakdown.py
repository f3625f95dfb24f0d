"""Where a program's bytes are: in which source, in which library, and on whose account."""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from mlcompopt.measure.guards.builds import facts_of
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.report import Part
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.link_map import InputSection
from mlcompopt.toolchains.symbols import short_name

_FILES, _LIBRARIES, _MEMBERS = 5, 4, 5
_LEAST_SHARE = 0.002
"""A smaller library or member isn't listed."""


def parts_of(build: Build) -> list[Part]:
    """Those that aren't `within` another add up to the size."""
    code = {name: build.bytes_of(name) for name in build.weights}
    parts = [Part("your code", round(sum(code.values())), "all that the search can reach")]
    files = Counter[str]()
    for source, each in build.objects.items():
        for name in sorted(code.keys() & {*each.survey.functions, *each.survey.defined}):
            files[source] += code.pop(name)  # type: ignore[assignment]
    parts += (Part(name, round(n), within=True) for name, n in files.most_common(_FILES) if n)
    parts += _libraries(build)
    rest = build.size - sum(part.size for part in parts if not part.within)
    return [
        *parts,
        Part("the rest", rest, "your data, the linker's tables, start-up code, padding"),
    ]


def _libraries(build: Build) -> Iterator[Part]:
    starts = sorted(weight.address for weight in build.weights.values())
    members: defaultdict[tuple[str, str], list[InputSection]] = defaultdict(list)
    facts, program = facts_of(build), build.program
    for piece in program.link.map.sections if program else ():
        if piece.member and piece.output in facts.stored_sections:
            members[piece.member].append(piece)
    sizes, libraries = Counter[tuple[str, str]](), Counter[str]()
    for key, pieces in members.items():
        if not any(_within(piece, starts) for piece in pieces):  # Else the build compiles it.
            sizes[key] = sum(piece.size for piece in pieces)
            libraries[key[0]] += sizes[key]
    least = _LEAST_SHARE * build.size
    largest = [key for key, size in sizes.most_common(_MEMBERS) if size >= least]
    for library, size in libraries.most_common(_LIBRARIES):
        if size >= least:
            yield Part(library, size)
            for key in (key for key in largest if key[0] == library):
                yield Part(key[1], sizes[key], _cause(facts, build, members[key]), within=True)


def _within(piece: InputSection, addresses: Sequence[int]) -> range:
    """The places of those of the sorted addresses that lie in the piece."""
    ends = piece.address, piece.address + piece.size
    return range(*(bisect.bisect_left(addresses, end) for end in ends))


def _cause(facts: BinaryFacts, build: Build, pieces: Sequence[InputSection]) -> str:
    """The user's function that is fewest calls away from a member, and what it calls."""
    nodes = facts.nodes
    inside = [
        number
        for number, node in enumerate(nodes)
        if node.section and any(0 <= node.start - each.address < each.size for each in pieces)
    ]
    pending, seen = deque(inside), {*inside}
    while pending:
        callee = pending.popleft()
        for caller in facts.users[callee]:
            if own := [
                name for name in nodes[caller].names if {name, stem(name)} & build.weights.keys()
            ]:
                called = min(nodes[callee].names or [""], key=len)
                return f"{short_name(stem(own[0]))} uses {short_name(called)}"
            if caller not in seen:
                seen.add(caller)
                pending.append(caller)
    return "reached through data, or by the start-up code"
