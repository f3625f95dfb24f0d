"""Commands in the manner of real builds, through the front end and on to an object."""

import json
import os
import shlex
import sys

import pytest

from mlcompopt import api
from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.corpus import FlagEdits
from mlcompopt.corpus.command import Command
from mlcompopt.corpus.database import Entry, read_database
from mlcompopt.corpus.frontend import FrontEnd
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.process import spawn
from tests.corpus.support import run, snapshot
from tests.support import require

X86_64, ARM, AARCH64, RISCV = 62, 40, 183, 243
SOURCE = "static int g(int x) { return x + 1; }\nint f(int x) { return g(x); }\n"


@pytest.fixture
def build(tmp_path):
    folder = tmp_path / "build"
    (folder / "inc").mkdir(parents=True)
    (folder / "inc" / "config.h").write_text("#define CONFIGURED 1\n")
    for name in ("a.c", "b.c", "a.cc"):
        (folder / name).write_text(SOURCE)
    return folder


def extracted(build, front_end, command, file="a.c", spawner=spawn):
    entry = Entry(str(build), str(build / file), command)
    return front_end.compile(entry, build.parent / "module.bc", spawner)


def object_of(build, toolchain, result):
    output = build.parent / "module.o"
    paths = str(output.with_suffix(".bc")), "", str(output)
    argv = Command.parse(result.command, FlagEdits()).argv(*paths, Kind.NO_LTO)
    run(*toolchain.clang, *argv, cwd=build.parent)
    return output.read_bytes()


