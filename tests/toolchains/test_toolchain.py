import os
import subprocess
import sys

import psutil
import pytest

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests.support import require, wait_until


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_compilers_share_their_features_but_not_their_identity(toolchain, wheel):
    assert toolchain.features == wheel.features
    assert (toolchain.identity == wheel.identity) == (toolchain.request == "wheel")
    assert find_toolchain(toolchain.request) == toolchain


def test_the_probe_finds_clang_19s_misplaced_label(toolchain):
    assert toolchain.labels_are_sound == ("version 19" not in toolchain.version)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("exit 0", "asked for no advice"),
        ("echo unknown option; exit 1", "unknown option"),
        ("echo Debian clang version 14.0.6", "clang 14, which is too old.*clang 19 or later"),
    ],
)
def test_an_unfit_compiler_is_refused_with_what_would_work(tmp_path, body, cause):
    with pytest.raises(UserError, match=f"(?s){cause}.*--clang_path=wheel"):
        find_toolchain(script(tmp_path / "cc", body))


def test_a_missing_compiler_is_refused(tmp_path):
    with pytest.raises(UserError, match="no program"):
        find_toolchain(str(tmp_path / "clang"))


def test_an_unfit_clang_on_path_gives_way_to_the_wheel(tmp_path, monkeypatch):
    script(tmp_path / "clang", "exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_toolchain().request == "wheel"


def test_a_fit_clang_on_path_is_preferred(tmp_path, monkeypatch):
    os.symlink(require("clang-19"), tmp_path / "clang")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "version 19" in find_toolchain().version


def test_an_untested_clang_is_used_only_when_asked_for(tmp_path, monkeypatch):
    older = '[ "$1" = --version ] && echo Ubuntu clang version 18.1.3 && exit'
    script(tmp_path / "clang", f'{older}\nexec {require("clang-19")} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_toolchain().request == "wheel"
    assert find_toolchain("clang").major_version == 18


def test_a_full_disk_does_not_choose_the_compiler(tmp_path, monkeypatch):
    script(tmp_path / "clang", "echo error: No space left on device; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MachineError, match="No space left"):
        find_toolchain()


def test_a_compiler_that_hangs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("mlcompopt.toolchains.llvm.clang._PROBE_SECONDS", 0.1)
    with pytest.raises(UserError, match="ran for over"):
        find_toolchain(script(tmp_path / "cc", "sleep 600"))


def test_a_kill_during_the_trial_leaves_nothing(tmp_path):
    scratch, started = tmp_path / "scratch", tmp_path / "started"
    scratch.mkdir()
    compiler = script(
        tmp_path / "cc", f'[ "$1" = --version ] || {{ sleep 600 & : >{started}; wait; }}'
    )
    code = (
        f"from mlcompopt.toolchains.llvm.clang import find_toolchain; find_toolchain({compiler!r})"
    )
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as owner:
        wait_until(started.exists)
        children = psutil.Process(owner.pid).children(recursive=True)
        assert len(children) == 3 and list(scratch.iterdir())
        owner.kill()

    def is_dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_dead, children)))
    assert not list(scratch.iterdir())
