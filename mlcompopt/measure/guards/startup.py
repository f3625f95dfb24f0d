"""Finds the code of a firmware that runs before its memory and its FPU are ready."""

import functools
import re
from collections.abc import Iterator, Sequence

from mlcompopt.measure.guards.code import Code, Listing
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.toolchains.binary.listing import Instruction

_ENABLES_FPU = re.compile(
    r"\be000ed88\b|#0xed88\b|vmsr fpexc|mcr p15, #0, \w+, c1, c0, #2|msr (cpacr|cptr)_el"
    r"|csr\w* (\w+, )?[ms]status\b|fn?init\b|mov cr[04],"
)
_CONTROL_BLOCK = re.compile(r"\be000e[d0]00\b|#0xed00\b|#0xe000e000\b|#-0x1fff2000\b")
_ITS_FPU_WORD = re.compile(r"#0xd?88\]")
_DEEPEST = 4
"""Through how many calls the code that readies memory is looked for, where no `main` marks it."""
_SHORT = 150
"""A longer function is taken to have had the application inlined into it."""


class StartUp:
    def __init__(self, facts: BinaryFacts, code: Code) -> None:
        self._facts, self._code = facts, code
        self._mains = self._callers_of(facts.by_name.get("main", ()), len(facts.nodes))
        reached = self._closure([facts.entry] if facts.entry is not None else [])
        marked = [node for node in reached if self._marks(node)]
        enablers = [node for node in marked if any(map(_enables_fpu, self._listings(node)))]
        if facts.entry in self._mains:  # By then memory is ready.
            self._leading = self._mains - {*facts.by_name["main"]}
        else:
            self._leading = self._callers_of(marked, _DEEPEST)
        self._leading |= self._callers_of(enablers, _DEEPEST)

    def functions(self) -> Iterator[tuple[str, int | None]]:
        """Each with how many of its instructions come early, or with None if all must stay."""
        facts, entry = self._facts, self._facts.entry
        pending, seen, early = [] if entry is None else [entry], {entry}, list[int]()
        for node in pending:
            calls = [target for _, target in sorted(facts.nodes[node].order)]
            count = self._early_calls(node, calls)
            for name in facts.keys[node]:
                yield name, self._early_length(name, calls[:count])
            for target in (each for each in calls[:count] if each not in seen):
                seen.add(target)
                is_main = "main" in facts.keys[target] and target not in self._leading
                if target in self._leading and (
                    target == calls[count - 1] or target in self._mains
                ):
                    pending.append(target)
                elif not is_main:
                    early.append(target)
        yield from ((name, None) for node in self._closure(early) for name in facts.keys[node])

    def _early_calls(self, node: int, calls: Sequence[int]) -> int:
        """How many of a function's calls come before all is ready."""
        leading = [
            at + 1 for at, target in enumerate(calls) if target in self._leading | self._mains
        ]
        if not (listings := self._listings(node)):  # In assembly, the last call starts the program.
            return max(leading, default=max(len(calls) - 1, 0))
        called = {name for target in calls for name in self._facts.keys[target]}
        own = (
            sum(not called.isdisjoint(each.targets) for each in listing[: self._last_mark(listing)])
            for listing in listings
        )
        return max([*leading, *own])

    def _early_length(self, name: str, early_calls: Sequence[int]) -> int | None:
        """The application may call the same functions again, as it does `memset`."""
        listing = max(self._code.listings(name), key=len, default=())
        if len(listing) <= _SHORT:
            return None
        end = 0
        for callee in (self._facts.keys[target] for target in early_calls):
            places = (at for at in range(end, len(listing)) if callee & {*listing[at].targets})
            end = next(places, end - 1) + 1
        end = max(end, self._last_mark(listing))
        named = self._facts.by_name
        later = (
            at + 1
            for at in range(end, len(listing))
            if any(t in named for t in listing[at].targets)
        )
        return next(later, None)

    def _marks(self, node: int) -> bool:
        return any(map(self._last_mark, self._listings(node)))

    def _last_mark(self, listing: Listing) -> int:
        """The number of instructions up to the last that readies memory or the FPU."""
        bounds = self._facts.memory_bounds
        marks = [
            at + 1
            for at, each in enumerate(listing)
            if _is_code(each) and bounds.intersection(each.targets)
        ]
        return max([_enables_fpu(listing), *marks])

    def _listings(self, node: int) -> list[Listing]:
        return [each for name in self._facts.keys[node] for each in self._code.listings(name)]

    def _closure(self, nodes: Sequence[int]) -> list[int]:
        found, seen = [*nodes], {*nodes}
        for node in found:
            fresh = {target for _, target in self._facts.nodes[node].order} - seen
            seen |= fresh
            found += sorted(fresh)
        return found

    def _callers_of(self, nodes: Sequence[int], depth: int) -> set[int]:
        """With the nodes themselves."""
        found, fresh = {*nodes}, {*nodes}
        while fresh and (depth := depth - 1) >= 0:
            fresh = {user for node in fresh for user in self._facts.users[node]} - found
            found |= fresh
        return found


def _is_code(instruction: Instruction) -> bool:
    """A literal pool comes last, wherever its constants are used."""
    return instruction.mnemonic != "data"


@functools.lru_cache(64)
def _enables_fpu(listing: Listing) -> int:
    """The number of instructions up to the last that may turn the FPU on, or 0."""
    texts = [f"{each.mnemonic} {each.operands}" if _is_code(each) else "" for each in listing]
    has_block = any(map(_CONTROL_BLOCK.search, texts))
    found = (
        at + 1
        for at, text in enumerate(texts)
        if _ENABLES_FPU.search(text) or (has_block and _ITS_FPU_WORD.search(text))
    )
    return max(found, default=0)