# For each: the command, the machine, the flags that go, and those that are translated.
BUILDS = {
    "linux": (
        "gcc -Wp,-MMD,.a.o.d -nostdinc -Iinc -include inc/config.h -D__KERNEL__ -std=gnu11 -Os "
        "-fshort-wchar -funsigned-char -fno-PIE -mno-sse -m64 -mno-80387 -mno-red-zone "
        "-mpreferred-stack-boundary=3 -mcmodel=kernel -mindirect-branch=thunk-extern "
        "-mindirect-branch-register -mfunction-return=thunk-extern -fno-allow-store-data-races "
        "-fconserve-stack -Werror=designated-init -fsanitize=bounds-strict,shift "
        "-DKBUILD_MODNAME='\"a\"' -c -o a.o a.c",
        X86_64,
        ["-mindirect-branch-register", "-fno-allow-store-data-races", "-fconserve-stack"],
        {
            "-mpreferred-stack-boundary=3": "-mstack-alignment=8",
            "-mindirect-branch=thunk-extern": "-mretpoline-external-thunk",
            "-fsanitize=bounds-strict": "-fsanitize=array-bounds",
        },
    ),
    "linux on arm64": (
        "absent/aarch64-linux-gnu-gcc -nostdinc -mlittle-endian -mgeneral-regs-only -mabi=lp64 "
        "-ffixed-x18 -mbranch-protection=pac-ret -Os -c -o a.o a.c",
        AARCH64,
        [],
        {"-mabi=lp64": "-mabi=aapcs"},
    ),
    "zephyr": (
        "ccache sdk/arm-zephyr-eabi-gcc -Os -imacros inc/config.h -fno-printf-return-value "
        "-gdwarf-4 -fdiagnostics-color=always -mcpu=cortex-m4 -mthumb -mabi=aapcs -mtp=soft "
        "-mfp16-format=ieee --sysroot=sdk -fno-reorder-functions --param=min-pagesize=0 "
        "-fno-defer-pop --specs=picolibc.specs -std=c99 -o a.c.obj -c a.c",
        ARM,
        ["-fno-printf-return-value", "-mfp16-format=ieee", "-fno-reorder-functions"],
        {"arm-zephyr-eabi-gcc": "-fshort-enums"},
    ),
    "esp-idf": (
        "sdk/riscv32-esp-elf-gcc -march=rv32imc_zicsr_zifencei -ffunction-sections -Os -ggdb "
        "-nostartfiles -fstrict-volatile-bitfields -fno-jump-tables -fno-tree-switch-conversion "
        "-std=gnu17 -o a.c.obj -c a.c",
        RISCV,
        ["-fstrict-volatile-bitfields", "-fno-tree-switch-conversion"],
        {},
    ),
    "stm32cubemx": (
        "sdk/arm-none-eabi-gcc -c -mcpu=cortex-m7 -mthumb -mfpu=fpv5-d16 -mfloat-abi=hard -Os "
        '-MMD -MP -MF"a.d" -fcyclomatic-complexity -fstack-usage -Wa,-a,-ad,-alms=a.lst a.c -o a.o',
        ARM,
        ["-fcyclomatic-complexity", "-Wa,-a", "-Wa,-ad", "-Wa,-alms"],
        {"arm-none-eabi-gcc": "-fshort-enums"},
    ),
    "pico sdk": (
        "sdk/arm-none-eabi-gcc -mcmse -mcpu=cortex-m33 -mthumb -march=armv8-m.main+fp+dsp "
        "-mfloat-abi=softfp -mfpu=auto -fno-short-enums -Os -o a.c.o -c a.c",
        ARM,
        ["-mfpu=auto"],
        {},
    ),
    "xpack": (
        "riscv-none-elf-gcc -march=rv32imac_zicsr -mabi=ilp32 -msmall-data-limit=8 -Os -c a.c",
        RISCV,
        [],
        {},
    ),
    "bazel": (
        "cd inc && exec env - PATH=/usr/bin PWD=/proc/self/cwd /usr/bin/gcc -U_FORTIFY_SOURCE "
        "-fstack-protector -Wno-free-nonheap-object -Os -MD -MF a.d '-frandom-seed=out/a.o' "
        "-iquote . -fno-canonical-system-headers '-D__DATE__=\"redacted\"' -c ../a.c -o out/a.o",
        X86_64,
        ["-fno-canonical-system-headers"],
        {},
    ),
    "chromium": (
        "rewrapper -cfg=re.cfg ../llvm/bin/clang++ -MMD -MF a.o.d -Xclang -add-plugin -Xclang "
        "find-bad-constructs -Xclang -plugin-arg-find-bad-constructs -Xclang check-ipc -Oz "
        "-mllvm -no-such-option=0 -flto=thin -fsplit-lto-unit -fwhole-program-vtables "
        "-fsanitize=cfi-vcall -fvisibility=hidden -Werror -std=c++20 -c a.cc -o a.o",
        X86_64,
        [
            "-Xclang -add-plugin -Xclang find-bad-constructs",
            "-mllvm -no-such-option=0",
            "-fsanitize=cfi-vcall",
        ],
        {},
    ),
    "refused values": (
        "gcc -Os -mtune=none-such -fcf-protection=check -std=c++17 -Iinc --include=config.h "
        "-c -o a.o -- a.c",
        X86_64,
        ["-mtune=none-such", "-fcf-protection=check", "-std=c++17"],
        {},
    ),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "wheel") for name in BUILDS), ("stm32cubemx", "clang-19")]
)
def test_a_real_builds_command_gives_a_module(build, name, compiler):
    toolchain = find_toolchain(compiler if compiler == "wheel" else require(compiler))
    command, machine, dropped, translated = BUILDS[name]
    before = snapshot(build)
    file = "a.cc" if "a.cc" in command else "a.c"
    result = extracted(build, FrontEnd(toolchain, None), command, file)
    assert (list(result.dropped_flags), dict(result.translated_flags)) == (dropped, translated)
    assert object_of(build, toolchain, result)[18] == machine
    assert snapshot(build) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("riscv32-esp-elf-gcc -march=rv32imc_xnone -c a.c", "refuses -march=rv32imc_xnone .* ABI"),
        ("sdk/arm-none-eabi-gcc -mcpu=cortex-m4 -mabi=none -c a.c", "--delete_flags=-mabi"),
        ("gcc -fcall-saved-rdi -fconserve-stack -c a.c", "refuses -fcall-saved-rdi .* ABI"),
        ("xtensa-esp32-elf-gcc -mlongcalls -c a.c", "target"),
        ("rx-none-elf-gcc -Os -c a.c", "can't compile for its target"),
        ("g++ @a.c.o.modmap -c a.c", "modmap is missing; .* build first"),
        ("gcc -include absent.h -c a.c", "'absent.h' file not found"),
        ("gcc -c b.c", "doesn't name it"),
        ("cd absent && gcc -c ../a.c", "absent is missing"),
    ],
)
def test_nothing_is_guessed(build, wheel, command, message):
    with pytest.raises(UserError, match=message):
        extracted(build, FrontEnd(wheel, None), command)


def test_the_users_edits_come_first(build, wheel):
    edits = FlagEdits(
        add=["-march=rv32imc", "-ffunction-sections"],
        delete=["-march", "-g"],
        replace={"-std": "c11"},
    )
    (build / "a.c").write_text("int version[__STDC_VERSION__ == 201112L ? 1 : -1];")
    command = "riscv32-esp-elf-gcc -march=rv32imc_xnone -std=c99 -c -g a.c"
    result = extracted(build, FrontEnd(wheel, "-Oz", edits), command)
    assert {"-ffunction-sections", "-Oz", "+m"} <= set(result.command)
    assert not any(word.startswith("-debug-info-kind") for word in result.command)
    with pytest.raises(UserError, match="refuses -fnone, from --add_flags"):
        extracted(build, FrontEnd(wheel, None, FlagEdits(add=["-fnone"])), "cc -c b.c", "b.c")


def test_a_flag_that_needs_a_later_one_stays(build, wheel):
    command = "clang -mcmse -fnone --target=arm-none-eabi -mcpu=cortex-m33 -c a.c"
    result = extracted(build, FrontEnd(wheel, None), command)
    assert (result.dropped_flags, "-mcmse" in result.command) == (("-fnone",), True)


