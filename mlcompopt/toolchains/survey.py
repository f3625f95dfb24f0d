"""A compile or an LTO link, function by function: sizes, calls, inlinings and stack frames."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from mlcompopt.toolchains.functions import Function, functions_of
from mlcompopt.toolchains.gcc.callees import Callee
from mlcompopt.toolchains.llvm import bitcode, costs, remarks

SURVEY_PASSES = "^(inline|inline-ml|prologepilog)$"


@dataclass(frozen=True)
class Survey:
    """Calls go by the symbols of the caller and the callee."""

    functions: Mapping[str, Function]
    inlined: Mapping[tuple[str, str], int]
    """With the highest cost that the inliner saw, or 0 if it had no choice."""
    refused: frozenset[tuple[str, str]]
    """The calls that stayed, of callees whose body was at hand."""
    bound: frozenset[str]
    """The callees that the source or LLVM's rules have forced in or out, at some call."""
    frames: Mapping[str, int]
    defined: frozenset[str] = frozenset()
    """The symbols of an object that is still bitcode."""
    clones: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """With GCC, where functions go by their names in the source: the symbols that each has."""
    callees: Mapping[str, Callee] = field(default_factory=dict)
    """With GCC and no choices, the functions of the source before any inlining."""
    digest: str = ""
    """With no choices, the compile's fingerprint."""
    is_quiet: bool = False

    @classmethod
    def of(cls, objects: Iterable[bytes], text: bytes = b"") -> Self:
        """`text` has LLVM's remarks."""
        functions: dict[str, Function] = {}
        defined: set[str] = set()
        for data in objects:
            if data.startswith(b"\x7fELF"):
                functions = functions_of(data) | functions
            else:
                defined.update(s.name for s in bitcode.symbols(data) if s.is_defined)
        inlined, refused, bound = dict[tuple[str, str], int](), set(), set()
        for remark in remarks.calls(text):
            call = remark.caller, remark.callee
            cost = remark.value("Cost")
            if cost is None:
                cost = remark.value("cost_estimate")
            if cost is not None and costs.answer_for(cost) is not None:
                cost = None
            if remark.outcome == b"NoDefinition":
                continue
            if remark.inlined:
                inlined[call] = max(cost or 0, inlined.get(call, cost or 0))
            else:
                refused.add(call)
            if cost is None:
                bound.add(remark.callee)
        frames = remarks.frames(text)
        calls = inlined, frozenset(refused), frozenset(bound)
        return cls(functions, *calls, frames, frozenset(defined))

    def to_bytes(self) -> bytes:
        calls = [[*call, cost] for call, cost in self.inlined.items()]
        stored = msgspec.to_builtins(replace(self, inlined={}), order="deterministic")
        return json.dumps([stored, calls]).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Raises `ValueError` if `content` is no survey."""
        stored, calls = json.loads(content)
        inlined = {(caller, callee): cost for caller, callee, cost in calls}
        return replace(msgspec.convert(stored, cls), inlined=inlined)

    @classmethod
    def merged(cls, parts: Sequence["Survey"]) -> Self:
        """Of several copies of a function, the first counts, as in a link."""
        functions: dict[str, Function] = {}
        inlined, refused, frames = {}, set[tuple[str, str]](), dict[str, int]()
        for part in parts:
            lost = {name for name, f in part.functions.items() if f.mergeable and name in functions}
            inlined.update({call: n for call, n in part.inlined.items() if call[0] not in lost})
            refused.update(call for call in part.refused if call[0] not in lost)
            for name, function in part.functions.items():
                functions.setdefault(name, function)
            for name in part.frames.keys() - lost:  # Two statics may have one name.
                frames[name] = max(frames.get(name, 0), part.frames[name])
        bound = frozenset[str]().union(*(part.bound for part in parts))
        defined = frozenset[str]().union(*(part.defined for part in parts))
        return cls(functions, inlined, frozenset(refused), bound, frames, defined)


NO_SURVEY = Survey.merged([])
