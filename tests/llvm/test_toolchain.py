import os

import pytest

from mlcompopt.errors import UserError
from mlcompopt.llvm import find_toolchain
from tests.support import require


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
    [("exit 0", "asked for no advice"), ("echo unknown option; exit 1", "unknown option")],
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
