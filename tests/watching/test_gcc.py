"""A policy for GCC: which choices it may hold, and every way that it gets into a build."""

import dataclasses
import shlex
import shutil

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.gcc.driver import names_in
from mlcompopt.toolchains.policy import Policy
from tests.deploy.helpers import LAUNCHER
from tests.measuring import builds_of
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


def policy_for(corpus, **choices):
    choices = {
        "options": OPTIONS,
        "answers": {"one_mix0": False, "two_mix1": False},
        "file_options": {"two.c": ("-fno-ivopts",)},
        "function_options": dict.fromkeys(("one1", "main"), ("rtl-combine", "tree-ivopts")),
    } | choices
    return kit.gcc_policy(corpus, **choices)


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
    with builds_of(kit.watch(folder, monkeypatch), None) as (build,):
        callees = build.objects["one.c"].survey.callees
    free = {name for name, each in callees.items() if each.takes_answer and "one" not in name}
    assert free == {"helper", "all"} and callees["all"].calls["helper"] == 1


@pytest.mark.parametrize("lto", ["", "-flto"])
@pytest.mark.thorough(after=1)
def test_every_route_gives_the_same_bytes_and_says_nothing(tmp_path, monkeypatch, lto):
    folder = kit.hosted(tmp_path / "it's $here", flags=f"{lto} -Wall -Wextra -Wpedantic -Werror")
    policy, seen = policy_for(kit.watch(folder, monkeypatch)), []
    shutil.copytree(policy, folder / "policy")

    def built(command):
        assert kit.shell(folder, f"make -s clean && {command}").stderr == ""
        seen.append(kit.loaded(folder / "app"))

    built("make")
    built(f"{shlex.join(MLCOMPOPT)} run --policy_path=policy -- make")
    assert "one_mix0" in kit.shell(folder, "nm app").stdout
    built(f"MLCOMPOPT_POLICY=policy make CC='{LAUNCHER} gcc'")
    for form in ("flags", "make"):
        api.export(policy, folder / "size", format=form)
    compiles, link = (f"CC='gcc @size/{name}.flags'" for name in ("compile", "link"))
    built(f"make main.o one.o two.o {compiles} && make {link}")
    built("make CC='size/mlcompopt-apply gcc'")
    built("make -f size/mlcompopt.mk -f Makefile")
    assert all(each == seen[1] for each in seen[2:]) and seen[0] != seen[1]


@pytest.mark.parametrize("lto", ["", "-flto"])
@pytest.mark.thorough
def test_builtin_gives_one_size_by_every_way_into_a_build(tmp_path, monkeypatch, lto):
    folder = kit.firmware(tmp_path / "p", lto, is_startup_plain=True)
    name, gcc = f"builtin:{'full' if lto else 'no_lto'}", "arm-none-eabi-gcc"
    report = api.evaluate(kit.watch(folder, monkeypatch, "app.bin").path, "builtin", strict=True)
    api.export(f"{name}:gcc", tmp_path / "out", format="flags")
    sizes = set()
    for command in (
        f"{shlex.join(MLCOMPOPT)} run --policy_path=builtin -- make",
        f"MLCOMPOPT_POLICY=builtin make CC='{LAUNCHER} {gcc}'",
        f"make CC='{gcc} @../out/compile.flags'",
    ):
        assert not kit.shell(folder, f"make -s clean && {command}").stderr
        sizes.add(kit.size(folder / "app.elf"))
    assert [*sizes] == [report.sizes.policy_linked_size] and report.gain > 0
    said = kit.run_under(f"{name}:bare-metal", folder, "make", "-B").stderr
    assert "The policy reached nothing" in said


def test_the_cmake_file_of_builtin_is_for_any_gcc(tmp_path):
    kit.write_sources(tmp_path)
    api.export("builtin:gcc", tmp_path / "size", format="cmake")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(p C)\nadd_library(one one.c)\n"
        "target_compile_options(one PRIVATE -Os -frecord-gcc-switches)\n"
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


def test_run_passes_the_status_on_and_says_when_nothing_got_the_policy(tmp_path):
    folder, policy = kit.firmware(tmp_path), tmp_path / "policy"
    empty = Gcc((require("gcc"),)).empty_policy(Kind.NO_LTO)
    dataclasses.replace(empty, config=empty.config._replace(options=OPTIONS)).save(policy)
    assert kit.run_under(policy, folder, "sh", "-c", "exit 7", check=False).returncode == 7
    said = kit.run_under(policy, folder, "make", "one.o").stderr
    assert "steps aside with" in said and "The policy reached nothing" in said
    absent = kit.run_under(policy, folder, "absent", "--help", check=False)
    assert (absent.returncode, "absent can't be run" in absent.stderr) == (127, True)


def test_another_gcc_gets_the_options_that_it_has(tmp_path):
    folder, empty = kit.hosted(tmp_path), Gcc((require("gcc"),)).empty_policy(Kind.NO_LTO)
    config = empty.config._replace(options=("-fno-such-pass", *OPTIONS))
    Policy((), (), "gcc 99", config=config).save(tmp_path / "policy")
    assert "Left out: -fno-such-pass." in kit.run_under("policy", folder, "make", "one.o").stderr
