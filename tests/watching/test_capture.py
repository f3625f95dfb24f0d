"""Builds of many shapes are watched, and a replay under a policy gives the build's own bytes."""

import json
import re

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.toolchains.elf import loaded_bytes
from mlcompopt.toolchains.policy import Policy
from tests.measuring import builds_of
from tests.support import require
from tests.watching import kit

ARM = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -Os -ffreestanding"
CHOICES = {
    "answers": {"one_mix0": False, "two_mix1": False, "note": True},
    "file_options": {"two.c": ("-fno-ivopts",)},
}


@pytest.fixture
def agree(monkeypatch):
    """Watches a build, and compares a replay under a policy with that build under the policy."""

    def agree(folder, program="app", build="make", clean="make clean", replays=True):
        corpus = kit.watch(folder, monkeypatch, program, build, clean)
        assert (not corpus.program.obstacle) == replays, corpus.program.obstacle
        choices = CHOICES if replays else {"exempt_files": ("startup.c",)}  # `run` verifies these.
        plain, policy = (
            (folder / program).read_bytes(),
            kit.gcc_policy(corpus, is_verified=True, **choices),
        )
        dates = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        with builds_of(corpus, Policy.load(policy)) as (replay,):
            replayed = replay.image.path.read_bytes()
        assert not replays or dates == {p: p.stat().st_mtime_ns for p in folder.rglob("*")}
        kit.shell(folder, clean)
        kit.run_under(policy, folder, "sh", "-c", build)
        real = (folder / program).read_bytes()
        essence = loaded_bytes if real.startswith(b"\x7fELF") else bytes
        assert essence(replayed) == essence(real) != essence(plain)
        return corpus.program

    return agree


def script(folder, *lines):
    (folder / "build.sh").write_text("\n".join(["set -e", *lines, ""]))
    return {"build": "sh build.sh", "clean": "rm -f app app.bin"}


def objects(*names):
    return [f"{ARM} -c {name}.c" for name in names or ("startup", "main", "one", "two")]


@pytest.mark.parametrize("flags", ["-MMD", "-flto -fuse-ld=gold -g -pipe -MMD"])
@pytest.mark.thorough(after=1)
def test_a_compiler_that_is_named_by_its_absolute_path(tmp_path, agree, flags):
    build = agree(kit.hosted(tmp_path / "a b", require("gcc"), flags))
    assert [step.is_independent for step in build.steps] == [True, True, True, False]
    # The answers leave no trace in the dependencies.
    assert (tmp_path / "a b/one.d").read_text().split() == ["one.o:", "one.c"]


def test_include_folders_prefix_maps_a_piped_source_and_one_that_is_compiled_twice(tmp_path, agree):
    folder = kit.hosted(tmp_path / "p")
    (folder / "empty").mkdir()
    (folder / "name.c").write_text("const char *NAME(void) { return __FILE__; }\n")
    gcc = f"gcc -Os -Werror -Wmissing-include-dirs -Iempty -fmacro-prefix-map={folder}=TOP"
    commands = script(
        folder,
        f"{gcc} -c main.c one.c two.c",
        *(f"{gcc} -DNAME={name} -c {folder}/name.c -o {name}.o" for name in ("first", "second")),
        f"echo 'int version = 7;' | {gcc} -xc -c - -o version.o",
        "gcc main.o one.o two.o first.o second.o version.o -o app",
    )
    assert {"name.c", "name.c~2"} < {step.module for step in agree(folder, **commands).steps}
    assert b"TOP/name.c" in (folder / "app").read_bytes()


def test_a_library_that_cleaning_leaves_and_a_limit_that_a_later_rule_checks(tmp_path, agree):
    folder = kit.hosted(tmp_path / "p")
    (folder / "Makefile").write_text(
        "CFLAGS = -Os\nall: app\n\ttest `size app | awk 'END { print $$1 }'` -lt 99999\n"
        "app: main.o one.o libtwo.a\n\t$(CC) $^ -o $@\nlibtwo.a: two.o\n\tar rcs $@ $^\n"
        "clean:\n\trm -f app main.o one.o\n"
    )
    assert "two.c" in {step.module for step in agree(folder).steps}


def test_a_warm_ccache_in_a_cleared_environment(tmp_path, agree):
    ccache = f"env -i PATH=/usr/bin:/bin CCACHE_DIR={tmp_path}/cache {require('ccache')} gcc"
    folder = kit.hosted(tmp_path / "p", ccache)
    kit.shell(folder, "make")
    plain = (folder / "app").read_bytes()
    agree(folder)
    kit.shell(folder, "make clean && make")
    assert (folder / "app").read_bytes() == plain


