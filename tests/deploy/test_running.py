"""`run` verifies what it builds, reaches only its programs, and is right on incremental builds."""

import shutil
import subprocess

import pytest

from mlcompopt.toolchains.policy import Policy
from tests.deploy.test_sources_prevail import callees
from tests.support import require
from tests.watching import kit

_IN_RAM = """
__attribute__((section(".data.ramfunc"), noinline, used))
unsigned erase(unsigned x) { return one_mix0(x) + 1; }
"""


@pytest.fixture
def firmware(tmp_path, monkeypatch):
    """A tree that a plain build has made, and a verified policy that changes two of its objects."""
    folder = kit.firmware(tmp_path / "source", "-Wa,-W")
    (folder / "one.c").write_text(kit.unit("one").replace("static", "static inline"))
    corpus = kit.watch(folder, monkeypatch, "app.bin")
    policy = kit.gcc_policy(corpus, is_verified=True, exempt_files=("startup.c", "main.c"))
    return folder, policy


def image(folder):
    return (folder / "app.bin").read_bytes()


def test_incremental_builds_are_right_in_both_directions(firmware):
    folder, policy = firmware
    plain, (verified,) = image(folder), Policy.load(policy).config.verification.programs.values()
    kit.run_under(policy, folder, "make")
    small = image(folder)
    assert len(small) == verified.size < len(plain)
    again = kit.run_under(policy, folder, "make")
    assert "gcc" not in again.stdout and again.stderr == "" and image(folder) == small

    kit.shell(folder, "make")
    assert image(folder) == plain
    kit.run_under(policy, folder, "make")
    assert image(folder) == small


def test_an_edit_is_verified_and_what_breaks_a_guard_is_dropped(firmware):
    folder, policy = firmware
    loop = "for (unsigned i = 0; i < x; ++i) { note(i + 70000); seed = i * 80001 + 90001; }"
    with (folder / "one.c").open("a") as source:
        source.write(_IN_RAM.replace("{ return", f"{{ {loop} return"))
    (folder / "Makefile").write_text("LDFLAGS = -Wl,-u,erase\n" + (folder / "Makefile").read_text())

    def erase():
        return kit.shell(folder, "arm-none-eabi-objdump -dj .data.ramfunc one.o").stdout

    kit.shell(folder, "make")
    plain, code = image(folder), erase()
    said = kit.run_under(policy, folder, "make").stderr
    assert "Part of the policy is dropped for app.elf, since under it it changes erase" in said
    assert erase() == code and len(image(folder)) < len(plain)
    assert kit.run_under(policy, folder, "make", "-B").stderr == "" and erase() == code


def test_another_program_of_the_build_keeps_its_bytes(firmware):
    folder, policy = firmware
    plain = image(folder)
    with (folder / "Makefile").open("a") as file:
        file.write("boot.elf: startup.c main.c one.c two.c\n")
        file.write("\t$(CC) $(CFLAGS) -nostdlib -Tboard.ld $^ -o $@\n")
    kit.shell(folder, "make boot.elf")
    boot = kit.loaded(folder / "boot.elf")
    kit.run_under(policy, folder, "make", "-B", "app.bin", "boot.elf")
    assert kit.loaded(folder / "boot.elf") == boot and len(image(folder)) < len(plain)


def test_a_member_of_another_programs_library_may_have_an_objects_name(firmware):
    folder, policy = firmware
    plain = image(folder)
    (folder / "boot").mkdir()
    (folder / "boot/one.s").write_text(".globl begin\nbegin: .long 7\n")
    with (folder / "Makefile").open("a") as file:
        file.write("boot.elf: one.o\n\t$(CC) -c boot/one.s -o boot/one.o\n")
        file.write("\tar rcs libboot.a boot/one.o\n\t$(CC) -nostdlib -ebegin libboot.a -o $@\n")
    said = kit.run_under(policy, folder, "make", "-B", "boot.elf", "app.bin").stderr
    assert "mlcompopt" not in said and len(image(folder)) < len(plain)


def test_ccache_serves_each_policy_its_own_objects(firmware, tmp_path):
    folder, policy = firmware
    plain, ccache = image(folder), ["env", f"CCACHE_DIR={tmp_path / 'cache'}", require("ccache")]
    make = ["make", "-B", f"CC={' '.join(ccache)} arm-none-eabi-gcc"]

    def hits():
        lines = subprocess.check_output([*ccache, "--print-stats"], text=True).splitlines()
        return sum(int(line.split()[1]) for line in lines if "cache_hit" in line)

    kit.run_under(policy, folder, *make)
    small = image(folder)
    assert len(small) < len(plain) and hits() == 0
    kit.run_under(policy, folder, *make)
    assert image(folder) == small and hits() == 4
    subprocess.run(make, cwd=folder, check=True, capture_output=True)
    assert image(folder) == plain


def test_a_stored_policy_that_knows_no_sources_applies_whole(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "source")
    (folder / "policy.json").write_text(
        """{"version": 3, "build": "plain", "answers": {"one_mix0": "call", "gone": "call"},
        "compiler": "", "step": 0, "features": [], "layers": [], "options": [], "pipeline": "",
        "prelink_options": [], "exempt_files": [], "file_options": {}, "levels": {},
        "gcc": {"target": "", "sources": {"one.c": ["one_mix0", "gone"]}}}"""
    )
    said = kit.run_under("policy.json", folder, "make").stderr
    assert "one_mix0" in callees(folder / "app", "one0") and "match nothing: gone" in said


def test_scons_goes_by_content_so_it_is_cleaned_once(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "source")
    (folder / "SConstruct").write_text("Program('app', Glob('*.c'), CCFLAGS='-Os')\n")
    corpus = kit.watch(folder, monkeypatch, "app", require("scons"), "scons -c")
    plain, policy = kit.size(folder / "app"), kit.gcc_policy(corpus, ("-fno-ivopts",), True)
    shutil.rmtree(corpus.path)
    assert "clean the build" in kit.run_under(policy, folder, "scons").stderr
    kit.shell(folder, "scons -c")
    kit.run_under(policy, folder, "scons")
    (verified,) = Policy.load(policy).config.verification.programs.values()
    assert kit.size(folder / "app") == verified.size != plain
