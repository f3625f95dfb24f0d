"""The functions of a source before any inlining, and which of them can be given an answer."""

import os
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
_PROBING = (
    *(
        "-S",
        "-O0",
        "-g0",
        "-flto",
        "-fno-fat-lto-objects",
        "-fdisable-tree-einline",
        "-iquote",
        ".",
    ),
    *("-w", "-fmax-errors=0", "-Wno-fatal-errors", "-ftrack-macro-expansion=0"),
    *("-fno-diagnostics-show-caret", "-fdiagnostics-color=never"),
)
_NODE = re.compile(r"^(\w+)/\d+ .*\n(?:  .*\n)*?  Calls:(.*)", re.MULTILINE)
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
    names = _answerable(base, source, names, folder, run)
    return {
        name: Callee(each.length, dict(each.references), name in names)
        for name, each in functions.items()
    }


def _answerable(
    base: list[str], source: str, names: set[str], folder: Path, run: Callable[[list[str]], object]
) -> set[str]:
    """Asks to inline each, and leaves out those that GCC objects to. It stops before it inlines."""
    file, graph = folder / "answers.c", folder / "graph"
    argv = [*base, *_PROBING, f"-fdump-ipa-cgraph={graph}", str(file), "-o", os.devnull]
    while names:
        text = flags.with_answers(source, dict.fromkeys(names, True))
        file.write_text(text, errors="surrogateescape")
        try:
            run(argv)
        except ToolError as error:
            lines = {int(number) for number in re.findall(r"answers\.c:(\d+):", error.output)}
            first = text.count("\n") - len(names) + 1
            refused = {name for line, name in enumerate(sorted(names), first) if line in lines}
            refused |= names.intersection(re.findall(r"error: .*?(\w+)\W+can never", error.output))
            names = names - refused if refused else set()
        else:
            nodes = _NODE.findall(graph.read_text(errors="replace"))
            return names - {name for name, calls in nodes if f" {name}/" in calls}
    return names
