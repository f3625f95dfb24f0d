"""A compile or an LTO link, function by function: sizes, calls, inlinings and stack frames."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from mlcompopt.llvm import remarks
from mlcompopt.llvm.functions import Function, functions_of

SURVEY_PASSES = "^(inline|inline-ml|prologepilog)$"


@dataclass(frozen=True)
class Survey:
    """Calls go by the symbols of the caller and the callee."""

    functions: Mapping[str, Function]
    inlined: frozenset[tuple[str, str]]
    refused: Mapping[tuple[str, str], int]
    """The calls that were weighed and left, with the least cost that the inliner saw."""
    bound: frozenset[str]
    """The callees that the source or LLVM's rules have forced in or out, at some call."""
    frames: Mapping[str, int]

    @classmethod
    def of(cls, objects: Iterable[bytes], text: bytes) -> Self:
        functions: dict[str, Function] = {}
        for data in objects:
            functions = functions_of(data) | functions
        inlined, refused, bound = set(), dict[tuple[str, str], int](), set()
        for remark in remarks.calls(text):
            call = remark.caller, remark.callee
            cost = remark.value("Cost")
            if cost is None:
                cost = remark.value("cost_estimate")
            if remark.inlined:
                inlined.add(call)
            elif cost is not None:
                refused[call] = min(cost, refused.get(call, cost))
            if cost is None and remark.outcome != b"NoDefinition":
                bound.add(remark.callee)
        return cls(functions, frozenset(inlined), refused, frozenset(bound), remarks.frames(text))
