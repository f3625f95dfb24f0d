import os
import random
import subprocess

import pytest

from mlcompopt.toolchains.llvm.bitcode import is_c


def bitcode_of(toolchain, source, *flags):
    source.write_text("int f(int x) { return x + 1; }\n")
    output = source.with_name("module.bc")
    argv = [*toolchain.driver, "-c", "-emit-llvm", *flags, source.name, "-o", output]
    subprocess.run(argv, cwd=source.parent, check=True)
    return output


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("a.c", [], True),
        ("a b é.i", ["-g"], True),
        ("a.c", ["-flto=thin"], True),
        ("a.c", ["-target", "thumbv7m-none-eabi"], True),
        ("a.c", ["-target", "x86_64-apple-macos"], True),
        ("a.c.cc", [], False),
        ("a.C", [], False),
    ],
)
def test_tells_c_by_the_name_of_the_source(toolchain, tmp_path, name, flags, expected):
    assert is_c(bitcode_of(toolchain, tmp_path / name, *flags)) == expected


def test_damage_never_raises(wheel, tmp_path):
    path = bitcode_of(wheel, tmp_path / "a.c")
    whole, rng = path.read_bytes(), random.Random(0)
    answers = set()
    for _ in range(300):
        at = rng.choice([rng.randrange(48), len(whole) - rng.randrange(300)])
        path.write_bytes(whole[:at] + rng.randbytes(4) + rng.choice([b"", whole[at + 4 :]]))
        answers.add(is_c(path))
    assert answers == {True, False}


def test_opens_only_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not any(map(is_c, [tmp_path / "pipe", tmp_path / "missing", tmp_path]))
