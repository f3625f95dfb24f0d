"""What GCC's dumps say of a source's functions: their sizes, their calls and their stack frames."""

import re
from collections import Counter

import msgspec

_TABLE = re.compile(
    r"Initial Symbol table:\n(.*?)(?:\n\S+ (?:Symbol table|unused symbols)|\Z)", re.S
)
_NODE = re.compile(
    r"^\*?(\S+)/(\d+) \((.*?)\).*\n  Type: function definition(?:.*\n)+?"
    r"  Visibility:(.*)\n(?:  .*\n)*?  Calls:(.*)",
    re.MULTILINE,
)
_SUMMARY = re.compile(
    r"^IPA function summary for .*/(\d+)(.*)\n(?:  .*\n)*?  self size: +(\d+)", re.M
)
_DECIDED_BY_SOURCE = re.compile(r"\b(weak|external|comdat|section:)")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_CLONE = re.compile(r"\.(constprop|isra|part|cold|lto_priv|localalias)\b.*")
_FRAME = re.compile(r"^.*:([A-Za-z_][\w.$]*)\t(\d+)\t", re.MULTILINE)
_BYTES_PER_STATEMENT = 3


class Callee(msgspec.Struct, array_like=True, frozen=True):
    size: int
    """A guess at its bytes."""
    calls: dict[str, int]
    """How often it calls each other function."""
    takes_answer: bool
    is_inlinable: bool = False
    """Whether only its limits keep GCC from inlining it, and a declaration could."""
    has_floats: bool = False


def source_name(symbol: str) -> str:
    """The function that GCC made this clone, part or private copy from."""
    return _CLONE.sub("", symbol)


def callees_in(graph: str, summaries: str, is_c: bool, is_shared: bool) -> dict[str, Callee]:
    """Reads the dumps `ipa-cgraph` and `tree-local-fnsummary1`. An old GCC writes only the first.

    A function takes an answer if GCC itself calls it inlinable, and its source leaves that open.
    """
    known = {
        number: (said.split(), int(size)) for number, said, size in _SUMMARY.findall(summaries)
    }
    table, callees = _TABLE.search(graph), {}
    for symbol, number, name, visibility, listed in _NODE.findall(table[1] if table else ""):
        calls = Counter(re.findall(r"(?:^| )\*?([^\s(]+)/\d+", listed))
        verdict, statements = known.get(number, ([], 0))
        is_inlinable = is_c and "inlinable" in verdict and symbol == name
        is_inlinable = is_inlinable and bool(_IDENTIFIER.fullmatch(name))
        has_floats = "fp_expression" in verdict
        is_decided = _DECIDED_BY_SOURCE.search(visibility) or "always_inline" in verdict
        is_replaceable = is_shared and "public" in visibility  # By another library's.
        callees[symbol] = Callee(
            statements * _BYTES_PER_STATEMENT,
            dict(calls),
            is_inlinable and not (is_decided or is_replaceable or symbol in calls),
            is_inlinable and "always_inline" not in verdict,
            has_floats,
        )
    return callees


def frames_in(usage: str) -> dict[str, int]:
    """Reads what `-fstack-usage` writes. It has no symbols for C++, which is therefore left out."""
    frames: dict[str, int] = {}
    for symbol, size in _FRAME.findall(usage):
        name = frame_name(symbol)
        frames[name] = max(frames.get(name, 0), int(size))
    return frames


def frame_name(symbol: str) -> str:
    """What `frames_in` calls a function. GCC doesn't number the clones there."""
    return re.sub(r"\.(\d+|lto_priv)", "", symbol)
