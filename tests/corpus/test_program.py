"""Extracting a program: its link is found, stored and replayed."""

import json
import shlex
import shutil
import sys

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.builds import DatabaseCapture
from mlcompopt.corpus.freshness import staleness
from mlcompopt.toolchains.archive import Member, archive_of, read_archive
from tests import projects
from tests.deploy.helpers import run
from tests.projects import MODULES, Project
from tests.support import mlcompopt, require
from tests.watching import kit

_CMAKE = """cmake_minimum_required(VERSION 3.16)
project(app C CXX ASM)
add_library(units STATIC lib/unit2.cpp lib/unit3.cpp lib/unit4.cpp)
add_library(other SHARED lib/unit4.cpp)
set_target_properties(other PROPERTIES VERSION 1.2 BUILD_RPATH /usr/lib)
add_subdirectory(app)
"""
_CMAKE_APP = """add_executable(app ../main.cpp ../support.c ../unit1.cpp ../seven.s)
target_link_libraries(app units)
add_custom_command(TARGET app POST_BUILD COMMAND cmake -E copy app app.copy)
"""
_MESON = """project('app', 'c', 'cpp')
units = static_library('units', 'lib/unit2.cpp', 'lib/unit3.cpp', 'lib/unit4.cpp')
executable('app', 'main.cpp', 'support.c', 'unit1.cpp', 'seven.s', link_with: units)
"""
_CLANG = {"CC": "clang-22", "CXX": "clang++-22", "CFLAGS": "-Oz", "CXXFLAGS": "-Oz"}


def names(corpus):
    return {module.name for module in corpus.modules}


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
@pytest.mark.thorough(after=1)
def test_finds_the_links_of_a_cmake_build(tmp_path, generator):
    source = tmp_path / "my project"
    projects.write_sources(source)
    (source / "CMakeLists.txt").write_text(_CMAKE)
    (source / "app").mkdir()
    (source / "app" / "CMakeLists.txt").write_text(_CMAKE_APP)
    env = {**_CLANG, "LDFLAGS": "-fuse-ld=lld -s -Wl,-Map=app.map"}
    settings = ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DCMAKE_NINJA_FORCE_RESPONSE_FILE=1"]
    run(require("cmake"), "-G", generator, "-Bbuild", *settings, cwd=source, env=env)
    run("cmake", "--build", "build", cwd=source)
    build = source / "build"
    if generator == "Ninja":  # Its compiles have response files too, which a build deletes.
        run("cmake", "--build", "build", "--clean-first", "--", "-d", "keeprsp", cwd=source)
        (build / "CMakeFiles" / "app.rsp").unlink()
    before = {path: path.stat().st_mtime_ns for path in build.rglob("*")}

    for program, modules in (("app/app", MODULES), ("libother.so", {"unit4.cpp"})):
        flags = f"--compile_commands={build}", f"--program={build / program}"
        said = mlcompopt("extract", *flags, f"--output_dir={tmp_path / 'corpus'}").stdout
        assert f"{projects.size(build / program):,} bytes of text and data, the same as" in said
        assert names(open_corpus(tmp_path / "corpus")) == modules
    assert before == {path: path.stat().st_mtime_ns for path in build.rglob("*")}
    with pytest.raises(UserError, match=r"Nothing in the build .* --link_command"):
        DatabaseCapture(build, [build / "libunits.a"]).extract(tmp_path / "corpus")


@pytest.mark.thorough
def test_finds_the_link_of_a_meson_build_through_a_thin_library(tmp_path):
    projects.write_sources(tmp_path)
    (tmp_path / "meson.build").write_text(_MESON)
    meson = [sys.executable, "-m", "mesonbuild.mesonmain", "setup", "build", "--buildtype=plain"]
    run(*meson, cwd=tmp_path, env={**_CLANG, "CC_LD": "lld", "CXX_LD": "lld"})
    run(require("ninja"), "-Cbuild", cwd=tmp_path)
    build = tmp_path / "build"
    assert (build / "libunits.a").read_bytes().startswith(b"!<thin>")
    (program,) = DatabaseCapture(build, [build / "app"]).extract(tmp_path / "corpus").programs
    assert program.size == program.own_size == projects.size(build / "app")
    assert names(open_corpus(tmp_path / "corpus")) == MODULES


def test_says_how_and_why_a_gcc_build_differs(tmp_path):
    project = Project(tmp_path / "source", "full", "g++", link_flags=["-Wl,--gc-sections"])
    project.common = [word.replace("g++", "gcc") for word in project.common]
    project.build()
    flags = f"--compile_commands={project.folder}", f"--link_command={shlex.join(project.link)}"
    done = mlcompopt("extract", *flags, f"--output_dir={tmp_path / 'corpus'}", "--clang_path=wheel")
    size = json.loads((tmp_path / "corpus" / "extraction.json").read_text())["programs"][0]["size"]
    assert f"That is {abs(size - projects.size(project.app)):,} bytes" in done.stderr
    assert "compiled by GCC" in done.stderr


