"""Linking an image that is too large for its memory, so that it can be measured.

The linker is told to go on in spite of an overflow or a failed `ASSERT`, and says itself what is
used of each region. Where it can't go on, it gets a copy of the script with longer regions.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from mlcompopt.toolchains.process import ToolError

MAX_LINKS = 5
OWN_LENGTH = "mlcompopt_own_"
"""The start of the name of a region that only holds the length which a longer one had."""
_LENIENT = ("--noinhibit-exec", "--no-check-sections")
_MAX_SCRIPT_BYTES = 4 << 20
_NO_SCRIPTS = (".o", ".a", ".c", ".cc", ".cpp", ".hpp", ".S")
_AMPLE, _LEAST_ROOM = 16 << 20, 64 << 10
_OVERFLOW = re.compile(r"(?:will not fit in|not within|end of) region [`']?([\w.]+)")
_PAST_THE_END = re.compile(r"move location counter backward|dot may not move backward")
_OF_NO_LIMIT = re.compile(
    r"undefined (reference|symbol)|multiple definition|duplicate symbol|"
    r"relocation .*(truncated|out of range)|cannot |can't |"
    r"(?<![\w./`-])(dangerous|error|failed)(?![\w/-]|\.\w)"  # As words, and not in a file's name.
)
_ROW = re.compile(r"^ *([\w.]+): +(\d+) ([KMG]?)B +(\d+) ([KMG]?)B", re.MULTILINE)
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30}
_LENGTH = r"(?<![\w.])({})\s*(\([^)]*\))?\s*:\s*(?:ORIGIN|org|o)\s*=[^;]*?\b(?:LENGTH|len|l)\s*="


class Relaxation(msgspec.Struct, frozen=True):
    """What an image that is too large needs in order to link."""

    is_lenient: bool = False
    lengths: dict[str, int] = {}
    """For the regions that must be made longer."""

    def __bool__(self) -> bool:
        return self.is_lenient

    @property
    def flags(self) -> tuple[str, ...]:
        """For the linker itself."""
        return (*_LENIENT, "--print-memory-usage") if self else ()


def script_text(name: str, file: Path) -> str | None:
    """The text, if this input of a link may be a linker script or a part of one."""
    if name.endswith(_NO_SCRIPTS) or file.stat().st_size > _MAX_SCRIPT_BYTES:
        return None
    content = file.read_bytes()
    return None if b"\0" in content else content.decode("latin-1")


def regions_in(output: str) -> dict[str, tuple[int, int]]:
    """What `--print-memory-usage` says is used of each region, and its length."""
    return {
        name: (int(used) << _UNITS[used_unit], int(length) << _UNITS[length_unit])
        for name, used, used_unit, length, length_unit in _ROW.findall(output)
    }


def failed_assertions(output: str, scripts: Collection[str]) -> list[str]:
    """The messages in a linker's output that stand in its scripts, within quotes."""
    lines = output.encode(errors="surrogateescape").decode("latin-1").splitlines()
    said = (re.sub(r"^\S+: (warning: |error: )?", "", line) for line in lines)
    found = (text for text in said if text and any(f'"{text}"' in each for each in scripts))
    return [*dict.fromkeys(text.encode("latin-1").decode(errors="replace") for text in found)]


def widened(relaxation: Relaxation, output: str, scripts: Collection[str]) -> Relaxation | None:
    """What a link that said `output` needs next. None if that is nothing, or nothing helps."""
    regions = regions_in(output)
    if ample := [name for name, length in relaxation.lengths.items() if length == _AMPLE]:
        # Now that their own lengths are known, less will do. An image may be filled to the end.
        own = {name: regions.get(OWN_LENGTH + name, (0, _AMPLE))[1] for name in ample}
        less = {name: n + max(n, _LEAST_ROOM) for name, n in own.items() if 2 * n < _AMPLE}
        return Relaxation(True, relaxation.lengths | less) if less else None
    is_stuck = _PAST_THE_END.search(output) or re.search(r"lld\S*: error: .*in region", output)
    if not relaxation:
        is_too_large = is_stuck or _OVERFLOW.search(output) or failed_assertions(output, scripts)
        return Relaxation(True) if is_too_large else None
    names = set(_OVERFLOW.findall(output))
    if _PAST_THE_END.search(output):  # The linker doesn't say which. It can't be a writable one.
        listed = [each for text in scripts for each in re.findall(_LENGTH.format(r"[\w.]+"), text)]
        names |= {n for n, access in listed if "w" not in access.lower()} or {*listed[0][:1]}
    lacking = names - relaxation.lengths.keys() if is_stuck else ()
    return (
        Relaxation(True, relaxation.lengths | dict.fromkeys(lacking, _AMPLE)) if lacking else None
    )


def link_relaxed(
    attempt: Callable[[Relaxation], str], scripts: Collection[str], relaxation: Relaxation
) -> tuple[Relaxation, str]:
    """Has `attempt` link, with more room until it is enough. Returns that, and what it said."""
    for _ in range(MAX_LINKS):
        failure = None
        try:
            output = attempt(relaxation)
        except ToolError as error:
            failure, output = error, error.output
        wider = widened(relaxation, output, scripts) if failure or relaxation else None
        if wider is None:
            break
        relaxation = wider
    if failure:
        raise failure
    if relaxation and (fault := other_fault(output, scripts)):
        raise ToolError(fault, output)
    return relaxation, output


def other_fault(output: str, scripts: Collection[str]) -> str | None:
    """A lenient link passes over any error. This finds one that isn't for lack of room."""
    limits = failed_assertions(output, scripts)
    lines = (line for line in output.splitlines() if not any(each in line for each in limits))
    return next((n for n in lines if _OF_NO_LIMIT.search(n) and not _OVERFLOW.search(n)), None)


def relaxed(text: str, relaxation: Relaxation) -> bytes:
    """No expression is read. A new region starts right before the old length, and so takes it."""
    for name, length in relaxation.lengths.items():
        rest = f" {length} {OWN_LENGTH}{name} (!rwxa) : ORIGIN = 0, LENGTH ="
        text = re.sub(_LENGTH.format(re.escape(name)), rf"\g<0>{rest}", text)
    return text.encode("latin-1")


def words_in(text: str) -> set[str]:
    """All that may be a pattern for sections in a script, or for files whose code it places."""
    text = re.sub(
        r"(?s)(?<!\S)/\*.*?\*/|\b(INPUT|GROUP|STARTUP|EXCLUDE_FILE)\s*\([^()]*\)", " ", text
    )
    words = (
        re.findall(r"([^\s(),;{}=\"]+)(?=\s*(\([^)]*\))?)", text)
        if re.search(r"\{|\*\s*\(", text)
        else ()
    )
    return {word for word, within in words if not within or re.search(r"text|\(\s*\*\s*\)", within)}
