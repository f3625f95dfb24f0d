import shutil

import pytest

from mlcompopt.base.errors import MachineError
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.check import check
from mlcompopt.corpus.inspection import Flaw
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.bitcode import producer_version
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import programs
from tests.corpus.support import describe, run
from tests.support import mlcompopt, require


def problems(folder, toolchain, timeout=120):
    verdict = check(open_corpus(folder), toolchain, workers=2, timeout=timeout)
    return {(finding.module, finding.flaw) for finding in verdict.findings}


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
        "quiet": Flaw.SILENT,
        "fast": Flaw.LEVEL,
        "made_fast": Flaw.LEVEL,
        "bad_flag": Flaw.FAILS,
        "copy": Flaw.DUPLICATE,
        "gone": Flaw.MISSING,
        "good": Flaw.DUPLICATE,
        **dict.fromkeys(["cut", "text", "empty", "no_flags"], Flaw.CORRUPT),
    }
    assert problems(describe(tmp_path, ["good", *expected]), toolchain) == set(expected.items())
    assert f"version {producer_version(tmp_path / 'good.bc')}." in toolchain.version


def test_other_formats_mixed_targets_and_the_longest_name(tmp_path, wheel):
    (tmp_path / "a.c").write_text("static int g(int x) { return x; } int f(int x) { return g(x); }")
    targets = ["x86_64-linux", "aarch64-linux", "aarch64-none-elf", "wasm32", "arm64-apple-macos"]
    for target in targets:
        front_end = ["-Oz", "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "a.c"]
        run(*wheel.driver, f"--target={target}", *front_end, "-o", f"{target}.bc", cwd=tmp_path)
        (tmp_path / f"{target}.cmd").write_text(f"-Oz\0--target={target}\0")
    assert problems(describe(tmp_path, [*targets, "n" * 4096]), wheel) == {
        ("x86_64-linux", Flaw.TARGET),
        ("wasm32", Flaw.NOT_ELF),
        ("arm64-apple-macos", Flaw.NOT_ELF),
        ("n" * 4096, Flaw.MISSING),
    }


def failing_clang(folder, fault):
    """A real clang, until it is given the corpus's module."""
    path = folder / "clang"
    path.write_text(
        f'#!/bin/sh\ncase "$*" in *unit0*) {fault} ;; esac\nexec {require("clang-22")} "$@"\n'
    )
    path.chmod(0o755)
    return find_toolchain(str(path))


def test_a_full_disk_is_no_finding(tmp_path, wheel, train_corpus, monkeypatch):
    shutil.copy(train_corpus / "unit0.bc", tmp_path)
    describe(tmp_path, ["unit0"], global_command_override=["-Oz"])
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    full = failing_clang(tmp_path, "echo error: No space left on device >&2; exit 1")
    with pytest.raises(MachineError, match="No space left"):
        problems(tmp_path, full)


def test_bitcode_from_a_newer_compiler(held_out_corpus):
    found = problems(held_out_corpus, find_toolchain(require("clang-19")))
    assert [problem for _, problem in found] == [Flaw.TOO_NEW] * 4


def test_a_compile_that_hangs_is_a_finding(tmp_path, wheel, train_corpus):
    shutil.copy(train_corpus / "unit0.bc", tmp_path)
    describe(tmp_path, ["unit0"], global_command_override=["-Oz"])
    hanging = failing_clang(tmp_path, "exec sleep 600")
    assert problems(tmp_path, hanging, timeout=0.5) == {("unit0", Flaw.FAILS)}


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