def test_measures_an_image_that_overflows_its_flash(tmp_path):
    project = Project(tmp_path / "source", firmware=True)
    project.build()
    size = projects.size(project.app)
    script = project.folder / "board.ld"
    script.write_text(script.read_text().replace("256K", "512"))
    assert "will not fit" in project.build(check=False)
    project.extract(tmp_path / "corpus")
    (program,) = project.extraction.programs
    assert size <= program.size <= size + 8 and program.own_size is None  # It counts padding.
    assert program.overflow["FLASH"] == program.size - 512


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ("clang-22 main.cpp.o missing.o -o app", "can't be replayed: .*missing.o"),
        ("clang-22 main.cpp.o -lmissing -o app", "cannot find -lmissing"),
        ("clang-22 main.cpp.o -o app", "undefined reference"),
        ("clang-22 main.cpp -o app", "would compile as well"),
        ("clang-22 -r main.cpp.o -o all.o", "would not link a program"),
        ("no-such-linker main.cpp.o", "no-such-linker can't be run"),
        ("clang-22 'main.cpp.o", "unclosed quote"),
        ("clang-22 -shared -lm -o app", "No entry of the compilation database"),
    ],
)
def test_a_link_that_cant_be_replayed_leaves_the_old_corpus(built, tmp_path, link, message):
    corpus = shutil.copytree(built("plain").corpus.path, tmp_path / "corpus")
    with pytest.raises(UserError, match=message):
        DatabaseCapture(built("plain").folder, link_command=link).extract(corpus)
    assert open_corpus(corpus).link_digest == built("plain").corpus.link_digest


@pytest.mark.parametrize("flag", ["-fwhole-program-vtables", "-fsanitize=cfi"])
def test_refuses_what_needs_the_passes_of_lld(tmp_path, flag):
    flags = [flag, "-fvisibility=hidden", "-fno-sanitize-ignorelist"]
    project = Project(tmp_path / "source", "full", flags=flags)
    project.build()
    with pytest.raises(UserError, match=f"built with {flag}"):
        project.extract(tmp_path / "corpus")


def test_tells_when_it_is_stale_and_outlives_its_sources(tmp_path):
    project = Project(tmp_path / "source", firmware=True)
    project.build()
    corpus = project.extract(tmp_path / "corpus")
    for name in ("unit1.cpp", "board.ld"):
        path, text = project.folder / name, (project.folder / name).read_text()
        path.write_text(f"/* edited */{text}")
        assert f"{name} has changed" in staleness(corpus)
        path.write_text(text)
        assert staleness(corpus) is None

    for source in project.folder.rglob("*.c*"):
        source.unlink()
    flags = f"--compile_commands={tmp_path}", f"--output_dir={corpus.path}"
    entry = {"directory": str(project.folder), "file": "main.cpp", "command": "cc -c main.cpp"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    assert mlcompopt("extract", *flags, check=False).returncode == 1
    assert open_corpus(corpus.path).link_digest == corpus.link_digest
    assert all(module.bitcode.exists() for module in corpus.modules)


def test_mlgo_utils_combines_it(built, tmp_path):
    from mlgo.corpus.combine_training_corpus_lib import combine_corpus

    shutil.copytree(built("full").corpus.path, tmp_path / "app")
    combine_corpus(str(tmp_path))
    assert names(open_corpus(tmp_path)) == {f"app/{name}" for name in MODULES}


def test_libraries_keep_their_members(tmp_path):
    members = [Member("a.o", b"odd"), Member("a.o", b""), Member("a very long name é.o", b"even")]
    (tmp_path / "lib.a").write_bytes(archive_of(members))
    assert read_archive(tmp_path / "lib.a") == members
    listed = run(require("llvm-ar"), "t", "lib.a", cwd=tmp_path).stdout
    assert listed.splitlines() == [member.name for member in members]


def test_finds_the_link_of_any_configuration_behind_a_pre_link_command(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(app C)\nadd_executable(app main.c)\n"
        "add_custom_command(TARGET app PRE_LINK COMMAND clang-22 -c ../main.c -o stamp.o)\n"
    )
    configure = "-GNinja Multi-Config", "-Bbuild", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    configure += ("-DCMAKE_CONFIGURATION_TYPES=Debug;MinSizeRel",)
    run(require("cmake"), *configure, cwd=tmp_path, env={**_CLANG, "LDFLAGS": "-fuse-ld=lld"})
    run("cmake", "--build", "build", "--config", "MinSizeRel", cwd=tmp_path)
    capture = DatabaseCapture(tmp_path / "build", [tmp_path / "build/MinSizeRel/app"])
    result = capture.extract(tmp_path / "corpus")
    (program,) = result.programs
    assert result.levels == {"-Os": 1} and program.size == program.own_size


def extract_alone(folder, name, text, flags, link=None):
    (folder / name).write_text(text)
    argv = [require("clang-22"), "-Oz", *flags, "-c", name, "-o", "unit.o"]
    entry = {"directory": str(folder), "file": name, "arguments": argv}
    (folder / "compile_commands.json").write_text(json.dumps([entry]))
    for command in filter(None, [argv, link]):
        run(*command, cwd=folder)
    link_command = link and shlex.join(link)
    return DatabaseCapture(folder, (), link_command, clang_path="clang-22").extract(folder / "c")


def test_secure_entries_and_their_veneers_are_measured(tmp_path):
    source = (
        "void _start(void) {}\n__attribute__((cmse_nonsecure_entry)) int gate(int x) { return x; }"
    )
    flags = ["--target=thumbv8m.main-none-eabi", "-mcmse", "-ffunction-sections"]
    link = [require("ld.lld-22"), "unit.o", "--gc-sections", "--cmse-implib", "--out-implib=gate.o"]
    link += ["--section-start=.gnu.sgstubs=0x80000", "-o", "app"]
    (program,) = extract_alone(tmp_path, "unit.c", source, flags, link).programs
    assert program.size == kit.size(tmp_path / "app") > 32


def test_a_module_interface_is_taken(tmp_path):
    source = "export module m;\nexport int twice(int x) { return 2 * x; }\n"
    result = extract_alone(tmp_path, "m.cppm", source, ["-std=c++20", "-fmodule-output=m.pcm"])
    assert (result.modules, result.skipped, result.dropped_flags) == (1, [], {})
