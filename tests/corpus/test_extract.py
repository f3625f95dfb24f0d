import dataclasses
import json
import os
import shlex
import signal
import subprocess

import psutil
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.database import read_database
from mlcompopt.corpus.extract import extract
from mlcompopt.toolchains.elf import object_size
from tests import programs
from tests.corpus.support import compiled, extract_entries, run, size_of, snapshot, write_database
from tests.support import MLCOMPOPT, mlcompopt, require, wait_until


@pytest.fixture
def build(tmp_path):
    folder = tmp_path / "my büild"
    folder.mkdir()
    (folder / "a.cpp").write_text(programs.source(1))
    (folder / "b.c").write_text("static int g(int new) { return new; } int f() { return g(1); }")
    return folder


def modules(build):
    return {module.name: module for module in open_corpus(build.parent / "corpus").modules}


def own_size(build, toolchain, *flags):
    run(*toolchain.driver, *flags, "-c", "-o", "own.o", cwd=build)
    return object_size((build / "own.o").read_bytes())


def test_a_module_has_the_size_of_the_projects_own_object(build, toolchain):
    variants = [
        "-Oz",
        "-Oz -gline-tables-only -fprofile-sample-use=samples.txt",
        "-Os -g -gsplit-dwarf -fPIC -ffunction-sections -fno-exceptions -MD -MF a.d -MJ a.json",
        "-Oz -fstack-protector-all -fstack-usage -ftime-trace -fsave-optimization-record",
        "-Oz --target=thumbv7m-none-eabi -mllvm -inline-threshold=90 -Wp,-MMD,b.d",
        "-Oz --target=aarch64-linux-gnu -fsanitize=signed-integer-overflow -fsanitize-trap=all",
    ]
    (build / "samples.txt").write_text("_Z4f1_0R3VecIiEll:100:1\n 1: 100\n")
    entries = [{"file": "a.cpp", "command": f"c++ {flags} -c a.cpp -o a.o"} for flags in variants]
    write_database(build, entries)
    before = snapshot(build)
    result = extract(read_database(build), build.parent / "corpus", toolchain)
    assert (result.skipped, result.dropped_flags) == ([], {})
    assert list(modules(build)) == ["a.cpp", *(f"a.cpp~{n}" for n in range(2, 7))]
    sizes = [size_of(module, toolchain) for module in modules(build).values()]
    assert snapshot(build) == before
    assert sizes == [own_size(build, toolchain, *flags.split(), "a.cpp") for flags in variants]


def test_awkward_paths_and_commands(build, wheel):
    source = build.parent / "sörce dir" / os.fsdecode(b'caf\xe9 "$x".cpp')
    source.parent.mkdir()
    source.write_text(programs.source(2) + 'static_assert(sizeof(TEXT) == 6, "");')
    (build / "flags.rsp").write_text(r"""-Oz '-DTEXT="a \\"b\\n"'""" + "\n")
    relative = os.path.relpath(source, build)
    argv = ["ccache", "clang++", "@flags.rsp", "-flto=thin", "-save-temps", "-c", relative]
    entries = [
        {"file": relative, "arguments": argv},
        {"file": str(source), "command": shlex.join(argv)},
        {"file": "b.c", "command": "cc -Oz b.c other.o -o program -lm"},
    ]
    (build / "other.o").touch()
    assert extract_entries(build, entries, wheel).skipped == []
    name = f"sörce dir/{source.name}"
    assert list(modules(build)) == [name, f"{name}~2", "my büild/b.c"]
    assert size_of(modules(build)[name], wheel) == own_size(build, wheel, "@flags.rsp", relative)


def test_gcc_flags_are_left_out_and_named(build, toolchain):
    only_gcc = ["-fconserve-stack", "-fno-tree-dominator-opts", "-mindirect-branch=thunk"]
    argv = ["g++", "-Os", *only_gcc, "-Werror", "-Wlogical-op", "-flto=auto", "-c", "a.cpp"]
    result = extract_entries(build, [{"file": "a.cpp", "arguments": argv}], toolchain)
    assert sorted(result.dropped_flags) == only_gcc
    assert size_of(modules(build)["a.cpp"], toolchain) == own_size(build, toolchain, "-Os", "a.cpp")


def test_a_cross_gcc_gives_its_target_and_headers(build, wheel):
    (build / "sysroot").mkdir()
    (build / "sysroot" / "board.h").write_text("int pin(int);")
    (build / "b.c").write_text("#include <board.h>\n#include <stddef.h>\nint f() {return pin(1);}")
    gcc = build / "arm-none-eabi-gcc"
    listing = f"#include <...> search starts here:\n {build}/sysroot\nEnd of search list."
    gcc.write_text(f"#!/bin/sh\necho '{listing}' >&2\n")
    gcc.chmod(0o755)
    argv = [str(gcc), "-Os", "-mcpu=cortex-m4", "-mthumb", "--specs=nano.specs", "-c", "b.c"]
    assert extract_entries(build, [{"file": "b.c", "arguments": argv}], wheel).skipped == []
    header = compiled(modules(build)["b.c"], wheel)
    assert (header[4], header[18]) == (1, 40)  # ELF32, ARM


