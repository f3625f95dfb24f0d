"""The functions of a source before any inlining, and which of them can be given an answer."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.functions import functions_of
from mlcompopt.toolchains.gcc import flags
from mlcompopt.toolchains.process import ToolError

_APART = (
    *("-fno-lto", "-fno-inline", "-fno-partial-inlining", "-fno-ipa-sra", "-fno-ipa-cp"),
    *("-fno-ipa-icf", "-ffunction-sections", "-g0", "-w"),
)
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_CLONE = re.compile(r"\.(constprop|isra|part|cold|lto_priv|localalias)\b.*")


class Callee(msgspec.Struct, array_like=True, frozen=True):
    size: int
    calls: dict[str, int]
    """How often it calls or names each other function."""
    takes_answer: bool


def source_name(symbol: str) -> str:
    """The function that GCC made this clone, part or private copy from."""
    return _CLONE.sub("", symbol)


def survey_callees(
    argv: Sequence[str], source: str, folder: Path, run: Callable[[list[str]], object]
) -> dict[str, Callee]:
    """Compiles `source`, a word of `argv`, with every function kept apart.

    A source that only compiles with inlining gives nothing, and so gets no answers.
    """
    request = invocation.read(argv)
    left_out = {*request.sources, *request.objects, "-c", "-S"}
    base = [
        word
        for before, word in zip(["", *argv], argv, strict=False)
        if word not in left_out and before != "-o" and not word.startswith("-o")
    ]
    try:
        run([*base, *_APART, "-c", source, "-o", str(folder / "apart.o")])
    except ToolError:
        return {}
    content = (folder / "apart.o").read_bytes()
    functions = functions_of(content)
    names = {name for name, each in functions.items() if not each.mergeable}
    if {"-fPIC", "-fpic"}.intersection(argv):  # Another library may take an exported one's place.
        names &= {each.name for each in Elf(content).symbols() if not each.info >> 4}
    is_c = source.endswith(".c") and request.is_all_c() and not re.search(r'["\\\n]', source)
    names = set(filter(_IDENTIFIER.fullmatch, names)) if is_c else set()
    names -= _refusing(base, source, sorted(names), folder, run) if names else set()
    return {
        name: Callee(each.length, dict(each.references), name in names)
        for name, each in functions.items()
    }


def _refusing(
    base: list[str], source: str, names: list[str], folder: Path, run: Callable[[list[str]], object]
) -> set[str]:
    """Tries an answer for each, and reads from the errors' lines which don't take one."""
    text = flags.with_answers(source, dict.fromkeys(names, False))
    (file := folder / "answers.c").write_text(text, errors="surrogateescape")
    quiet = [
        "-fsyntax-only",
        "-w",
        "-fmax-errors=0",
        "-Wno-fatal-errors",
        "-ftrack-macro-expansion=0",
    ]
    try:
        run([*base, *quiet, "-fno-diagnostics-show-caret", "-iquote", ".", str(file)])
    except ToolError as error:
        lines = {int(number) for number in re.findall(r"answers\.c:(\d+):", error.output)}
        first = text.count("\n") - len(names) + 1
        return {name for line, name in enumerate(names, first) if line in lines} or set(names)
    return set()
