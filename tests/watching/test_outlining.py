"""The outliner as a lever, and the rung that rebuilds the C library, through the user's build."""

import re
import shutil
from pathlib import Path

import pytest

from mlcompopt import api
from mlcompopt.toolchains.policy import Policy
from tests.support import require
from tests.watching import kit
from tests.watching.test_ladder import MAKEFILE
from tests.watching.test_shrink import shrink, write_check

_ONLY = "--gin_bindings=Search.levers=['outlining']", "--gin_bindings=WarmStart.builtin=False"
_PRINTING = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
const char *volatile given = "1.25e2";
int main(void) {
  char *line = malloc(32);
  snprintf(line, 32, "%.1f", strtod(given, NULL));
  return strcmp(line, "125.0") != 0;
}
"""


def repetitive(folder, flags):
    """A firmware whose functions share statements, within each file and across them."""
    require("qemu-system-arm")
    kit.firmware(folder, flags)
    for name in ("one", "two"):
        text = (
            (folder / f"{name}.c").read_text().replace("unsigned " + name, "CALL unsigned " + name)
        )
        ending = "v[1] += v[2] ^ v[3] >> 3; v[4] -= v[5] * v[6]; note(v[7] + 9); return s;"
        text = "#define CALL __attribute__((noinline))\n" + text.replace("return s;", ending)
        (folder / f"{name}.c").write_text(text)
    kit.shell(folder, "make")
    return write_check(folder, kit.QEMU, "app.bin")


def code_of(folder, function):
    listing = kit.shell(folder, "arm-none-eabi-objdump -d app.elf").stdout
    return re.search(rf"<{function}\b.*>:\n(.+\n)+", listing)[0]


@pytest.mark.parametrize("flags", ["", "-flto"])
@pytest.mark.thorough(after=1)
def test_repeated_code_is_shared_and_exempt_code_is_spared(tmp_path, flags):
    check = repetitive(tmp_path, flags)
    before = kit.size(tmp_path / "app.elf")
    said = shrink(tmp_path, "--program=app.bin", check, "--exempt_functions=two3", *_ONLY, rounds=2)
    outlining = Policy.load(tmp_path / "run/best_policy").config.outlining
    assert {"two3", "reset"} <= {*outlining.kept} and bool(outlining.shared) == (not flags)

    api.export(tmp_path / "run/best_policy", tmp_path, format="make")
    assert kit.shell(tmp_path, "make -f Makefile -f mlcompopt.mk").stderr == ""
    kit.shell(tmp_path, "sh test.sh app.bin")
    assert f"gives {kit.size(tmp_path / 'app.elf'):,} bytes" in said
    assert kit.size(tmp_path / "app.elf") < 0.95 * before
    assert "OUTLINED" in code_of(tmp_path, "two2") and "OUTLINED" not in code_of(tmp_path, "two3")


def test_a_limit_on_speed_keeps_hot_code_out(tmp_path):
    repetitive(tmp_path, "-flto")
    main = (tmp_path / "main.c").read_text()
    hot = "for (int i = 0; i < 3000; ++i) one1(v, 0);\n  return total & 0;"
    (tmp_path / "main.c").write_text(main.replace("return total >> 8 & 63;", hot))
    limit = f"--workload_command={kit.QEMU} {{program}}", "--max_slowdown=0.005"
    shrink(tmp_path, "--program=app.bin", *limit, *_ONLY, rounds=3)
    hot = Policy.load(tmp_path / "run/best_policy").config.outlining.hot
    assert "one1" in hot and "two2" not in hot


@pytest.fixture(scope="module")
def newlib(tmp_path_factory):
    require("arm-none-eabi-gcc")
    archives = sorted(Path("/usr/src/newlib").glob("newlib-*.tar.xz"))
    archives or require("newlib-source")
    folder = tmp_path_factory.mktemp("newlib")
    wanted = "'*/newlib/libc' '*/newlib/libm' '*/newlib/configure.host'"
    kit.shell(folder, f"tar xf {archives[0]} --wildcards {wanted}")
    return folder


@pytest.fixture
def printing(tmp_path):
    require("qemu-system-arm")
    folder = kit.firmware(tmp_path / "source")
    (folder / "main.c").write_text(_PRINTING)
    (folder / "Makefile").write_text(MAKEFILE.replace("-Os", "-Os -flto"))
    return folder


def test_the_library_is_rebuilt_into_the_policy_which_then_needs_no_source(printing, newlib):
    flags = "--rungs=library", f"--library_source={newlib}", *_ONLY
    check = f"--check_command={kit.QEMU} {{program}}", "--gin_bindings=Search.switches=False"
    said = shrink(printing, "--program=app.elf", *flags, *check, rounds=0)
    before, config = (
        kit.size(printing / "app.elf"),
        Policy.load(printing / "run/best_policy").config,
    )
    names = {member.name for member in config.extra.library}
    assert {"strtod", "nano_mallocr"} <= names and names.isdisjoint({"memcpy", "memset"})
    assert "mlcompopt-newlib-strtod.i" in config.units
    assert not any(str(newlib).encode() in member.text() for member in config.extra.library)

    api.export(printing / "run/best_policy", printing / "size", format="flags")
    compiler = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -Os -flto -ffunction-sections"
    build = f"make -B CC='{compiler} -fdata-sections @size/link.flags'"
    assert "mlcompopt" not in kit.shell(printing, f"{build} && {kit.QEMU} app.elf").stderr
    assert f"gives {kit.size(printing / 'app.elf'):,} bytes" in said
    assert kit.size(printing / "app.elf") < 0.8 * before


def test_another_source_is_refused_and_without_one_the_ladder_says_what_to_do(printing, newlib):
    (printing / "main.c").write_text("#include <stdlib.h>\nint main(int n) { return atoi(0) + n; }")
    (printing / "Makefile").write_text(MAKEFILE.replace("-u _printf_float", ""))
    said = shrink(printing, "--program=app.elf", rounds=0)
    assert "libc_nano.a was built at -O2 and without sections: it needs --library_source" in said

    other = shutil.copytree(newlib, printing.with_name("other"))
    (source,) = other.glob("*/newlib/libc/stdlib/atoi.c")
    source.write_text(source.read_text().replace("NULL, 10", "NULL, 0"))
    flags = "--rungs=library", f"--library_source={other}"
    said = shrink(printing, "--program=app.elf", *flags, check=False)
    assert "is not the source of this toolchain's libc_nano.a" in said and "lib_a-atoi.o" in said
