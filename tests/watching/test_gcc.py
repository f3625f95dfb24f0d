"""A policy for GCC: which choices it may hold, and every way that it gets into a build."""

import json
import shlex
import shutil

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.gcc import flags
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.gcc.driver import names_in
from mlcompopt.toolchains.policy import Policy
from tests.deploy.helpers import LAUNCHER
from tests.support import MLCOMPOPT, require
from tests.watching import kit

OPTIONS = ("-fno-move-loop-invariants", "--param=case-values-threshold=8")
OWN = """
__attribute__((weak)) int hook(void) { return 4; }
__attribute__((noinline)) int apart(void) { return 1; }
__attribute__((section(".ramfunc"))) int in_ram(void) { return 2; }
inline int c99(void) { return 3; }
int sum(int n, ...) {
  __builtin_va_list v; __builtin_va_start(v, n); return __builtin_va_arg(v, int); }
static int deep(int n) { return n ? deep(n - 1) * deep(n / 2) : sum(n, 1); }
int jumps(int n) { static void *to[] = {&&a, &&b};
  goto *to[n]; a: return deep(hook()); b: return 2; }
static inline int helper(void) { return 5; }
int all(void) { return hook() + apart() + in_ram() + c99() + helper(); }
"""


def policy_in(folder, kind=Kind.NO_LTO, **choices):
    callees = {"one.c": ("one_mix0", "one1"), "two.c": ("two_mix1",), "lib/one.c": ()}
    empty = Gcc((require("gcc"),), callees=callees).empty_policy(kind)
    choices = {
        "options": OPTIONS,
        "answers": {"one_mix0": False, "two_mix1": False},
        "file_options": {"two.c": ("-fno-ivopts",)},
        "function_options": dict.fromkeys(("one1", "main"), ("rtl-combine", "tree-ivopts")),
    } | choices
    Policy((), (), empty.compiler, config=empty.config._replace(**choices)).save(folder / "policy")
    return folder / "policy"


@pytest.mark.parametrize("compiler", ["gcc", "arm-none-eabi-gcc", "riscv64-unknown-elf-gcc"])
def test_the_catalogue_leaves_the_language_the_abi_and_the_users_flags_alone(tmp_path, compiler):
    own = [require(compiler), "-Os", "-fno-tree-pre", "--param", "case-values-threshold=3"]
    catalogue = Gcc(tuple(own), names_in([own])).catalogue(Kind.FULL, "")
    options = [option for (option,) in catalogue.options]
    assert len(options) > 100 and "-fno-move-loop-invariants" in options
    risky = "math wrapv enum wchar struct stack-protector unwind exceptions frame-pointer volatile"
    for word in (*risky.split(), "null-pointer", "sibling", "-ftree-pre", "case-values", "plt"):
        assert not [option for option in options if word in option]
    (tmp_path / "empty.c").touch()
    macros = [
        kit.shell(tmp_path, f"{' '.join([*own, *more])} -dM -E empty.c").stdout
        for more in ([], options)
    ]
    assert set(macros[0].splitlines()) == set(macros[1].splitlines())


def test_a_function_that_gcc_or_its_source_rules_out_takes_no_answer(tmp_path, monkeypatch):
    folder = kit.hosted(tmp_path / "p")
    with (folder / "one.c").open("a") as file:
        file.write(OWN)
    callees = kit.watch(folder, monkeypatch).watched.callees["one.c"]
    free = {name for name, each in callees.items() if each.takes_answer and "one" not in name}
    assert free == {"helper", "all"} and callees["all"].calls["helper"] == 1


@pytest.mark.parametrize("lto", ["", "-flto"])
def test_run_the_launcher_flag_files_and_cmake_give_the_same_bytes(tmp_path, lto):
    folder = kit.hosted(tmp_path / "it's $here", flags=f"{lto} -Wall -Wextra -Wpedantic -Werror")
    policy, seen = policy_in(tmp_path, Kind.FULL if lto else Kind.NO_LTO), []

    def built(command, notes=False):
        said = kit.shell(folder, f"make -s clean && {command}").stderr.splitlines()
        assert all("disable pass" in line for line in said) and bool(said) == notes
        seen.append(kit.loaded(folder / "app"))

    built("make")
    built(f"{shlex.join(MLCOMPOPT)} run --policy_path={policy} -- make")
    assert "one_mix0" in kit.shell(folder, "nm app").stdout
    all_passes = policy_in(
        tmp_path / "other", Kind.FULL if lto else Kind.NO_LTO, function_options={}
    )
    built(f"MLCOMPOPT_POLICY={all_passes} make CC='{LAUNCHER} gcc'")
    assert seen.pop() != seen[1]
    built(f"MLCOMPOPT_POLICY={policy} make CC='{LAUNCHER} gcc'")
    api.export(policy, tmp_path / "flags", format="flags")
    compiles, link = (f"CC='gcc @{tmp_path}/flags/{name}.flags'" for name in ("compile", "link"))
    built(f"make main.o one.o two.o {compiles} && make {link}", notes=True)
    api.export(policy, tmp_path / "cmake", format="cmake")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(p C)\n"
        "add_executable(app main.c one.c two.c)\n"
        f"include({tmp_path}/cmake/mlcompopt.cmake)\nmlcompopt_apply(app)\n"
    )
    configure = f"{require('cmake')} -B ../b -DCMAKE_C_COMPILER=gcc -DCMAKE_C_FLAGS='-Os {lto}'"
    built(f"{configure} && cmake --build ../b && cp ../b/app .")
    assert all(each == seen[1] for each in seen[2:]) and seen[0] != seen[1]


