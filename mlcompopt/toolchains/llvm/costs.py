"""Answers for single callees, given to LLVM's inliner as costs.

`alwaysinline` would override `weak`, `noinline` and a function's target features. A cost leaves all
of LLVM's refusals in force. LLVM reads costs only from a file, so among a step's flags they are
options that it ignores, until `separated` moves them into that file's content. A function's other
attributes go the same way.
"""

import os
from collections.abc import Iterable, Sequence

FORCED = 99991
"""The cost of a callee to leave as a call, and negated, of one to inline. A prime, so that it is
still known after LLVM has multiplied it, as it does within a recursive cycle."""
MAGNIFIER = 1000
"""So many times its cost puts a call past a network's veto, unless it costs nothing."""
NOISE = rb"(?m)^(Function in CSV file at line |[0-9]+| does not exist\.)+\n"
"""A line that LLVM prints for a symbol that a module lacks. Threads can mix the pieces."""

_START, _ATTRIBUTE = "-force-attribute=", "function-inline-cost="
_ROW = f"{_START},"


def can_name(symbol: str) -> bool:
    """The file has no way to quote."""
    return not any(mark in symbol for mark in ",\r\n")


def option(symbol: str, inline: bool) -> str:
    return f"{_START}{symbol}:{_ATTRIBUTE}{-FORCED if inline else FORCED}"


def attribute(symbol: str, name: str) -> str:
    return f"{_ROW}{symbol},{name}"


def magnified(symbol: str) -> str:
    return attribute(symbol, f"function-inline-cost-multiplier={MAGNIFIER}")


def answer_in(word: str) -> tuple[str, bool] | None:
    """The symbol and the answer, if a word is an `option`."""
    symbol, found, cost = word.removeprefix(_START).rpartition(f":{_ATTRIBUTE}")
    return (symbol, cost.startswith("-")) if found and word.startswith(_START) else None


def answer_for(cost: int) -> bool | None:
    """The answer that a call's `cost_estimate` stands for, if any. It overrules a network."""
    return None if not cost or cost % FORCED else cost < 0


def separated(flags: Sequence[str]) -> tuple[list[str], bytes]:
    """The other flags, and the content of the file that `reading` names. Empty if none is due."""
    rest, rows = list[str](), []
    for word in flags:
        if word.startswith(_ROW):
            rows.append(f"{word.removeprefix(_ROW)}\n")
        elif answer := answer_in(word):
            rows.append(f"{answer[0]},{_ATTRIBUTE}{-FORCED if answer[1] else FORCED}\n")
        else:
            rest.append(word)
            continue
        rest.pop()  # Its `-mllvm`.
    return rest, os.fsencode("".join(rows))


def reading(path: str, content: bytes) -> list[str]:
    """The flags that make LLVM read the file."""
    # Otherwise the inliner gives up on a large callee before it looks at the given cost.
    options = [f"-forceattrs-csv-path={path}", "-inline-cost-full", fingerprint(content)]
    return for_llvm(options) if content else []


def fingerprint(content: bytes) -> str:
    """An option without effect, by which ccache and ThinLTO's cache notice that a file changed."""
    import hashlib  # Here, since most of the launcher's runs don't need it.

    return f"{_START}mlcompopt.{hashlib.sha256(content).hexdigest()[:16]}:cold"


def for_llvm(options: Iterable[str]) -> list[str]:
    return [word for each in options for word in ("-mllvm", each)]
