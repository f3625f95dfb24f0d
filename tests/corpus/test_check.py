import dataclasses
import shutil

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.check import Problem, check
from mlcompopt.llvm import find_toolchain
from mlcompopt.llvm.bitcode import producer_version
from tests import programs
from tests.corpus.support import describe, run
from tests.support import mlcompopt, require


def problems(folder, toolchain, timeout=120):
    verdict = check(open_corpus(folder), toolchain, workers=2, timeout=timeout)
    return {(finding.module, finding.problem) for finding in verdict.findings}


def test_each_kind_of_problem_is_told_apart(tmp_path, toolchain):
    def add(name, source, made_at="-Oz", flag="-Oz"):
        (tmp_path / f"{name}.cpp").write_text(source)
        front_end = [made_at, "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
        run(*toolchain.driver, *front_end, f"{name}.cpp", cwd=tmp_path)
        (tmp_path / f"{name}.cmd").write_text(f"{flag}\0")

    add("good", programs.source(0))
    add("quiet", "int x = 1;")
    add("fast", programs.source(1), flag="-O2")
    add("made_fast", programs.source(2), made_at="-O2")
    add("bad_flag", programs.source(3), flag="-fno-such-flag")
    good = (tmp_path / "good.bc").read_bytes()
    copies = {"copy": good, "cut": good[:2000], "text": b"hello", "empty": b"", "no_flags": good}
    for name, content in copies.items():
        (tmp_path / f"{name}.bc").write_bytes(content)
        (tmp_path / f"{name}.cmd").write_text("" if name == "no_flags" else "-Oz\0")
    expected = {
        "quiet": Problem.SILENT,
        "fast": Problem.LEVEL,
        "made_fast": Problem.LEVEL,
        "bad_flag": Problem.FAILS,
        "copy": Problem.DUPLICATE,
        "gone": Problem.MISSING,
        "good": Problem.DUPLICATE,
        **dict.fromkeys(["cut", "text", "empty", "no_flags"], Problem.CORRUPT),
    }
    assert problems(describe(tmp_path, ["good", *expected]), toolchain) == set(expected.items())
    assert f"version {producer_version(tmp_path / 'good.bc')}." in toolchain.version


def test_bitcode_from_a_newer_compiler(held_out_corpus):
    found = problems(held_out_corpus, find_toolchain(require("clang-19")))
    assert [problem for _, problem in found] == [Problem.TOO_NEW] * 4


def test_a_compile_that_hangs_is_a_finding(tmp_path, wheel, train_corpus):
    shutil.copy(train_corpus / "unit0.bc", tmp_path)
    describe(tmp_path, ["unit0"], global_command_override=["-Oz"])
    hanging = dataclasses.replace(wheel, driver=("sh", "-c", "exec sleep 600"))
    assert problems(tmp_path, hanging, timeout=0.5) == {("unit0", Problem.FAILS)}


def test_the_command_fails_only_on_what_stops_training(held_out_corpus, tmp_path):
    folder = shutil.copytree(held_out_corpus, tmp_path / "corpus")
    command = ["check", f"--data_path={folder}", "--clang_path=wheel"]
    assert mlcompopt(*command).stdout.startswith("4 of 4 modules can be trained on")
    (folder / "unit101.bc").unlink()
    done = mlcompopt(*command, check=False)
    assert done.returncode == 1
    assert "unit101: there is no file unit101.bc" in done.stdout


def test_gin_adds_deletes_and_replaces_flags(held_out_corpus, tmp_path):
    shutil.copy(held_out_corpus / "unit100.bc", tmp_path)
    describe(tmp_path, ["unit100"], global_command_override=["-O2", "-fnone", "-fvisibility=none"])
    edits = [
        "FlagEdits.add = ['-Oz']",
        "FlagEdits.delete = ['-fnone']",
        "FlagEdits.replace = {'-fvisibility': 'hidden'}",
    ]
    (tmp_path / "edits.gin").write_bytes("\r\n".join(edits).encode("utf-8-sig"))
    flags = [f"--data_path={tmp_path}", "--clang_path=wheel", f"--gin_files={tmp_path}/edits.gin"]
    assert mlcompopt("check", *flags).stdout.startswith("1 of 1 modules can be trained on")
