import struct
import sys

import psutil
import pytest

from mlcompopt.toolchains.llvm.channel import advised_compile
from mlcompopt.toolchains.llvm.inliner import Inliner
from mlcompopt.toolchains.process import ToolError
from tests import programs


def ask(toolchain, folder, *arguments, answer=False):
    """Compiles, and returns the observations of each module."""
    modules = []

    def advisor(_):
        modules.append([])
        return lambda raw: modules[-1].append(raw) or answer

    advised_compile([*toolchain.driver, *arguments], [Inliner(advisor)], folder)
    return modules


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.cpp").write_text(programs.source(1))
    (tmp_path / "b.cpp").write_text(programs.source(2))
    return tmp_path


def test_answers_change_the_object(toolchain, folder):
    (folder / "a.cpp").write_text(
        "inline int push(int x) { return x; } int f() { return push(1); }"
    )
    ask(toolchain, folder, "-Oz", "-c", "a.cpp", "-o", "never.o")
    ask(toolchain, folder, "-Oz", "-c", "a.cpp", "-o", "always.o", answer=True)
    assert b"4push" in (folder / "never.o").read_bytes()
    assert b"4push" not in (folder / "always.o").read_bytes()


def test_two_sources_send_two_headers(toolchain, folder):
    first, second = ask(toolchain, folder, "-Oz", "-c", "a.cpp", "b.cpp")
    assert [first] == ask(toolchain, folder, "-Oz", "-c", "a.cpp")
    assert second


@pytest.mark.parametrize("flag", ["-O0", "-E"])
def test_a_compile_that_never_connects(toolchain, folder, flag):
    assert ask(toolchain, folder, flag, "-c", "a.cpp") == []


def test_a_front_end_error_is_quoted(wheel, folder):
    (folder / "a.cpp").write_text("int f() { return missing; }")
    with pytest.raises(ToolError, match="undeclared identifier 'missing'"):
        ask(wheel, folder, "-Oz", "-c", "a.cpp")


def test_a_failed_advisor_leaves_no_clang_and_no_fifo(wheel, folder):
    before = set(psutil.Process().children())
    with pytest.raises(ZeroDivisionError):
        advised_compile(
            [*wheel.driver, "-Oz", "-c", "a.cpp"], [Inliner(lambda _: lambda _: 1 / 0)], folder
        )
    assert set(psutil.Process().children()) <= before
    assert not list(folder.glob("channel*"))


_DRIBBLER = r"""
import json, struct, sys
base = sys.argv[-1].partition("=")[2]
replies, out = open(base + ".in", "rb"), open(base + ".out", "wb", buffering=0)
features = [dict(name="pair", type="float", shape=[2]), dict(name="x", type="int64_t", shape=[1])]
stream = json.dumps(dict(features=features)).encode() + b'\n{"context":""}\n'
stream += b'{"observation":0}\n' + b"\n" * 8 + struct.pack("q", -246) + b"\n"
for byte in stream:
    out.write(bytes([byte]))
sys.exit(struct.unpack("q", replies.read(8)) != (1,))
"""


def test_tensors_are_read_by_length_however_they_arrive(tmp_path):
    seen = []

    def advisor(header):
        return lambda raw: not seen.append(struct.unpack_from("q", raw, header.offsets["x"]))

    advised_compile([sys.executable, "-c", _DRIBBLER], [Inliner(advisor)], tmp_path)
    assert seen == [(-246,)]  # Its low byte is a newline.
