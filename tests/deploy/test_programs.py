"""From `extract` to a rebuilt binary that runs, by each route and in each kind of build."""

import dataclasses
import json
import shutil

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.deploy.exporting import export
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.llvm.allocator import SIZES
from mlcompopt.toolchains.policy import Policy
from tests import programs, projects
from tests.deploy.helpers import LAUNCHER, run
from tests.measuring import builds_of, fitted
from tests.projects import KINDS, Project, network_policy, size
from tests.support import mlcompopt, require

_CMAKE = """cmake_minimum_required(VERSION 3.21)
project(app C CXX ASM)
add_subdirectory(lib)
add_executable(app main.cpp support.c unit1.cpp seven.s)
target_link_libraries(app my::units)
include("size $x/mlcompopt.cmake")
mlcompopt_apply(app)
"""
_LIBRARY = "add_library(units unit2.cpp unit3.cpp unit4.cpp)\nadd_library(my::units ALIAS units)\n"


def foretold(project, policy):
    with builds_of(project.corpus, None, policy) as (own, build):
        assert own.size - own.padding <= size(project.app) <= own.size
        return size(build.program.binary.path)


def flags_policy(kind, inline=True):
    """One with each sort of choice but a network."""
    config = Configuration(
        kind,
        options=("-disable-lsr",),
        answers={"_ZN3VecIlE4growEv": inline, "_ZN3VecIiE2atEl": inline, "absent": False},
        pipeline={"plain": "", "thin": "forceattrs,thinlto<Oz>", "full": "default<Oz>,lto<Oz>"}[
            kind
        ],
        levels={"main": "Os"},
        function_options={"note": ("cold", "tune-cpu=atom"), "absent": ("no-jump-tables=true",)},
        extra=ExtraFlags(link=("-Wl,-z,pack-relative-relocs",)),
        prelink_options=("-inline-threshold=0",) * (kind != "plain"),
        file_options={"lib/unit2.cpp": ("-inline-threshold=90",)} if kind == "plain" else {},
        exempt_files=("unit1.cpp",),
    )
    return Policy((), (), "clang version 22.1.8", config=config)


def copy_of(project, folder):
    return Project(
        folder, project.kind, project.clang, firmware=project.firmware, more_c=project.more_c
    )


@pytest.mark.parametrize(
    ("kind", "firmware", "clang"),
    [
        *((kind, False, "clang-22") for kind in KINDS),
        ("full", True, "clang-22"),
        ("plain", True, "clang-19"),
        ("full", False, "clang-19"),
    ],
)
@pytest.mark.thorough(after=1)
def test_the_launcher_builds_what_evaluate_foretold(built, tmp_path, kind, firmware, clang):
    project = built(kind, firmware, clang)
    allocators = {name: {"": (0.5,) * count} for name, count in SIZES.items()}
    answers = {"_ZN3VecIlE4pushEl": False}
    policy = network_policy(kind, options=("-disable-lsr",), answers=answers, **allocators)
    policy = fitted(policy, project.corpus)
    policy.save(tmp_path / "policy")
    again = copy_of(project, tmp_path / "source")
    assert "mlcompopt" not in again.build(tmp_path / "policy")
    assert size(again.app) == foretold(project, policy) != size(project.app)
    assert again.result() == project.result() < 64


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough(after=1)
def test_the_script_gives_the_launchers_bytes_and_so_do_flag_files_for_options(
    built, tmp_path, kind
):
    original, folder = built(kind), tmp_path / "flags"
    policy, project = fitted(flags_policy(kind), original.corpus), copy_of(original, tmp_path / "a")
    export(policy, "flags", folder)
    said = project.build(folder)
    expected = project.app.read_bytes()
    assert size(project.app) == foretold(original, policy) != size(original.app)
    assert project.build(script=folder / "mlcompopt-apply") == said
    assert project.app.read_bytes() == expected

    def own(source):
        special = folder / "files" / f"{source}.flags"
        return [f"@{special if special.exists() else folder / 'compile.flags'}"]

    assert project.build(None, own, [f"@{folder / 'link.flags'}"]) == said
    options = dataclasses.replace(policy, config=policy.config.for_symbols(()))
    assert size(project.app) == foretold(original, options) != foretold(original, policy)


