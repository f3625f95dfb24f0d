"""The CMake file builds what the launcher does, however CMake is told; exports stay small."""

import dataclasses
import re

import pytest

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.deploy.exporting import export
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.toolchains.configuration import Configuration, Kind, Unit
from mlcompopt.toolchains.policy import Policy
from tests.deploy.helpers import LAUNCHER, run
from tests.measuring import fitted
from tests.support import require

_PIPELINES = {"plain": "", "thin": "forceattrs,thinlto<Oz>", "full": "default<Oz>"}
_SOURCE = """extern volatile int noise;
static int tiny_{0}(int x) {{ return x + 1; }}
int big_{0}(int x) {{ noise = x; noise *= x; noise ^= x; noise /= x; noise -= x; return noise; }}
int run_{0}(int x) {{ return big_{0}(tiny_{0}(x)) + big_{0}(noise); }}
"""
_MAIN = """volatile int noise = 3; int run_a(int), run_b(int);
int main(void) { return run_a(noise) * run_b(noise) == 12345; }"""
_APP = "add_executable(app main.c a.c b.c)\n"
_FULL = "add_compile_options(-flto)\nadd_link_options(-flto)\n"


def policy_for(kind, **more):
    config = Configuration(
        Kind(kind),
        answers={"big_a": True, "big_b": True, "a;b": True, "a]b": False, "absent": True},
        pipeline=_PIPELINES[kind],
        prelink_options=("-inline-threshold=-20000",) * (kind != "plain"),
    )
    return Policy((), (), "clang version 22.1.8", config=config._replace(**more))


def build(folder, lists, policy, into="build", generator="Ninja", clang="clang-22", launcher=None):
    """Builds with the policy's CMake file, or else by the launcher. Returns what was said."""
    for name in "ab":
        (folder / f"{name}.c").write_text(_SOURCE.format(name))
    (folder / "p].c").write_text(_SOURCE.format("p"))
    (folder / "main.c").write_text(_MAIN)
    if policy:
        export(policy, "cmake", folder)
        policy.save(folder / "policy")
    applying = "include(mlcompopt.cmake)\nmlcompopt_apply(app)\n" if policy and not launcher else ""
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nset(CMAKE_C_COMPILER_WORKS ON)\nproject(app C)\n"
        f"add_compile_options(-Oz)\nadd_link_options(-fuse-ld=lld)\n{lists}\n{applying}"
    )
    settings = [f"-DCMAKE_C_{step}_LAUNCHER={launcher or ''}" for step in ("COMPILER", "LINKER")]
    env = {"CC": require(clang)}
    said = run(require("cmake"), "-G", generator, "-B", into, *settings, cwd=folder, env=env).stderr
    done = run("cmake", "--build", into, "-j1", cwd=folder, policy=folder / "policy")
    return said + done.stdout + done.stderr


def fitted_in(folder, lists, policy, into="build", *how):
    """The policy, as if it had been made for this build."""
    build(folder, f"set(CMAKE_EXPORT_COMPILE_COMMANDS ON)\n{lists}", None, into, *how)
    corpus = api.extract(folder / into, folder / "corpus", program=folder / into / "app")
    return fitted(policy, open_corpus(corpus))


def callees(binary):
    facts = BinaryFacts.of(binary.read_bytes())
    return {facts.nodes[each].names[0] for node in facts.nodes for each in node.uses}


@pytest.mark.parametrize(
    ("kind", "lists"),
    [
        ("plain", f"set(CMAKE_UNITY_BUILD ON)\n{_APP}"),
        (
            "plain",
            "add_library(sdk INTERFACE)\ntarget_sources(sdk INTERFACE b.c)\n"
            "add_executable(app main.c a.c)\ntarget_link_libraries(app sdk)",
        ),
        ("plain", f'add_compile_options("$<$<CONFIG:Other>:-flto>")\n{_APP}'),
        ("full", f'add_compile_options("$<$<NOT:$<CONFIG:Other>>:-flto>")\n{_APP}'),
        (
            "thin",
            f"set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)\nadd_link_options(-flto=full)\n{_APP}",
        ),
        (
            "full",
            f"add_library(native b.c)\n{_FULL}add_executable(app main.c a.c)\n"
            'target_link_libraries(app "$<$<BOOL:ON>:native>")',
        ),
    ],
    ids=["unity", "interface", "inactive", "active", "ipo", "mixed"],
)
@pytest.mark.thorough(after=2)
def test_the_cmake_file_builds_what_the_launcher_does(tmp_path, kind, lists):
    policy = fitted_in(tmp_path, lists, policy_for(kind))
    said = build(tmp_path, lists, policy)
    assert "mlcompopt" not in said and "CSV" not in said
    made = (tmp_path / "build/app").read_bytes()
    left = callees(tmp_path / "build/app") & {"big_a", "big_b", "tiny_a", "tiny_b"}
    assert left == ({"big_b"} if "native" in lists else set())
    build(tmp_path, lists, policy, launcher=LAUNCHER)
    assert (tmp_path / "build/app").read_bytes() == made