def test_one_command_that_compiles_and_links(tmp_path, agree):
    folder = kit.hosted(tmp_path / "p")
    build = agree(folder, **script(folder, "gcc -Os -s main.c one.c two.c -o app"))
    assert [step.module for step in build.steps] == ["main.c", "one.c", "two.c", ""]


def test_a_two_pass_link_whose_table_comes_through_a_pipe(tmp_path, agree):
    folder = kit.firmware(tmp_path / "p")
    link = f"{ARM} -nostdlib -Tboard.ld startup.o main.o one.o two.o"
    table = """awk '/ T two/ { print "const int at_" $3 " = 0x" $1 ";" }' > table.c"""
    commands = script(
        folder,
        *objects(),
        f"{link} -o first.elf",
        f"arm-none-eabi-nm first.elf | {table}",
        *objects("table"),
        f"{link} table.o -o app",
    )
    build = agree(folder, **commands)
    assert sum(step.links for step in build.steps) == 2


@pytest.mark.thorough
def test_a_checksum_that_objcopy_writes_after_the_link(tmp_path, agree):
    folder = kit.firmware(tmp_path / "p", sections=".sum : { LONG(0) } > FLASH")
    commands = script(
        folder,
        *objects(),
        f"{ARM} -nostdlib -Tboard.ld startup.o main.o one.o two.o -o app",
        "arm-none-eabi-objcopy -O binary -j .text app text.bin",
        "md5sum text.bin | head -c 4 > sum.bin",
        "arm-none-eabi-objcopy --update-section .sum=sum.bin app",
    )
    build = agree(folder, **commands)
    assert "--update-section" in build.steps[build.image[0]].argv


def test_kbuilds_thin_archives_and_direct_links(tmp_path, agree):
    folder = kit.firmware(tmp_path / "p")
    commands = script(
        folder,
        *objects(),
        "rm -f built-in.a; arm-none-eabi-ar cDPrsT built-in.a one.o two.o",
        "arm-none-eabi-ld -r -o image.o startup.o main.o --whole-archive built-in.a",
        "sh -c 'arm-none-eabi-ld -T board.ld image.o -o app; true'",
        "arm-none-eabi-objcopy -O binary app app.bin",
    )
    assert agree(folder, "app.bin", **commands).linked[1] == str(folder / "app")


@pytest.mark.thorough
def test_ninja_multi_config_with_unity_and_a_pre_link_command(tmp_path, agree):
    folder = kit.hosted(tmp_path / "p")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(p C)\n"
        "add_library(parts STATIC one.c two.c)\nadd_executable(app main.c)\n"
        "set_target_properties(parts PROPERTIES UNITY_BUILD ON)\n"
        "target_link_libraries(app parts)\n"
        "add_custom_command(TARGET app PRE_LINK COMMAND gcc -c ${CMAKE_SOURCE_DIR}/one.c -o x.o)\n"
    )
    require("ninja")
    configure = "-G 'Ninja Multi-Config' -DCMAKE_CONFIGURATION_TYPES=MinSizeRel"
    kit.shell(folder, f"{require('cmake')} -B build {configure} -DCMAKE_C_COMPILER=gcc")
    build = agree(folder, "build/MinSizeRel/app", "ninja -C build", "ninja -C build clean")
    sources = (source for step in build.steps for source in step.sources)
    assert sorted(source.rpartition("/")[2] for source in sources) == ["main.c", "unity_0_c.c"]


def test_secure_entries_keep_their_veneers(tmp_path, agree):
    folder = kit.firmware(tmp_path / "p")
    (folder / "entry.c").write_text(
        "int __attribute__((cmse_nonsecure_entry)) gate(int x) { return x + 1; }\n"
    )
    secure = ARM.replace("m4", "m33") + " -mcmse -nostdlib -Tboard.ld"
    link = "-Wl,--cmse-implib,--out-implib=gate.o,--section-start=.gnu.sgstubs=0x8000"
    sources = "startup.c main.c one.c two.c entry.c"
    build = agree(folder, **script(folder, f"{secure} {sources} {link} -lgcc -o app"))
    assert build.linked[1] == str(folder / "app")
    assert ".gnu.sgstubs" in [each[0] for each in loaded_bytes((folder / "app").read_bytes())]


@pytest.mark.thorough
def test_addresses_that_pass_through_the_script_make_trials_use_the_build(tmp_path, agree):
    folder = kit.firmware(tmp_path / "p")
    link = f"{ARM} -nostdlib -Tboard.ld startup.o main.o one.o two.o"
    commands = script(
        folder,
        *objects(),
        f"{link} -o first.elf",
        # The pipeline's reader starts first.
        "at=$({ until [ -e reading ]; do :; done; arm-none-eabi-nm first.elf; } |",
        """  awk 'BEGIN { printf "" > "reading" } / two4$/ { print $1 }')""",
        'echo "const int at = 0x$at;" > at.c',
        f"{link} at.c -o app",
    )
    assert "reads what `awk" in agree(folder, replays=False, **commands).obstacle