def test_a_finding_serves_the_later_entries(build, wheel):
    front_end, started = FrontEnd(wheel, None), []

    def counting(argv, **options):
        started.append(argv)
        return spawn(argv, **options)

    for name in "ab":
        started.clear()
        command = f"gcc -D{name} -Wa,-alms={name}.lst -frandom-seed={name} -c {name}.c -o {name}.o"
        result = extracted(build, front_end, command, f"{name}.c", counting)
    assert (result.dropped_flags, len(started)) == (("-Wa,-alms",), 2)


def test_the_commands_variables_find_headers_and_sources_are_listed(build, wheel):
    header = build / "inc" / "a $b #c.h"
    header.write_text("#include <stddef.h>\n")
    (build / "a.c").write_text(f"#include <{header.name}>\n{SOURCE}")
    result = extracted(build, FrontEnd(wheel, None), "CPATH=inc clang -Oz -c a.c")
    assert result.sources == (str(build / "a.c"), str(header))


def test_a_cross_gccs_abi_is_kept(build, wheel):
    (build / "a.cc").write_text(
        "#include <stdint.h>\nenum E { A };\n"
        "struct S { E e; int_fast8_t n; wchar_t w; };\n"
        "extern const char sizes[] = {'<', sizeof(E), sizeof(S), (char)-1 < 0, '>'};\n"
        "uint32_t f(int32_t x, uint_fast16_t y) { return x + y; }\n"
    )
    command = [require("arm-none-eabi-g++"), "-mcpu=cortex-m0plus", "-Os", "-c", "a.cc"]
    run(*command, cwd=build)
    result = extracted(build, FrontEnd(wheel, None), tuple(command), "a.cc")
    for content in ((build / "a.o").read_bytes(), object_of(build, wheel, result)):
        assert b"<\x01\x0c\x00>" in content and b"_Z1flj\0" in content


def test_a_cross_gccs_default_cpu_is_kept(build, wheel):
    command = f"{require('arm-none-eabi-gcc')} -Os -c a.c"
    assert "arm7tdmi" in extracted(build, FrontEnd(wheel, None), command).command
    with pytest.raises(UserError, match=r"another ABI .* __ARM_SIZEOF_MINIMAL_ENUM is 4, not 1"):
        extracted(build, FrontEnd(wheel, None, FlagEdits(delete=["-fshort-enums"])), command)


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_a_meson_build_with_a_precompiled_header(build, wheel, monkeypatch, compiler):
    (build / "inc" / "p.hpp").write_text("inline int one() { return 1; }")
    (build / "a.cc").write_text("int f() { return one(); }")
    (build / "meson.build").write_text(
        "project('p', 'cpp')\nstatic_library('p', 'a.cc', cpp_pch: 'inc/p.hpp')\n"
    )
    monkeypatch.setenv("CXX", require(compiler))
    run(sys.executable, "-m", "mesonbuild.mesonmain", "setup", "out", cwd=build)
    run(require("ninja"), "-C", "out", cwd=build)
    (entry,) = (entry for entry in read_database(build / "out") if entry.file.endswith(".cc"))
    result = FrontEnd(wheel, "-Oz").compile(entry, build.parent / "module.bc", spawn)
    assert str(build / "inc" / "p.hpp") in result.sources


def test_a_command_of_3_mb_is_compiled(build):
    long = [f'-fdebug-prefix-map=/{n}{"x" * 30_000}=a "b\\' for n in range(100)]
    command = shlex.join(["cc", "-Oz", "-g", *long, "-I", "", "-c", "a.c"])
    entry = {"directory": str(build), "file": "a.c", "command": command}
    (build / "compile_commands.json").write_text(json.dumps([entry]))
    settings = {"clang_path": "wheel", "workers": api.Workers(1)}
    corpus = api.extract(build, build.parent / "corpus", **settings)
    assert long[-1].encode() in (corpus / "a.c.cmd").read_bytes()
    assert api.check(corpus, **settings) == 1


def test_a_killed_trial_is_not_held_against_a_flag(build, wheel):
    faults_left = [["sh", "-c", "kill -KILL $$"]]

    def failing_once(argv, **options):
        return spawn(faults_left.pop() if faults_left else argv, **options)

    result = extracted(build, FrontEnd(wheel, None), "cc -fPIC -c a.c", spawner=failing_once)
    assert (result.dropped_flags, faults_left) == ((), [])


def test_a_full_disk_is_not_held_against_an_entry(build, wheel, monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    entry = Entry(str(build), str(build / "a.c"), "cc -c a.c")
    os.symlink("/dev/full", build.parent / "module.bc")
    with pytest.raises(MachineError, match="No space left"):
        FrontEnd(wheel, None).compile(entry, build.parent / "module.bc", spawn)


def test_a_sources_error_is_not_held_against_the_machine(build, wheel):
    (build / "a.c").write_text("#error out of memory\n")
    with pytest.raises(UserError, match=r"^a\.c:1:2: error: out of memory$"):
        extracted(build, FrontEnd(wheel, None), "cc -c a.c")
