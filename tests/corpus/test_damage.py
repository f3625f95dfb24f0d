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


@pytest.mark.parametrize(
    ("flags", "file", "length"),
    [
        ("", "main.o", 300),
        ("", "main.o", 3),
        ("-flto", "main.o", 300),
        ("", "libg.a", 300),
        ("-flto", "libg.a", 900),
    ],
)
def test_an_input_of_the_link_that_is_cut_short(tmp_path, flags, file, length):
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
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:length])
    link = " ".join([*clang, "-fuse-ld=lld main.o libg.a -o app"])
    with pytest.raises(UserError, match=rf"can't read \S*{file}"):
        DatabaseCapture(tmp_path, link_command=link).extract(tmp_path / "corpus")


@pytest.mark.parametrize("parts", [MAX_JSON_PARTS, MAX_RECORD_BYTES // 3])
def test_a_policy_of_very_many_parts(tmp_path, parts):
    (tmp_path / "policy.json").write_text("[" + "[]," * parts + "[]]")
    with pytest.raises(UserError, match=r"policy.json .*past the limit of"):
        Policy.load(tmp_path)


def test_a_log_with_a_vast_line(tmp_path, caplog):
    (tmp_path / "validation.jsonl").write_text("[" + "0," * (MAX_RECORD_BYTES // 2) + "0]\n")
    assert not list(read_reports(tmp_path)) and "validation.jsonl" in caplog.text
