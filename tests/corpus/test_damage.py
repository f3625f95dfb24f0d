"""A damaged or oversized file is refused, by name."""

import json

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_JSON_PARTS, MAX_RECORD_BYTES
from mlcompopt.corpus.builds import DatabaseCapture
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.history import read_reports
from tests.deploy.helpers import run
from tests.support import require


@pytest.mark.parametrize(("flags", "length"), [("", 300), ("-flto", 900)])
def test_a_library_that_is_cut_short(tmp_path, flags, length):
    (tmp_path / "main.c").write_text("int g(int); int main() { return g(1); }")
    (tmp_path / "g.c").write_text("int g(int x) { return x - 1; }")
    clang = [require("clang-22"), "-Oz", *flags.split()]
    run(*clang, "-c", "main.c", "g.c", cwd=tmp_path)
    run(require("llvm-ar-22"), "rcs", "libg.a", "g.o", cwd=tmp_path)
    entries = [
        {"directory": str(tmp_path), "file": name, "arguments": [*clang, "-c", name]}
        for name in ("main.c", "g.c")
    ]
    (tmp_path / "compile_commands.json").write_text(json.dumps(entries))
    (tmp_path / "libg.a").write_bytes((tmp_path / "libg.a").read_bytes()[:length])
    link = " ".join([*clang, "-fuse-ld=lld main.o libg.a -o app"])
    with pytest.raises(UserError, match=r"libg.a: .*truncated"):
        DatabaseCapture(tmp_path, link_command=link).extract(tmp_path / "corpus")


@pytest.mark.parametrize("parts", [MAX_JSON_PARTS, MAX_RECORD_BYTES // 3])
def test_a_policy_of_very_many_parts(tmp_path, parts):
    (tmp_path / "policy.json").write_text("[" + "[]," * parts + "[]]")
    with pytest.raises(UserError, match=r"policy.json .*past the limit of"):
        Policy.load(tmp_path)


def test_a_log_with_a_vast_line(tmp_path, caplog):
    (tmp_path / "validation.jsonl").write_text("[" + "0," * (MAX_RECORD_BYTES // 2) + "0]\n")
    assert not list(read_reports(tmp_path)) and "validation.jsonl" in caplog.text
