"""Assembly in GCC's style, and the boards that run it."""

import re

from mlcompopt.toolchains.outlining import Settings, outline
from tests import support
from tools.outlining.boards import BOARDS

HEADS = {
    "thumb2": "\t.arch armv7e-m\n\t.fpu softvfp\n\t.text\n",
    "thumb1": "\t.arch armv6s-m\n\t.fpu softvfp\n\t.text\n",
    "rv32": '\t.option nopic\n\t.attribute arch, "rv32i2p1_m2p0_c2p0"\n\t.text\n',
}


def board_named(name):
    board = BOARDS[name]
    support.require(board.gcc)
    support.require(board.emulator.split()[0])
    return board


def function(isa, name, body, binding="global", section=None):
    """`body` has a `;` between its lines."""
    mark = "@" if isa == "rv32" else "%"
    lines = [f'\t.section\t{section or f".text.{name}"},"ax",{mark}progbits', "\t.align\t1"]
    lines += [f"\t.{binding}\t{name}"] if binding else []
    lines += ["\t.syntax unified", "\t.thumb", "\t.thumb_func"] if isa != "rv32" else []
    lines += [f"\t.type\t{name}, {mark}function", f"{name}:"]
    lines += ["\t@ frame_needed = 0, uses_anonymous_args = 0"] if isa != "rv32" else []
    for line in filter(None, map(str.strip, body.split(";"))):
        # Each function gets labels of its own.
        line = re.sub(r"\.L(\d)\b", lambda found: f".L{sum(name.encode())}{found[1]}", line)
        is_indented = not line.endswith(":") and not line.startswith("#")
        lines.append(f"\t{line}" if is_indented else line)
    return "\n".join([*lines, f"\t.size\t{name}, .-{name}", ""])


def file_of(isa, body, count=4, **options):
    """Functions `f0`, `f1` and so on with this body, in which `$` is the function's number."""
    bodies = (body.replace("$", str(number)) for number in range(count))
    return HEADS[isa] + "".join(
        function(isa, f"f{number}", each, **options) for number, each in enumerate(bodies)
    )


def code_of(text, name):
    """The instructions and data of a function."""
    body = text.partition(f"\n{name}:\n")[2].partition("\t.size")[0]
    lines = (" ".join(line.split()) for line in body.splitlines() if line.startswith("\t"))
    return [line for line in lines if not line.startswith(("@", ".cfi", ".align", ".p2align"))]


def rewritten(text, *passes, **settings):
    return outline(text, Settings(passes=passes, **settings) if passes else Settings(**settings))


def is_outlined(text, *passes, **settings):
    return "OUTLINED_FUNCTION_" in rewritten(text, *(passes or ["sequences"]), **settings)