def test_an_earlier_link_of_the_same_code_gets_the_policy_too(tmp_path):
    lists = f"""{_FULL}add_library(code OBJECT main.c a.c b.c)
        add_executable(first $<TARGET_OBJECTS:code>)
        add_custom_command(OUTPUT table.c COMMAND touch table.c DEPENDS first)
        add_executable(app table.c)\ntarget_link_libraries(app code)
        add_executable(apart ${{CMAKE_SOURCE_DIR}}/p].c)
        target_link_options(apart PRIVATE -Wl,-e,run_p,-z,undefs -nostdlib)"""
    build(tmp_path, lists, policy_for("full", options=("-inline-threshold=900",)))
    first, second = (
        BinaryFacts.of((tmp_path / "build" / n).read_bytes()) for n in ("first", "app")
    )
    assert [(n.names, n.start) for n in first.nodes] == [(n.names, n.start) for n in second.nodes]
    assert "big_a" not in callees(tmp_path / "build/app")
    assert "big_p" in callees(tmp_path / "build/apart")


@pytest.mark.parametrize(
    ("generator", "clang"), [("Ninja", "clang-22"), ("Unix Makefiles", "clang-19")]
)
@pytest.mark.thorough(after=1)
def test_names_and_paths_stay_text(tmp_path, generator, clang):
    # CMake itself crashes on that name with Makefiles.
    sources = ["main.c", *(["p].c"] if generator == "Ninja" else []), "a.c", "b.c"]
    lists = "add_executable(app)" + "".join(f'\ntarget_sources(app PRIVATE "{s}")' for s in sources)
    own = {"it's $(x) .c": ("-no-such-option",), "a.c": ("-inline-threshold=-20000",)}
    answers = {"a;b": True, "a]=]b": False, "big_b": True, "big_p": True}
    how = "k.b>x", generator, clang
    policy = fitted_in(
        tmp_path, lists, policy_for("plain", file_options=own, answers=answers), *how
    )
    units = {**policy.config.units, "it's $(x) .c": Unit(digest="1-2", functions=(*answers,))}
    config = policy.config._replace(units=units, file_options=own, answers=answers)
    build(tmp_path, lists, dataclasses.replace(policy, config=config), *how)
    left = callees(tmp_path / "k.b>x/app") & {"big_b", "big_p", "tiny_a", "tiny_b"}
    assert left == {"tiny_a"}
    (folder,) = (tmp_path / "k.b>x/mlcompopt").iterdir()
    assert Policy.load(folder).config.answers == answers


def test_two_policies_for_one_library_are_refused(tmp_path):
    export(policy_for("plain", answers={}), "cmake", tmp_path / "other")
    lists = """add_library(code a.c b.c)\nadd_executable(app main.c)\nadd_executable(second main.c)
        target_link_libraries(app code)\ntarget_link_libraries(second code)
        include(other/mlcompopt.cmake)\nmlcompopt_apply(second)"""
    with pytest.raises(AssertionError, match="has another policy"):
        build(tmp_path, lists, policy_for("plain"))


@pytest.mark.parametrize("form", ["cmake", "flags"])
def test_answers_are_written_once(tmp_path, form):
    policy = policy_for(
        "plain",
        answers={f"function{n}": n % 2 == 0 for n in range(5000)},
        file_options={f"dir/file{n}.c": ("-disable-lsr",) for n in range(400)},
    )
    export(policy, form, tmp_path)
    written = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert written < 6 * len(policy.to_bytes())
    if form == "cmake":  # Its time for one argument is quadratic.
        arguments = re.findall(
            r"(?s)\[(=+)\[(.*?)\]\1\]", (tmp_path / "mlcompopt.cmake").read_text()
        )
        assert 0 < max(len(text) for _, text in arguments) < 10_000
