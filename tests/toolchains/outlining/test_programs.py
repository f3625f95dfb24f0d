"""Compiled programs, run under qemu."""

import re
import shlex
import subprocess
import sys

import pytest

from mlcompopt.toolchains import outlining
from mlcompopt.toolchains.outlining import Settings, outline
from tests import support
from tests.toolchains.outlining.kit import board_named
from tools.outlining import boards, differential, programs

FLAGS = ["-Os", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
THROWING = """
#include "board.h"
state one, *s = &one;
volatile unsigned inputs[300];
__attribute__((noipa)) unsigned thrower(unsigned x, unsigned y, unsigned z) {
  if (x == 1) THROW(40);
  return x + y + z;
}
#define CALL thrower(x, inputs[200] * 77777, inputs[201] ^ 0x12345)
#define WITH_GUARD(n) __attribute__((noipa)) unsigned guarded##n(unsigned x) \\
  { GUARD(guard, n) return CALL + n; }
WITH_GUARD(1) WITH_GUARD(2) WITH_GUARD(3) WITH_GUARD(4)
#define WITH_TAIL(n) __attribute__((noipa)) unsigned tailed##n(unsigned x) \\
  { inputs[x] = n; inputs[x + 1] = guarded2(x); inputs[250] = guarded3(x); return x; }
WITH_TAIL(1) WITH_TAIL(2) WITH_TAIL(3) WITH_TAIL(4)
int main() {
  volatile unsigned kept = 0;
  TRY(GUARD(guard, 5) tailed1(0); tailed2(0); tailed3(1); kept = guarded1(0);)
  TRY(tailed4(0); guarded4(1);)
  print(s->trace);
  return kept;
}
"""
BACKTRACES = """
import gdb
while True:
    try:
        gdb.execute("continue", to_string=True)
        frame, names = gdb.newest_frame(), []
    except gdb.error:
        break
    while frame:
        names.append(frame.name() or "??")
        last, frame = frame, frame.older()
    print("frames:", *names, int(last.read_register("sp")))
"""


@pytest.fixture(params=boards.BOARDS)
def board(request):
    return board_named(request.param)


@pytest.mark.parametrize("seed", [0, 3, 4])
def test_random_programs_do_what_they_did(board, seed, tmp_path):
    support.require("csmith")
    original = differential.build_original(board, seed, tmp_path, seconds=120)
    fault, features = differential.check(board, seed, original, tmp_path)
    assert not fault
    assert "outlined" in features


def test_exceptions_pass_through_outlined_calls_and_tails(board, tmp_path):
    flags = [*board.processors[0].split(), *FLAGS, "-DUNWINDS", "-fexceptions"]
    main, runtime = boards.assembly_of(board, {"main.cpp": THROWING}, flags, tmp_path)
    changed = outline(main, Settings())
    for function in ("_Z8guarded4j", "_Z7tailed3j"):
        assert "OUTLINED" in changed.partition(f"\n{function}:")[2].partition(".size")[0]
    assert len(re.findall(r"\t(bl|call)\s_Z8guarded2j", changed)) < 4
    before, after = (
        boards.run(board, boards.link(board, [text, runtime], flags, tmp_path / "image.elf"))
        for text in (main, changed)
    )
    assert before[0] == after[0] == 0
    assert before[1][0] == after[1][0]


def test_debug_information_and_comments_change_no_byte(board, tmp_path):
    sources = programs.generated(3, "c", interrupts=False, count=6)
    images = []
    for extra in ([], ["-g", "-fverbose-asm"]):
        flags = [*board.processors[0].split(), *FLAGS, *extra]
        texts = boards.assembly_of(board, sources, flags, tmp_path)
        texts = [outline(text, Settings()) for text in texts]
        image = boards.link(board, texts, flags, tmp_path / "image.elf")
        boards.call([f"{board.prefix}objcopy", "-O", "binary", image, "image.bin"], tmp_path)
        images.append((tmp_path / "image.bin").read_bytes())
    assert images[0] == images[1]
    # Another process has another seed for its hashes.
    (tmp_path / "settings.json").write_text("{}")
    boards.call([sys.executable, "-I", *outlining.__path__, "settings.json", "main.s"], tmp_path)
    assert (tmp_path / "main.s").read_text() == texts[0]


def _outlined_instructions(board, image):
    listing = boards.call([f"{board.prefix}objdump", "-d", image], image.parent)
    functions = re.findall(r"<OUTLINED_FUNCTION_\w+>:\n(.*?)\n\n", listing, re.DOTALL)
    return re.findall(r"^ *(\w+):\t[\w ]+\t[a-z]", "\n".join(functions), re.MULTILINE)


def test_gdb_finds_main_from_every_instruction_of_an_outlined_function(board, tmp_path):
    flags = [*board.processors[0].split(), *FLAGS, "-g"]
    texts = boards.assembly_of(board, programs.generated(6, "c", False, 6), flags, tmp_path)
    texts = [outline(text, Settings()) for text in texts]
    image = boards.link(board, texts, flags, tmp_path / "image.elf")
    qemu = [word.replace("stdio", "null") for word in board.command(image)]
    commands = [f"target remote | exec {shlex.join(qemu)} -S -gdb stdio"]
    commands.append("set breakpoint always-inserted on")
    commands += [f"tbreak *0x{address}" for address in _outlined_instructions(board, image)]
    (tmp_path / "commands").write_text("\n".join(commands) + f"\npython\n{BACKTRACES}end\n")
    gdb = [support.require("gdb-multiarch"), "-nx", "-batch", "-x", "commands", image]
    output = subprocess.run(gdb, cwd=tmp_path, capture_output=True, text=True).stdout
    traces = [line.split()[1:] for line in output.splitlines() if line.startswith("frames:")]
    assert len(traces) > 50
    for first, *callers, last, _ in traces:
        assert first.startswith("OUTLINED_FUNCTION_") and last == "main"
        assert "??" not in callers
    assert len({trace[-1] for trace in traces}) == 1, "main's stack pointer is always the same"