def test_a_step_with_a_path_written_into_it_never_touches_the_tree(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "p")
    (folder / "stamp.sh").write_text(f"cat app > app.bin; echo once >> {folder}/app.bin\n")
    commands = script(folder, "gcc -Os main.c one.c two.c -o app", "sh stamp.sh")
    build = kit.watch(folder, monkeypatch, "app.bin", **commands).program
    assert f"`sh stamp.sh` has the path {folder}/app.bin written into it" in build.obstacle
    assert (folder / "app.bin").read_bytes().count(b"once\n") == 1


@pytest.mark.parametrize(
    ("lines", "program", "message"),
    [
        (["gcc -c main.c", "gcc -c absent.c"], "app", r"failed in `gcc -c absent\.c`.*\n.*absent"),
        (["true"], "app", "built nothing"),
        (["gcc main.c one.c two.c -o app"], "other", "didn't make .*other. It linked app"),
        (["gcc main.c -o app || true"], "app", "The step `gcc main.c -o app` failed"),
        (
            ["gcc main.c one.c two.c -o app", "sh -c 'head -c $$ /dev/zero | cat app - > app.bin'"],
            "app.bin",
            "isn't repeatable: `sh -c head",
        ),
    ],
)  # fmt: skip
def test_a_build_that_is_of_no_use_gets_its_step_named(
    tmp_path, monkeypatch, lines, program, message
):
    folder = kit.hosted(tmp_path / "p")
    with pytest.raises(UserError, match=message):
        kit.watch(folder, monkeypatch, program, **script(folder, *lines))


def test_a_damaged_record_is_refused_by_name(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "p")
    corpus = kit.watch(folder, monkeypatch)
    assert api.check(corpus.path) == 3
    text = (record := corpus.path / "build.json").read_text()
    stored = json.loads(text)
    stored["steps"][0]["inputs"][0][0] = "/../../escape"
    record.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=re.escape('build.json: "steps[0].inputs[0]')):
        open_corpus(corpus.path)
    record.write_text(text)
    (corpus.path / ".files" / corpus.program.steps[0].inputs[0].digest).unlink()
    with pytest.raises(UserError, match=r"lost its copy of .*\.c"):
        open_corpus(corpus.path)


def test_odd_bytes_in_a_sources_name(tmp_path, agree):
    folder = kit.hosted(tmp_path / "p")
    (folder / "main.c").rename(folder / "m\udcff '$x*.c")
    agree(folder, **script(folder, "gcc -Os -c m*.c -o m.o", "gcc -Os m.o one.c two.c -o app"))


def test_a_clean_command_that_would_delete_the_results_is_refused(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "p")
    with pytest.raises(UserError, match="The clean command deletes"):
        kit.watch(folder, monkeypatch, clean="rm -r ../p.corpus")


_THROUGH_ASSEMBLY = """\
CFLAGS = -Os
app: main.o one.o two.o width.o
\t$(CC) $^ -o $@
%.s: %.c
\t$(CC) $(CFLAGS) -S $< -o $@
one.o: one.s
\t$(CC) -c $< -o $@
offsets.h: offsets.s
\tsed -n 's/.*->/#define WIDTH /p' $< > $@
width.o: width.S offsets.h
\t$(CC) -c $< -o $@
clean:
\trm -f *.o *.s *.h app
"""


def test_a_compile_that_stops_at_the_assembly_is_tuned_unless_it_makes_a_header(
    tmp_path, monkeypatch
):
    folder = kit.hosted(tmp_path / "source")
    (folder / "Makefile").write_text(_THROUGH_ASSEMBLY)
    (folder / "offsets.c").write_text('void offsets(void) { asm("#->%c0" : : "i"(sizeof 1L)); }')
    (folder / "width.S").write_text(
        '#include "offsets.h"\n.data\n.long WIDTH\n.section .note.GNU-stack,"",%progbits\n'
    )
    corpus = kit.watch(folder, monkeypatch)
    assert {module.name for module in corpus.modules} == {"main.c", "one.c", "two.c"}
    plain = {"main.c": (), "two.c": ()}
    own = kit.size(folder / "app"), kit.shell(folder, "./app", check=False).returncode
    kit.run_under(
        kit.gcc_policy(corpus, ("-fno-omit-frame-pointer",), file_options=plain), folder, "make"
    )
    assert kit.size(folder / "app") != own[0]
    assert kit.shell(folder, "./app", check=False).returncode == own[1]
