"""The figure for an image is its flash, whether its build was watched or its link is replayed."""

import re

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.measure.trial import Trial
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.relaxation import other_fault
from tests.measuring import builds_of, measuring
from tests.support import require
from tests.watching import kit

CLANG = "clang-22 --target=thumbv7em-none-eabi -Os -ffreestanding"


@pytest.fixture(params=["watched", "database"])
def measure(request, tmp_path, monkeypatch):
    """Builds an image with some padding in its code. Returns its build, and its folder."""
    folder = tmp_path / "p"

    def measure(flash="256K", sections="", padding=0, options=()):
        kit.firmware(folder, flash=flash, sections=sections)
        with (folder / "one.c").open("a") as file:
            file.write(f'__asm__(".section .vectors,\\"a\\"; .fill {padding + 4}, 1, 7; .text");\n')
        if request.param == "watched":
            corpus = kit.watch(folder, monkeypatch, "app.bin")
        else:
            corpus = from_database()
        toolchain, config = toolchain_for([corpus], None), Configuration(Kind.NO_LTO, options)
        config = config._replace(gcc=toolchain.empty_policy(Kind.NO_LTO).config.gcc)
        with measuring(corpus, toolchain, tmp_path) as measure:
            (result,) = measure([Trial(corpus.path, Policy((), (), config=config))])
        assert not result.failures
        return result.build

    def from_database():
        require("clang-22")
        names = ("startup", "main", "one", "two")
        entries = [
            f'{{"directory": "{folder}", "file": "{n}.c", "command": "{CLANG} -c {n}.c -o {n}.o"}}'
            for n in names
        ]
        (folder / "compile_commands.json").write_text(f"[{','.join(entries)}]")
        kit.shell(folder, f"{CLANG} -c startup.c main.c one.c two.c")
        link = f"{CLANG} -fuse-ld=lld -nostdlib -Tboard.ld startup.o main.o one.o two.o -o app"
        return open_corpus(api.extract(folder, tmp_path / "corpus", link_command=link))

    return measure


def flash(build):
    return next(each for each in build.usage if each.name == "FLASH")


@pytest.mark.thorough(after=1)
def test_padding_counts_in_the_size_and_not_in_the_steering(measure):
    aligned = ".table : ALIGN(512) { LONG(1) } > FLASH"
    room = -flash(measure()).used % 512
    before, after = (
        measure(sections=aligned, padding=room),
        measure(sections=aligned, padding=room + 28),
    )
    assert (after.size - after.padding) - (before.size - before.padding) == 28
    assert after.size - before.size == flash(after).used - flash(before).used == 512


@pytest.mark.thorough(after=1)
def test_a_fill_is_not_counted_even_where_the_image_overflows(measure):
    fill = ".fill : { FILL(0xffffffff); LONG(1); . = ORIGIN(FLASH) + LENGTH(FLASH) - 4; LONG(2) }"
    bare, filled = measure(), measure("8K", f"{fill} > FLASH")
    assert filled.size - bare.size == flash(filled).used - flash(bare).used == 8
    assert flash(filled).capacity == 8192
    assert measure(flash(bare).used - 40, f"{fill} > FLASH").overflow == {"FLASH": 48}


@pytest.mark.thorough(after=1)
def test_the_linker_says_what_overflows(measure):
    used = flash(measure()).used
    assert measure(used - 12).overflow == {"FLASH": 12}
    limit = f'ASSERT(LOADADDR(.data) + SIZEOF(.data) < {used - 12}, "no room")'
    assert measure(sections=limit).overflow == {'ASSERT "no room"': 1}


@pytest.mark.parametrize("length", ["DEFINED(limit) ? limit : 1024", "1 << 10"])
def test_a_region_may_be_included_and_have_any_expression(tmp_path, monkeypatch, length):
    folder = kit.firmware(tmp_path / "p")
    kit.shell(folder, "make")
    used, script = (folder / "app.bin").stat().st_size, (folder / "board.ld").read_text()
    (folder / "board.ld").write_text(re.sub(r"FLASH \(rx\).*", "INCLUDE flash.ld", script))
    (folder / "flash.ld").write_text(f"FLASH (rx) : ORIGIN = 0, LENGTH = {length}\n")
    with builds_of(kit.watch(folder, monkeypatch, "app.bin"), None) as (build,):
        assert build.overflow == {"FLASH": used - 1024}


def test_a_region_of_the_toolchains_own_script(tmp_path, monkeypatch):
    (folder := tmp_path / "p").mkdir()
    (folder / "a.c").write_text(
        "const __flash char table[8200] = {1}; int main(int n) { return table[n]; }"
    )
    build = f"{require('avr-gcc')} -Os -mmcu=attiny85 a.c -o app"
    assert "will not fit" in kit.shell(folder, build, check=False).stderr
    with builds_of(kit.watch(folder, monkeypatch, "app", build, "true"), None) as (replayed,):
        assert replayed.overflow == {"text": replayed.size - 8192}


def test_regions_are_what_gnu_ld_prints(tmp_path, monkeypatch):
    folder = kit.firmware(tmp_path / "p", sections=".table : ALIGN(64) { LONG(1) } > FLASH")
    (folder / "one.c").write_text((folder / "one.c").read_text().replace("s = seed", "s = seed++"))
    corpus = kit.watch(folder, monkeypatch, "app.bin")
    said = kit.shell(folder, "make clean && make LDFLAGS=-Wl,--print-memory-usage").stdout
    with measuring(corpus, toolchain_for([corpus], None), tmp_path) as measure:
        usage = measure([Trial(corpus.path)])[0].build.usage
    printed = re.findall(r"(\w+): +(\d+) B", said)
    assert [(each.name, str(each.used)) for each in usage] == printed and len(printed) == 2


def test_a_policy_may_not_break_an_assert(tmp_path, monkeypatch):
    folder = kit.firmware(tmp_path / "p")
    kit.shell(folder, "make")
    exact = f'ASSERT(LOADADDR(.data) + SIZEOF(.data) == {kit.size(folder / "app.elf")}, "moved")'
    kit.write_script(folder, sections=exact)
    corpus = kit.watch(folder, monkeypatch, "app.bin")
    policy = kit.gcc_policy(corpus, exempt_files=("startup.c",))
    with pytest.raises(UserError, match='fails the linker script\'s ASSERT "moved"'):
        api.evaluate(corpus.path, policy, must_build=True, workers=api.Workers(1))


@pytest.mark.parametrize(
    ("line", "is_fault"),
    [
        ("(/lib/libc_nano.a)lib_a-ferror.o", False),
        ("drivers/error.o", False),
        ("ld: failed_boot.o: in function `error':", False),
        ("ld: error: app.elf uses VFP register arguments", True),
        ("ld: final link failed: bad value", True),
        ("a.o:(.text+0x4): dangerous relocation: unsupported", True),
    ],
)
def test_a_name_in_the_output_of_a_link_that_overflows_is_no_fault(line, is_fault):
    output = f"{line}\nld: region `FLASH' overflowed by 349 bytes"
    assert other_fault(output, []) == (line if is_fault else None)
