"""The launcher under real build systems and a real cache."""

import shlex
import shutil
import sys

import pytest

from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import programs, support
from tests.deploy.helpers import LAUNCHER, reference, run

_UNITS = ["unit1", "unit2", "unit3"]
_SOURCES = ["main.cpp", *(f"{unit}.cpp" for unit in _UNITS)]
_MAIN = """
#include <cstdio>
#include <cstdlib>
void sink(long) {}
void* grab(unsigned long size) { return std::malloc(size); }
int main() { std::puts("it runs"); }
"""


@pytest.fixture(scope="module")
def clang():
    return find_toolchain(support.require("clang-22"))


@pytest.fixture
def project(tmp_path):
    support.require("g++")  # For the C++ library and its headers.
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "main.cpp").write_text(_MAIN)
    for seed, unit in enumerate(_UNITS):
        (folder / f"{unit}.cpp").write_text(programs.source(seed))
    return folder


def _check(project, toolchain, policy, pattern, *flags):
    assert run(project / "build" / "app", cwd=project).stdout == "it runs\n"
    for unit in _UNITS:
        (built,) = (project / "build").rglob(pattern.format(unit))
        expected, _ = reference(toolchain, policy, project, *flags, "-c", f"{unit}.cpp")
        assert object_size(built.read_bytes()) == object_size(expected)


def _cmake(project, policy_path, *options, **env):
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\n"
        f"add_executable(app {' '.join(_SOURCES)})\n"
    )
    support.require("ninja")
    cmake = support.require("cmake")
    configure = [cmake, "-GNinja", "-Bbuild", "-DCMAKE_CXX_FLAGS=-Oz -Werror", *options]
    run(*configure, cwd=project, policy=policy_path, env=env)
    run(cmake, "--build", "build", cwd=project, policy=policy_path)


def test_cmake(project, clang, policy, policy_path):
    launcher = f"-DCMAKE_CXX_COMPILER_LAUNCHER={LAUNCHER}"
    _cmake(project, policy_path, launcher, CXX=support.require("clang++-22"))
    _check(project, clang, policy, "{}.cpp.o", "-Oz")


def test_cmake_with_only_the_wheel(project, wheel, policy, policy_path):
    _cmake(project, policy_path, CXX=f"{shlex.quote(LAUNCHER)} wheel++")
    _check(project, wheel, policy, "{}.cpp.o", "-Oz")


def test_parallel_make(project, policy, policy_path):
    (project / "build").mkdir()
    objects = " ".join(name.replace(".cpp", ".o") for name in _SOURCES)
    (project / "build" / "Makefile").write_text(f"VPATH = ..\napp: {objects}\n\t$(CXX) $^ -o $@\n")
    compiler = f"CXX={shlex.quote(LAUNCHER)} {support.require('clang++-19')}"
    make = [support.require("make"), "-j8", "-Cbuild", compiler, "CXXFLAGS=-Oz -Werror -MMD"]
    run(*make, cwd=project, policy=policy_path)
    _check(project, find_toolchain("clang-19"), policy, "{}.o", "-Oz")
    assert "unit1.cpp" in (project / "build" / "unit1.d").read_text()


def test_meson(project, clang, policy, policy_path):
    (project / "meson.build").write_text(f"project('app', 'cpp')\nexecutable('app', {_SOURCES})\n")
    ninja = support.require("ninja")
    env = {"CXX": f"{shlex.quote(LAUNCHER)} {support.require('clang++-22')}"}
    meson = [sys.executable, "-m", "mesonbuild.mesonmain", "setup", "build", "--buildtype=plain"]
    run(*meson, "-Dcpp_args=-Oz", cwd=project, policy=policy_path, env=env)
    run(ninja, "-Cbuild", cwd=project, policy=policy_path)
    _check(project, clang, policy, "{}.cpp.o", "-Oz")


@pytest.mark.parametrize("disguised", [False, True])
def test_ccache_hits_only_for_the_same_policy(clang, work, disguised):
    ccache = support.require("ccache")
    command = [LAUNCHER, ccache, "clang-22"]
    if disguised:  # As in /usr/lib/ccache, and with the launcher at a path that has a space.
        (work / "a bin").mkdir()
        (work / "a bin" / "clang-22").symlink_to(ccache)
        command = [shutil.copy(LAUNCHER, work / "a bin"), work / "a bin" / "clang-22"]
    (work / "cache").mkdir()
    (work / "cache" / "ccache.conf").write_text(f"extra_files_to_hash = {work / 'own'}\n")
    env = {"CCACHE_DIR": work / "cache"}
    arguments = ["-Oz", "-c", "unit.cpp"]
    for limit, own, hits in ((0, "a", 0), (0, "a", 1), (90, "a", 1), (0, "a", 2), (0, "b", 2)):
        policy = programs.cost_policy(limit)
        policy.save(work / "policy")
        (work / "own").write_text(own)
        run(*command, *arguments, cwd=work, policy="policy", env=env)
        assert (work / "unit.o").read_bytes() == reference(clang, policy, work, *arguments)[0]
        lines = run(ccache, "--print-stats", cwd=work, env=env).stdout.splitlines()
        counts = dict(map(str.split, lines))
        assert int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"]) == hits

    policy = programs.cost_policy(50)
    policy.save(work / "policy")
    run(*command, *arguments, cwd=work, policy="policy", env={**env, "CCACHE_DISABLE": 1})
    assert (work / "unit.o").read_bytes() == reference(clang, policy, work, *arguments)[0]


def test_ccache_takes_the_wheel_for_its_clang(wheel, policy, policy_path, work):
    arguments = ["-Oz", "-c", "unit.cpp"]
    argv = [LAUNCHER, support.require("ccache"), "wheel", *arguments]
    run(*argv, cwd=work, policy=policy_path, env={"CCACHE_DIR": work / "cache"})
    assert (work / "unit.o").read_bytes() == reference(wheel, policy, work, *arguments)[0]


@pytest.mark.parametrize("inner", [[], ["ccache"]])
def test_ccache_may_not_come_first(clang, policy_path, work, inner):
    argv = [support.require("ccache"), LAUNCHER, *inner, "clang-22", "-Oz", "-c", "unit.cpp"]
    done = run(*argv, cwd=work, policy=policy_path, check=False, env={"CCACHE_DIR": work / "cache"})
    assert done.returncode == 1
    assert "Put the launcher first" in done.stderr