@pytest.mark.parametrize("kind", ["thin", "full"])
@pytest.mark.thorough
def test_the_plugin_gives_the_launchers_bytes_and_steps_aside_elsewhere(built, tmp_path, kind):
    policy, project = network_policy(kind), copy_of(built(kind), tmp_path / "source")
    policy.save(tmp_path / "policy")
    project.build(tmp_path / "policy")
    expected = project.app.read_bytes()
    export(policy, "plugin", tmp_path)
    require("llvm-config-22")
    run(tmp_path / "build.sh", "clang-22", cwd=tmp_path)
    compiles = [f"-fpass-plugin={tmp_path / 'plugin.so'}"]
    links = [f"-Wl,--load-pass-plugin={tmp_path / 'plugin.so'}"]
    assert "mlcompopt" not in project.build(None, compiles, [*links, f"@{tmp_path / 'link.flags'}"])
    assert project.app.read_bytes() == expected

    other = built("plain")
    project = copy_of(other, tmp_path / "source")
    assert "steps aside" in project.build(None, compiles, links)
    assert size(project.app) == size(other.app)


@pytest.mark.parametrize(
    ("wanted", "kind"), [("plain", "full"), ("full", "thin"), ("thin", "plain")]
)
def test_a_policy_steps_aside_in_another_kind_of_build(built, tmp_path, wanted, kind):
    policy, project = network_policy(wanted), copy_of(built(kind), tmp_path / "source")
    policy.save(tmp_path / "policy")
    assert "so it steps aside" in project.build(tmp_path / "policy")
    assert size(project.app) == size(built(kind).app) == foretold(built(kind), policy)


def test_a_policy_of_format_1_acts_in_compiles_with_a_warning(built, tmp_path):
    policy, project = programs.cost_policy(200), copy_of(built("full"), tmp_path / "source")
    policy.save(tmp_path / "policy")
    assert json.loads(policy.to_bytes())["version"] == 1
    assert "format 1 wasn't made for LTO" in project.build(tmp_path / "policy")
    assert size(project.app) == foretold(built("full"), policy) != size(built("full").app)


def test_a_link_needs_lld_but_no_flto(built, tmp_path):
    project = dataclasses.replace(built("full"), folder=tmp_path / "source")
    network_policy("full").save(tmp_path / "policy")
    project.build(tmp_path / "policy")
    expected = size(project.app)
    bare = [word for word in project.link if word != "-flto"]
    run(LAUNCHER, *bare, cwd=project.folder, policy=tmp_path / "policy")
    assert size(project.app) == expected
    argv = [LAUNCHER, *project.link, "-fuse-ld=bfd"]
    said = run(*argv, cwd=project.folder, policy=tmp_path / "policy", check=False).stderr
    assert "Add -fuse-ld=lld" in said


def test_another_clang_gets_a_warning_and_the_options_that_it_has(tmp_path):
    config = Configuration("plain", options=("-opt-disable=licm", "-inline-threshold=200"))
    Policy((), (), "clang version 22.1.8", config=config).save(tmp_path / "policy")
    (tmp_path / "unit.cpp").write_text(programs.source(1))
    argv = [require("clang-19"), "-Oz", "-c", "unit.cpp"]
    said = run(LAUNCHER, *argv, cwd=tmp_path, policy="policy").stderr
    assert "made with clang 22, and this is clang 19" in said
    run(*argv, "-mllvm", "-inline-threshold=200", "-o", "plain.o", cwd=tmp_path)
    assert (tmp_path / "unit.o").read_bytes() == (tmp_path / "plain.o").read_bytes()