@pytest.mark.parametrize("lto", ["", "-flto"])
def test_builtin_gives_one_image_by_every_way_into_a_build(tmp_path, monkeypatch, lto):
    folder, name = kit.firmware(tmp_path / "p", flags=lto), f"builtin:{'full' if lto else 'no_lto'}"
    report = api.evaluate(kit.watch(folder, monkeypatch, "app.bin").path, "builtin", strict=True)
    api.export(f"{name}:gcc", tmp_path / "out", format="flags")
    gcc, images = "arm-none-eabi-gcc", set()
    for command in (
        f"{shlex.join(MLCOMPOPT)} run --policy_path=builtin -- make",
        f"MLCOMPOPT_POLICY=builtin make CC='{LAUNCHER} {gcc}'",
        f"make CC='{gcc} @../out/compile.flags'",
    ):
        assert not kit.shell(folder, f"make -s clean && {command}").stderr
        images.add((folder / "app.bin").read_bytes())
    assert [*map(len, images)] == [report.sizes.policy_linked_size] and report.gain > 0
    said = kit.run_under(f"{name}:bare-metal", folder, "make", "-B").stderr
    assert "compiled nothing with clang," in said


def test_the_cmake_file_of_builtin_is_for_any_gcc(tmp_path):
    kit.write_sources(tmp_path)
    api.export("builtin:gcc", tmp_path / "size", format="cmake")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(p C)\nadd_library(one one.c)\n"
        "target_compile_options(one PRIVATE -frecord-gcc-switches)\n"
        "include(size/mlcompopt.cmake)\nmlcompopt_apply(one)\n"
    )
    configure = f"{require('cmake')} -B b -DCMAKE_C_COMPILER=gcc"
    assert not kit.shell(tmp_path, f"{configure} && cmake --build b").stderr
    options = Policy.load("builtin:gcc").config.options
    assert options and all(o.encode() in (tmp_path / "b/libone.a").read_bytes() for o in options)


def test_builtin_leaves_gcc_what_the_build_has_set(tmp_path):
    first, *rest = Policy.load("builtin:gcc").config.options
    own = [require("gcc"), "-Os", first.replace("-fno-", "-f")]
    assert Gcc(tuple(own), names_in([own])).builtin(Kind.NO_LTO, "").config.options == (*rest,)
    with pytest.raises(UserError, match="GCC has no ThinLTO"):
        Policy.load("builtin:thin:gcc")


def test_answers_step_aside_when_the_source_changes(tmp_path):
    folder = kit.hosted(tmp_path)
    policy = policy_in(tmp_path, answers={"one_mix0": True}, function_options={})
    source = (folder / "one.c").read_text()
    weak = source.replace("static unsigned one_mix0", "__attribute__((weak)) unsigned one_mix0")
    for text in (weak, source.replace("one_mix0", "renamed")):
        (folder / "one.c").write_text(text)
        assert flags.DROPPED in kit.run_under(policy, folder, "gcc", "-Os", "-c", "one.c").stderr
        kit.shell(folder, f"gcc -Os {' '.join(OPTIONS)} -c one.c -o plain.o")
        assert kit.loaded(folder / "one.o") == kit.loaded(folder / "plain.o")


def test_a_source_of_the_same_name_in_another_folder_gets_no_answers(tmp_path):
    folder = kit.hosted(tmp_path)
    (folder / "lib").mkdir()
    shutil.copy(folder / "main.c", folder / "lib/one.c")
    assert not kit.run_under(policy_in(tmp_path), folder, "gcc", "-c", "lib/one.c").stderr


def test_run_passes_the_status_on_and_says_when_nothing_got_the_policy(tmp_path):
    folder, policy = kit.firmware(tmp_path), policy_in(tmp_path)
    assert kit.run_under(policy, folder, "sh", "-c", "exit 7", check=False).returncode == 7
    said = kit.run_under(policy, folder, "make", "one.o").stderr
    assert "compiled nothing with GCC for x86_64" in said or "with GCC for aarch64" in said
    absent = kit.run_under(policy, folder, "absent", "--help", check=False)
    assert (absent.returncode, "absent can't be run" in absent.stderr) == (127, True)


def test_another_gcc_gets_the_options_that_it_has(tmp_path):
    folder, policy = kit.hosted(tmp_path), policy_in(tmp_path, options=("-fno-such-pass", *OPTIONS))
    stored = json.loads((policy / "policy.json").read_text())
    (policy / "policy.json").write_text(json.dumps(stored | {"compiler": "gcc 99"}))
    assert "Left out: -fno-such-pass." in kit.run_under(policy, folder, "make", "one.o").stderr
    stored["gcc"]["sources"]["one.c"] = ["a); int b("]
    (policy / "policy.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r'"gcc\.sources\.one\.c\[0\]".*a C name'):
        Policy.load(policy)
