import subprocess

import pytest

from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.functions import functions_of
from mlcompopt.toolchains.llvm.estimate import linked_size
from mlcompopt.toolchains.process import ToolError
from tests import programs
from tests.support import require

TARGETS = [
    "x86_64-linux-gnu",
    "i386-linux-gnu",
    "thumbv7m-none-eabi",
    "aarch64-linux-gnu",
    "powerpc-linux-gnu",
    "powerpc64-linux-gnu",
    "riscv32-unknown-elf",
]


def build(toolchain, path, source, *flags):
    argv = [*toolchain.driver, "-Oz", "-c", *flags, "-x", "c++", "-", "-o", path]
    subprocess.run(argv, input=source.encode(), check=True)
    return path


@pytest.mark.parametrize("target", TARGETS)
def test_size_is_llvm_size_text(wheel, tmp_path, target):
    source = programs.source(1) + 'int data = 1, zeros[9]; const char* text() { return "abc"; }'
    path = build(wheel, tmp_path / "a.o", source, "-target", target, "-g")
    table = subprocess.check_output([require("llvm-size"), "--format=berkeley", path], text=True)
    assert object_size(path.read_bytes()) == int(table.splitlines()[1].split()[0])


@pytest.mark.parametrize("target", TARGETS)
def test_functions_account_for_nearly_all_bytes(wheel, tmp_path, target):
    flags = "-target", target, "-ffunction-sections"
    data = build(wheel, tmp_path / "a.o", programs.source(1), *flags).read_bytes()
    sizes = functions_of(data)
    assert {entry.mergeable for name, entry in sizes.items() if "f1_" in name} == {False}
    assert {entry.mergeable for name, entry in sizes.items() if "grow" in name} == {True}
    if target != "powerpc64-linux-gnu":  # Its symbols name descriptors, not code.
        assert 0 <= object_size(data) - sum(entry.size for entry in sizes.values()) <= 64


def test_more_sections_than_the_header_can_count(wheel, tmp_path):
    count = 66_000
    lines = (
        f'.section .text.f{n},"ax"\n.type f{n},%function\nf{n}: .byte 0\n.size f{n},1\n'
        for n in range(count)
    )
    argv = [*wheel.driver, "-c", "-x", "assembler", "-", "-o", tmp_path / "a.o"]
    subprocess.run(argv, input="".join(lines).encode(), check=True)
    data = (tmp_path / "a.o").read_bytes()
    assert object_size(data) == len(functions_of(data)) == count


def test_other_files_are_refused(wheel, tmp_path):
    data = build(wheel, tmp_path / "a.o", "int f() { return 1; }").read_bytes()
    with pytest.raises(ToolError, match="cut short"):
        object_size(data[:100])
    with pytest.raises(ToolError, match="not an ELF"):
        object_size(b"BC\xc0\xde")


def test_a_link_keeps_one_copy_of_a_template(wheel, tmp_path):
    paths = [tmp_path / f"a b'{n}.o" for n in range(2)]
    body = 'template <int N> [[gnu::noinline]] void big() { asm(".space 4000"); }'
    paths = [
        build(wheel, path, f"{body} void f{n}() {{ big<1>(); }}") for n, path in enumerate(paths)
    ]
    assert all(object_size(path.read_bytes()) > 4000 for path in paths)
    assert 4000 < linked_size(paths, tmp_path) < 4400