@pytest.mark.parametrize(("kind", "generator"), [("plain", "Unix Makefiles"), ("full", "Ninja")])
@pytest.mark.thorough
def test_the_cmake_file_applies_a_policy_and_follows_it(built, tmp_path, kind, generator):
    source, original = tmp_path / "my project", built(kind)
    projects.write_sources(source)
    (source / "CMakeLists.txt").write_text(_CMAKE)
    (source / "lib" / "CMakeLists.txt").write_text(_LIBRARY)
    flags = " ".join(original.common[1:])
    env = {"CC": "clang-22", "CXX": "clang-22", "CFLAGS": flags, "CXXFLAGS": flags}
    env["LDFLAGS"] = " ".join(projects.COLLECTED)
    export(Policy((), (), config=Configuration(kind)), "cmake", source / "size $x")
    settings = ["-G", generator, f"-DMLCOMPOPT_CC={LAUNCHER}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    run(require("cmake"), "-Bbuild", *settings, cwd=source, env=env)
    run("cmake", "--build", "build", cwd=source)
    extracted = api.extract(source / "build", tmp_path / "corpus", program=source / "build/app")
    corpus, sizes = open_corpus(extracted), []
    for policy in (flags_policy(kind), flags_policy(kind, inline=False), network_policy(kind)):
        export(fitted(policy, corpus), "cmake", source / "size $x")
        commands = run("cmake", "--build", "build", "--verbose", cwd=source).stdout
        assert ("mlcompopt-cc" in commands) == bool(policy.layers)
        sizes.append(size(source / "build" / "app"))
        assert sizes[-1] == foretold(original, policy)
    assert len(set(sizes)) == 3


def test_the_cmake_file_steps_aside_in_another_kind_of_build(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(app C)\nadd_executable(app main.c)\n"
        "include(mlcompopt.cmake)\nmlcompopt_apply(app)\n"
    )
    env = {"CC": require("clang-22"), "LDFLAGS": "-fuse-ld=lld"}

    def fits(kind, *settings):
        export(flags_policy(kind), "cmake", tmp_path)
        run(require("cmake"), "-Bbuild", *settings, cwd=tmp_path, env=env)
        return "steps aside" not in run("cmake", "--build", "build", cwd=tmp_path).stderr

    assert fits("plain") and not fits("full")
    assert fits("thin", "-DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON") and not fits("plain")


def test_exports_refuse_what_they_cant_hold(tmp_path):
    with pytest.raises(UserError, match="--nonetwork"):
        export(network_policy("full"), "flags", tmp_path)
    with pytest.raises(UserError, match="no network"):
        export(flags_policy("full"), "plugin", tmp_path)


def test_evaluate_gates_on_size_loss_and_staleness(tmp_path):
    project = Project(tmp_path / "source", "full")
    project.build()
    corpus, own = project.extract(tmp_path / "corpus"), size(project.app)
    Policy((), (), config=Configuration("full")).save(tmp_path / "none")
    network_policy("full", 2000).save(tmp_path / "eager")

    def complaint(policy, *flags):
        paths = f"--data_path={corpus.path}", f"--policy_path={tmp_path / policy}"
        done = mlcompopt("evaluate", *paths, "--num_workers=1", *flags, check=False)
        assert f"{own:,}" in done.stdout and "estimate" not in done.stdout
        return done.stderr.rpartition("mlcompopt: ")[2] if done.returncode else ""

    assert complaint("none", "--strict", f"--max_size={own}") == ""
    (project.folder / "support.c").write_text("")
    said = complaint("eager", "--strict", f"--max_size={own}")
    assert "over --max_size" in said and "larger than with no policy" in said and "stale" in said


def test_a_corpus_without_its_link_gives_estimates_with_a_warning(built, tmp_path):
    corpus = shutil.copytree(built("full").corpus.path, tmp_path / "corpus")
    (corpus / "build.json").unlink()
    programs.cost_policy(30).save(tmp_path / "policy")
    flags = f"--data_path={corpus}", f"--policy_path={tmp_path / 'policy'}", "--num_workers=1"
    said = " ".join(mlcompopt("evaluate", *flags).stdout.split())
    assert "are estimates" in said and "the build uses LTO and section flags" in said
