"""Calls and frames as read from linked files, against what the compilers and objdump say."""

import re
import subprocess

import pytest

from mlcompopt.toolchains.binary.graph import call_graph
from mlcompopt.toolchains.binary.linkage import dynamic_symbols
from mlcompopt.toolchains.elf import Elf
from tests.support import require

_SIZES = (0, 24, 200, 520, 3000, 9000, 70000)
_SOURCE = """
#define KEPT __attribute__((noinline, used))
volatile int noise;
int (*volatile pointer)(int);
KEPT int leaf(volatile char *text) { return *text + noise; }
KEPT static int near(int x) { return x * noise; }
KEPT static int hop(int x) { return near(x + noise); }
KEPT static int pointed(int x) { return x + noise; }
KEPT int take(void) { pointer = pointed; return 0; }
KEPT int indirect(int x) { return pointer(x) + hop(x); }
""" + "".join(
    f"KEPT int frame{n}(int x) {{ char t[{n + 1}]; return x ? leaf(t + frame{n}(x)) : 0; }}\n"
    for n in _SIZES
)
_BUILDS = {
    "x86-64": ["clang-22", "-Oz"],
    "x86-64 probed": ["clang-22", "-Oz", "-fstack-clash-protection"],
    "x86": ["clang-22", "-Oz", "-m32", "-fno-pic"],
    "aarch64": ["clang-22", "-Oz", "--target=aarch64-none-elf"],
    "thumb": ["clang-22", "-Oz", "--target=thumbv7em-none-eabi"],
    "thumb-1": ["clang-22", "-Oz", "--target=thumbv6m-none-eabi"],
    "arm": ["clang-22", "-Os", "--target=armv7a-none-eabi"],
    "riscv32": ["clang-22", "-Oz", "--target=riscv32-none-elf", "-march=rv32imac"],
    "riscv64": ["clang-22", "-Oz", "--target=riscv64-none-elf", "-mcmodel=medany", "-mno-relax"],
    "gcc x86-64": ["gcc", "-Os", "-fno-pie"],
    "gcc thumb": ["arm-none-eabi-gcc", "-Os", "-mcpu=cortex-m4"],
    "gcc thumb-1": ["arm-none-eabi-gcc", "-Os", "-mcpu=cortex-m0"],
}


def graph_of(path):
    elf = Elf(path.read_bytes())
    return call_graph(elf, elf.symbols(), dynamic_symbols(elf))


@pytest.mark.parametrize("build", _BUILDS)
def test_calls_and_frames_are_read_for_each_machine(tmp_path, build):
    compiler, *flags = _BUILDS[build]
    flags += ["-fuse-ld=lld", "-mno-outline"] * ("clang" in compiler)
    (tmp_path / "a.c").write_text(_SOURCE)
    argv = [require(compiler), *flags, "-w", "-nostdlib", "-static"]
    subprocess.run([*argv, "-fstack-usage", "-c", "a.c"], cwd=tmp_path, check=True)
    subprocess.run([*argv, "-Wl,-e,take", "a.o"], cwd=tmp_path, check=True)
    nodes = graph_of(tmp_path / "a.out")
    named = {node.names[0]: node for node in nodes}

    def targets(name):
        found = named[name].calls | named[name].jumps
        return {nodes[each].names[0] if each >= 0 else "*" for each in found}

    assert targets("hop") == {"near"} and targets("near") == targets("leaf") == set()
    assert targets("indirect") == {"*", "hop"}
    assert {name for name, node in named.items() if node.address_taken} == {"pointed"}
    stated = dict(re.findall(r"(\w+)\t(\d+)\t", (tmp_path / "a.su").read_text()))
    for name in (f"frame{size}" for size in _SIZES):
        assert targets(name) == {"leaf", name}
        # Compilers differ on whether the return address and arguments count.
        assert abs(named[name].frame - int(stated[name])) <= 32, name


@pytest.mark.parametrize(
    "argv",
    [
        ["gcc"],
        ["gcc", "-fno-plt"],
        ["gcc", "-fcf-protection", "-Wl,-z,ibtplt"],
        ["arm-none-eabi-gcc", "-marm"],
        *(
            ["clang-22", "-fuse-ld=lld", f"--target={machine}-linux-gnu"]
            for machine in ("x86_64", "aarch64", "armv7a", "riscv64")
        ),
    ],
    ids=" ".join,
)
def test_calls_through_the_plt_are_named(tmp_path, argv):
    (tmp_path / "a.c").write_text(
        "int a(void), b(void), c(void); int f(void) { return a() + c(); }"
        "int g(void) { return b(); }"
    )
    flags = [*argv[1:], "-Os", "-fPIC", "-shared", "-nostdlib", "a.c"]
    subprocess.run([require(argv[0]), *flags], cwd=tmp_path, check=True)
    nodes = graph_of(tmp_path / "a.out")
    used = {n.names[0]: {nodes[t].names[0] for t in n.uses} for n in nodes if n.section}
    assert used == {"f": {"a", "c"}, "g": {"b"}}


@pytest.mark.parametrize("firmware", [False, True])
def test_a_real_programs_calls_are_those_of_its_disassembly(built, firmware):
    app = built("full", firmware).app
    listing = subprocess.check_output([require("llvm-objdump-22"), "-d", app], text=True)
    nodes, expected = graph_of(app), set()
    starts = {node.start for node in nodes if node.section}
    for line in listing.splitlines():
        if head := re.fullmatch(r"([0-9a-f]+) <.*>:", line):
            caller = int(head[1], 16)
        elif branch := re.search(r"\t(?:callq|j\w+|b[\w.]*)\t0x([0-9a-f]+)", line):
            expected.add((caller, int(branch[1], 16)))
    expected = {(a, b) for a, b in expected if a != b and {a, b} <= starts}
    found = {(n.start, nodes[t].start) for n in nodes for t in n.calls | n.jumps if t >= 0}
    assert {(a, b) for a, b in found if a != b and {a, b} <= starts} == expected
    assert len(expected) > 15
