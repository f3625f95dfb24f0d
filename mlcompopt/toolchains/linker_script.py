"""Edits to copies of linker scripts: to let an image that is too large link, and to ask for limits.

The linker evaluates every expression itself. These edits only give the values a symbol.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from mlcompopt.toolchains.process import ToolError

LENIENT = "--no-check-sections"
"""For a relaxed link, in which an enlarged region may run into the next."""
_MAX_SCRIPT_BYTES = 4 << 20
_NO_SCRIPTS = (".o", ".a", ".c", ".h", ".cc", ".cpp", ".hpp", ".S")
MAX_LINKS = 6
_LEAST_ROOM = 1 << 16
_COMMENT = re.compile(r'("[^"]*")|/\*.*?\*/', re.DOTALL)
_REGION = re.compile(
    r"(?<![\w.])([\w.]+)\s*(?:\([^)]*\))?\s*:\s*(?:ORIGIN|org|o)\s*=[^;]*?\b(?:LENGTH|len|l)\s*="
)
_ASSERT = re.compile(r'(?:(?<![\w.])[\w.]+\s*=\s*)?\bASSERT\s*\(([^;"]*),\s*"([^"]+)"\s*\)\s*;?')
_OPERATOR = re.compile(r"<<|>>|[<>=!]=|&&|\|\||[()<>?]")
# GNU ld's words, lld's and gold's.
_OVERFLOW = re.compile(
    r"region [`']?([\w.]+)'?:? overflowed by (\d+) byte|(?:not within|end of) region `?([\w.]+)"
)
_FILL_PAST_END = re.compile(r"move location counter backward|dot may not move backward")


class Relaxation(msgspec.Struct, frozen=True):
    """What an image that is too large needs in order to link."""

    room: dict[str, int] = {}
    """The bytes that are added to each region."""
    asserts: tuple[str, ...] = ()
    """The messages of the `ASSERT`s that are measured instead of enforced."""

    def __bool__(self) -> bool:
        return bool(self.room or self.asserts)


class _Limit(NamedTuple):
    used: str
    capacity: str


def script_text(name: str, file: Path) -> str | None:
    """The text, without comments, if this input of a link is a script that may hold a limit."""
    if name.endswith(_NO_SCRIPTS) or file.stat().st_size > _MAX_SCRIPT_BYTES:
        return None
    if b"\0" in (content := file.read_bytes()):
        return None
    text = _COMMENT.sub(lambda match: match[1] or " ", content.decode("latin-1"))
    return text if _REGION.search(text) or ("SECTIONS" in text or _ASSERT.search(text)) else None


def region_names(text: str) -> list[str]:
    return _REGION.findall(text)


def symbol(quantity: str, number: int) -> str:
    return f"__mlcompopt_{quantity}_{number}"


def asking_for(regions: Iterable[str]) -> bytes:
    """What to append to a script, so that the link says where these regions lie."""
    lines = (
        f"\n{symbol('origin', number)} = ORIGIN({name});"
        f"\n{symbol('length', number)} = LENGTH({name});\n"
        for number, name in enumerate(regions)
    )
    return "".join(lines).encode("latin-1")


def widened(relaxation: Relaxation, output: str, scripts: Iterable[str]) -> Relaxation | None:
    """What a link that failed with `output` needs, or None if it didn't fail for lack of room."""
    text = "\n".join(scripts)
    regions = region_names(text)
    excess = {one or other: int(size or 0) for one, size, other in _OVERFLOW.findall(output)}
    if _FILL_PAST_END.search(output):
        excess = dict.fromkeys(regions, 0) | excess
    room = dict(relaxation.room)
    for name in excess.keys() & regions:
        room[name] = 1 << max(2 * excess[name], 4 * room.get(name, 0), _LEAST_ROOM).bit_length()
    failed = (m[2] for m in _ASSERT.finditer(text) if _limit(m[1]) and _was_said(m[2], output))
    wider = Relaxation(room, tuple(dict.fromkeys([*relaxation.asserts, *failed])))
    return None if wider == relaxation else wider


def link_relaxed(
    attempt: Callable[[Relaxation], object], scripts: Collection[str], relaxation: Relaxation
) -> Relaxation:
    """Has `attempt` link, starting with `relaxation` and widening it until there is room."""
    for _ in range(MAX_LINKS - 1):
        try:
            attempt(relaxation)
            return relaxation
        except ToolError as error:
            if (wider := widened(relaxation, error.output, scripts)) is None:
                raise
            relaxation = wider
    attempt(relaxation)
    return relaxation


def relaxed(text: str, relaxation: Relaxation) -> bytes:
    def enlarged(match: re.Match[str]) -> str:
        room = relaxation.room.get(match[1])
        return f"{match[0]} {room} + " if room else match[0]

    def measured(match: re.Match[str]) -> str:
        if match[2] not in relaxation.asserts or not (limit := _limit(match[1])):
            return match[0]
        number = relaxation.asserts.index(match[2])
        values = zip(limit._fields, limit, strict=True)
        return "".join(f"{symbol(name, number)} = ABSOLUTE({value}); " for name, value in values)

    return _ASSERT.sub(measured, _REGION.sub(enlarged, text)).encode("latin-1")


def _was_said(message: str, output: str) -> bool:
    return message.encode("latin-1").decode(errors="replace").strip() in output


def _limit(condition: str) -> _Limit | None:
    """The two sides of a condition that is one inequality."""
    condition = condition.strip()
    operators = [match for match in _outermost(condition) if match[0] not in ("<<", ">>")]
    if not operators and condition.startswith("(") and condition.endswith(")"):
        return _limit(condition[1:-1])
    if len(operators) != 1 or operators[0][0] not in ("<", "<=", ">", ">="):
        return None
    operator = operators[0]
    sides = condition[: operator.start()], condition[operator.end() :]
    used, capacity = sides if operator[0].startswith("<") else reversed(sides)
    return _Limit(used, capacity if operator[0].endswith("=") else f"({capacity}) - 1")


def _outermost(condition: str) -> Iterator[re.Match[str]]:
    depth = 0
    for match in _OPERATOR.finditer(condition):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if not depth and match[0] != ")":
            yield match