def test_a_real_gcc_with_a_target_in_its_name(build, wheel):
    target = run(require("g++"), "-dumpmachine", cwd=build).strip()
    (build / "a.cpp").write_text("#include <cstdlib>\nint f(int x) { return std::abs(x); }")
    argv = [require(f"{target}-g++"), "-Os", "-c", "a.cpp"]
    assert extract_entries(build, [{"file": "a.cpp", "arguments": argv}], wheel).skipped == []


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_a_cmake_build_with_a_precompiled_header(build, wheel, compiler):
    (build / "all.h").write_text("inline int one() { return 1; }")
    (build / "a.cpp").write_text("int f() { return one(); }")
    (build / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(p CXX)\n"
        "add_library(p a.cpp)\ntarget_precompile_headers(p PRIVATE all.h)\n"
    )
    settings = [f"-DCMAKE_CXX_COMPILER={require(compiler)}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    run(require("cmake"), "-B", "out", "-DCMAKE_CXX_COMPILER_WORKS=ON", *settings, cwd=build)
    run("cmake", "--build", "out", cwd=build)
    result = extract(read_database(build / "out"), build.parent / "corpus", wheel, level="-Oz")
    assert [skipped.reason for skipped in result.skipped] == ["it is a precompiled header"]
    assert list(modules(build)) == ["a.cpp"]


def test_each_skipped_entry_has_its_reason(build, wheel):
    for name in ("start.S", "boot.inc", "m.f90", "broken.c"):
        (build / name).write_text("nonsense")
    cases = [
        ("start.S", "cc -c start.S", "assembly"),
        ("boot.inc", "cc -x assembler-with-cpp -c boot.inc", "assembly"),
        ("m.f90", "gfortran -c m.f90", "C or C++"),
        ("broken.c", "cc -c broken.c", "broken.c:1:1: error"),
        ("generated.c", "cc -c generated.c", "build first"),
        ("b.c", "cc -E b.c", "no object file"),
        ("b.c", "cc @gone.rsp b.c", "gone.rsp"),
        ("b.c", "cc 'b.c", "unclosed quote"),
        ("b.c", "", "no compiler"),
        ("b.c", "cc -c b.c", "repeats"),
    ]
    entries = [{"file": file, "command": command} for file, command, _ in [cases[-1], *cases]]
    result = extract_entries(build, entries, wheel)
    assert list(modules(build)) == ["b.c"]
    for skipped, (file, _, reason) in zip(result.skipped, cases, strict=True):
        assert skipped.file == str(build / file)
        assert reason in skipped.reason
    record = json.loads((build.parent / "corpus" / "extraction.json").read_text())
    assert record == {"version": 1, **dataclasses.asdict(result), "programs": []}


def test_the_level_is_warned_of_and_can_be_overridden(build, wheel):
    write_database(build, [{"file": "a.cpp", "command": "c++ -O2 -c a.cpp"}])
    flags = [f"--compile_commands={build}", f"--output_dir={build.parent}/corpus"]
    done = mlcompopt("extract", *flags, "--clang_path=wheel")
    assert "1 of 1 at -O2" in done.stderr
    done = mlcompopt("extract", *flags, "--clang_path=wheel", "--opt_level=Oz")
    assert "-O2" not in done.stderr and "GCC can't use a policy" in done.stderr
    assert size_of(modules(build)["a.cpp"], wheel) == own_size(build, wheel, "-Oz", "a.cpp")


def test_extracting_nothing_fails_and_leaves_no_corpus(build):
    database = write_database(build, [{"file": "x.s", "command": "cc -c x.s"}])
    flags = [f"--compile_commands={database}", f"--output_dir={build.parent}/corpus"]
    done = mlcompopt("extract", *flags, check=False)
    assert (done.returncode, "x.s: it is assembly" in done.stdout) == (1, True)
    assert not (build.parent / "corpus" / "corpus_description.json").exists()


def test_only_an_earlier_extraction_is_replaced(build, wheel):
    extract_entries(build, [{"file": "a.cpp", "command": "c++ -c a.cpp"}], wheel)
    (build.parent / "corpus" / "notes.txt").touch()
    extract_entries(build, [{"file": "b.c", "command": "cc -c b.c"}], wheel)
    left = {path.name for path in (build.parent / "corpus").iterdir() if path.suffix != ".json"}
    assert left == {"b.c.bc", "b.c.cmd", "notes.txt"}
    with pytest.raises(UserError, match="holds other files"):
        extract(read_database(build), build, wheel)


def test_an_interrupted_extraction_leaves_no_compiler(build):
    os.mkfifo(build / "never.h")
    write_database(build, [{"file": "b.c", "command": "cc -include never.h -c b.c"}])
    flags = [f"--compile_commands={build}", f"--output_dir={build.parent}/corpus"]

    def compilers():
        try:
            children = psutil.Process(process.pid).children()
            return [child for child in children if "-emit-llvm-bc" in child.cmdline()]
        except psutil.NoSuchProcess:
            return []

    with subprocess.Popen([*MLCOMPOPT, "extract", *flags, "--clang_path=wheel"]) as process:
        (compiler,) = wait_until(compilers)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not compiler.is_running()
