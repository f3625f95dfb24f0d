"""An export is committed, and a clone in another folder builds the same bytes by itself."""

import shutil
import sys

import pytest

from mlcompopt import api
from mlcompopt.toolchains.policy import Policy
from tests.deploy.test_sources_prevail import callees
from tests.support import mlcompopt, require
from tests.watching import kit

_MESON = f"{sys.executable} -m mesonbuild.mesonmain"
_CMAKE = "cmake_minimum_required(VERSION 3.21)\nproject(p C)\nadd_compile_options(-Os)\n"
_SCONS = "Program('app', Glob('*.c'), CCFLAGS='-Os', CC=ARGUMENTS.get('CC', 'gcc'))\n"
_ROUTES = {
    "make": ("make", "app", "make", "Makefile", "include size/mlcompopt.mk\n", "make"),
    "cmake": (
        "cmake -B b && cmake --build b",
        "b/app",
        "cmake",
        "CMakeLists.txt",
        "include(size/mlcompopt.cmake)\nmlcompopt_apply(app)\n",
        "cmake -B b && cmake --build b",
    ),
    "meson": (
        f"{_MESON} setup b --buildtype=minsize && ninja -C b",
        "b/app",
        "flags",
        "meson.build",
        "",
        f'CC="$PWD/size/mlcompopt-apply gcc" {_MESON} setup b --buildtype=minsize && ninja -C b',
    ),
    "scons": ("scons", "app", "flags", "SConstruct", "", "scons CC='size/mlcompopt-apply gcc'"),
}
_ANSWERS = {"one_mix0": False, "two_mix1": False}


def project(folder, compiler="gcc", flags=""):
    kit.hosted(folder, compiler, flags)
    (folder / "CMakeLists.txt").write_text(f"{_CMAKE}add_executable(app main.c one.c two.c)\n")
    (folder / "meson.build").write_text(
        "project('p', 'c')\nexecutable('app', 'main.c', 'one.c', 'two.c')\n"
    )
    (folder / "SConstruct").write_text(_SCONS)
    return folder


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("system", _ROUTES)
def test_a_clone_builds_the_verified_bytes_in_silence(tmp_path, monkeypatch, system):
    plain, program, form, file, lines, command = _ROUTES[system]
    require("ninja" if system == "meson" else system)
    folder, clone = project(tmp_path / "source"), project(tmp_path / "clone")
    (folder / "build.sh").write_text(plain)
    corpus = kit.watch(folder, monkeypatch, program, "sh build.sh", "sh -c 'rm -rf b *.o app'")
    policy = kit.gcc_policy(corpus, is_verified=True, answers=_ANSWERS)
    api.export(policy, folder / "size", format=form)
    assert not [p for p in (folder / "size").iterdir() if str(tmp_path) in p.read_text()]

    shutil.copytree(folder / "size", clone / "size")
    shutil.rmtree(folder)
    append(clone / file, lines)
    assert kit.shell(clone, f"PATH=/usr/bin:/bin; export TQDM_DISABLE=1; {command}").stderr == ""
    (verified,) = Policy.load(policy).config.verification.programs.values()
    assert kit.size(clone / program) == verified.size != verified.default_size


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", ""), ("gcc", "-flto"), ("clang-22", ""), ("clang-22", "-flto -fuse-ld=lld -w")],
)
@pytest.mark.thorough(after=2)
def test_a_changed_source_goes_without_its_choices_and_a_new_policy_rebuilds(
    tmp_path, monkeypatch, compiler, flags
):
    folder = project(tmp_path / "a$b#c", compiler, flags)
    corpus = kit.watch(folder, monkeypatch)
    in_link = {"pipeline": "forceattrs,lto<O2>", "prelink_options": ("-inline-threshold=-20000",)}

    def built(answers=None):
        if answers is not None:
            policy = kit.gcc_policy(
                corpus, (), answers=answers, **in_link if "lld" in flags else {}
            )
            api.export(policy, folder, format="make")
        done = kit.shell(folder, "make -f Makefile -f mlcompopt.mk")
        symbols = kit.shell(folder, "nm app").stdout
        return done, {name for name in _ANSWERS if name in symbols}

    done, kept = built(_ANSWERS)
    assert done.stderr == "" and kept == {*_ANSWERS}
    assert "-c" not in built()[0].stdout
    done, kept = built({"two_mix1": False})
    assert kept == {"two_mix1"} and "main.c" not in done.stdout

    append(folder / "two.c", "int added(void) { return 2; }\n")
    done, kept = built(_ANSWERS)
    assert kept == {"one_mix0"}
    assert done.stderr.count("\n") == 1 and "two.c has changed" in done.stderr


def test_the_patch_builds_to_the_size_that_it_names(tmp_path, monkeypatch):
    folder = project(tmp_path / "source")
    corpus = kit.watch(folder, monkeypatch)
    policy = kit.gcc_policy(corpus, answers=_ANSWERS)
    flags = f"--policy_path={policy}", f"--data_path={corpus.path}", f"--output_dir={tmp_path}"
    said = mlcompopt("export", "--format=patch", *flags).stdout
    assert kit.shell(folder, "patch -p1 < ../mlcompopt.patch && make").stderr == ""
    assert f"app has {kit.size(folder / 'app'):,} bytes" in said
    assert "one_mix0" in callees(folder / "app", "one0")
