"""The ladder and the breakdown, on builds that an expert would improve."""

import json

import gin
import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy
from tests.support import require
from tests.watching import kit

_PRINTING = """
#include <stdio.h>
char line[64];
__attribute__((noinline)) int describe(int n) { return snprintf(line, sizeof line, "%d!", n); }
int main(void) { return describe(1234) != 5; }
"""
MAKEFILE = """\
CC = arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -Os -ffunction-sections -fdata-sections
LDFLAGS = -nostartfiles --specs=nano.specs --specs=nosys.specs -u _printf_float -Wl,--gc-sections
app.elf: main.o startup.o
\t$(CC) $^ -Tboard.ld $(LDFLAGS) -Wl,-Map,app.map -o $@
clean:
\trm -f *.o app.*
"""


def shrink(folder, monkeypatch, program, rounds=0, **settings):
    monkeypatch.chdir(folder)
    commands = {"build_command": "make", "clean_command": "make clean", "program": program}
    try:
        bindings = [f"Search.rounds={rounds}", "WarmStart.builtin=False"]
        api.shrink(None, "run", gin=bindings, workers=api.Workers(1), **commands, **settings)
    finally:
        gin.clear_config()
    return RunRecord.read(folder / "run")


@pytest.mark.parametrize("compiler", ["gcc", "clang-22 -fuse-ld=lld -Qunused-arguments"])
@pytest.mark.thorough(after=1)
def test_each_rung_is_a_real_build_and_the_policy_carries_those_named(
    tmp_path, monkeypatch, compiler
):
    folder = kit.hosted(
        tmp_path / "source", require(compiler.split()[0]), " ".join(compiler.split()[1:])
    )
    run = shrink(folder, monkeypatch, "app", rounds=2, rungs=["unwind-tables", "lto"])
    own, *rows = run.facts.switches
    assert own.size == kit.size(folder / "app")
    assert [row.name for row in rows if row.is_taken][:2] == ["unwind-tables", "lto"]
    assert [row.is_taken for row in rows if row.name == "no-pie"] == [False]
    flags = " ".join(compiler.split()[1:])
    for row in rows:
        flags += f" {row.flags}"
        kit.shell(folder, f"make clean && make CFLAGS='-Os {flags}'")
        assert kit.size(folder / "app") == row.size

    best = run.best.sizes.policy_linked_size
    assert best <= min(row.size for row in rows if row.is_taken)
    assert sum(gain for _, gain, _ in run.facts.levers) == own.size - best
    again = api.evaluate(folder / "run/corpus", folder / "run/best_policy", workers=api.Workers(1))
    assert (again.failed, again.sizes) == (0, run.best.sizes)
    if not Policy.load(folder / "run/best_policy").is_hosted:
        api.export(folder / "run/best_policy", tmp_path / "flags", format="flags")
        kit.shell(
            folder, f"make clean && make main.o one.o two.o CC='{compiler} @../flags/compile.flags'"
        )
        kit.shell(folder, f"make CC='{compiler} @../flags/link.flags'")
        assert kit.size(folder / "app") == best

    unasked = shrink(folder, monkeypatch, "app")
    assert (
        not unasked.best.failed
        and "-flto" not in Policy.load("run/best_policy").config.extra.compile
    )


@pytest.mark.thorough
def test_a_firmwares_c_library_is_laid_to_the_function_that_uses_it(tmp_path, monkeypatch):
    require("qemu-system-arm")
    folder = kit.firmware(tmp_path / "source")
    (folder / "main.c").write_text(_PRINTING)
    (folder / "Makefile").write_text(MAKEFILE)
    check = f"{kit.QEMU} {{program}}"
    run = shrink(folder, monkeypatch, "app.elf", check_command=check)
    (program,) = run.best.programs.values()
    parts = {part.name: part for part in program.parts}
    assert sum(p.size for p in program.parts if not p.within) == kit.size(folder / "app.elf")
    assert 0 <= parts["the rest"].size < 500 and parts["libc_nano.a"].size > 5000
    sizes = kit.shell(folder, "arm-none-eabi-nm -S -td main.o").stdout.splitlines()
    assert parts["main.c"].size == sum(int(line.split()[1]) for line in sizes if " T " in line)
    rows = {row.name: row for row in run.facts.switches}
    assert rows["float-printf"].size < rows["yours"].size / 2 and not rows["float-printf"].is_taken
    assert "gives up floats in printf" in (folder / "run/report.html").read_text()

    run = shrink(folder, monkeypatch, "app.elf", check_command=check, rungs=["float-printf"])
    (program,) = run.best.programs.values()
    remarks = {part.remark for part in program.parts if "vfprintf" in part.name}
    assert remarks in ({"describe uses snprintf"}, {"describe uses sniprintf"})
    with pytest.raises(UserError, match="leaves out -u _printf_float"):
        api.export("run/best_policy", tmp_path / "flags", format="flags")


def test_a_rung_that_fails_the_check_is_no_advice_and_no_start(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "source")
    check = "sh -c 'readelf -h $0 | grep -q DYN' {program}"
    with pytest.raises(UserError, match=r"With -fno-pie -no-pie, the check of corpus fails"):
        shrink(folder, monkeypatch, "app", check_command=check, rungs=["no-pie"])
    rows = json.loads((folder / "run/run.json").read_text())["switches"]
    assert rows[1][:2] == ["no-pie", None]


def test_unknown_rungs_are_refused_at_once(tmp_path):
    with pytest.raises(UserError, match=r"--rungs is \['ltoo'\].* lto, "):
        api.shrink(None, tmp_path, build_command="false", program="app", rungs=["ltoo"])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cc -c a.c", "cc -c a.c -fno-pie"),
        ("cc -c a.cc", "cc -c a.cc -fno-pie -fno-rtti"),
        ("cc -fPIC -c a.c", "cc -fPIC -c a.c"),
        ("cc -u x -u y a.o", "cc -u y a.o -fno-pie -no-pie -Wl,-z,now"),
        ("cc -r a.o", "cc -r a.o"),
        ("ld.lld a.o", "ld.lld a.o -z now"),
    ],
)
def test_each_command_gets_the_flags_that_are_for_it(command, expected):
    flags = ExtraFlags(("-fno-pie",), ("-fno-rtti",), ("-no-pie", "-Wl,-z,now"), ("-u x",))
    argv = command.split()
    sources = [word for word in argv if word.endswith((".c", ".cc"))]
    links = {"-c", "-r"}.isdisjoint(argv)
    assert flags.added_to(argv, sources, links, argv[0] == "ld.lld") == expected.split()
