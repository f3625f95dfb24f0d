import codecs
import os
import resource
import subprocess
import sys

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json, read_text, write_atomically, write_json

TEXT = '{\n "naïve": [1, "世界"]\n}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_ordinary_spellings_read_as_the_clean_one(tmp_path, mark, encoding, newline):
    path = tmp_path / "a.json"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT
    assert read_json(path) == {"naïve": [1, "世界"]}


def test_bytes_that_are_not_utf8_still_name_their_file(tmp_path):
    (tmp_path / "a.json").write_bytes(b'"caf\xe9.c"')
    assert os.fsencode(read_json(tmp_path / "a.json")) == b"caf\xe9.c"


@pytest.mark.parametrize(
    "text",
    [
        '{"a": ["x,]", "http://y", "/* z */"],}',
        '{"a": ["x,]", "http://y", "/* z */",\n]}',
        '// A note, with a " in it.\n{"a": /* ] */ ["x,]", "http://y", "/* z */", // end\n]}',
    ],
)
def test_comments_and_trailing_commas_are_passed_over(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert read_json(tmp_path / "a.json") == {"a": ["x,]", "http://y", "/* z */"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'/* a\nb */ {"a": [1,],\n "b" 2}', "colon: line 3 column 5"),
        (b"[,]", "not valid JSON"),
        (b'"' + b'\\"' * 200_000, "not valid JSON"),
        (b"/* " * 200_000, "not valid JSON"),
        (b"[1" + b", /**/" * 200_000, "not valid JSON"),
        (b"[" * 200_000, "nested too deeply"),
        (b"1" * 5000, "not valid JSON"),
        (b'{"a": 1, "a": 2}', '"a" twice'),
        (codecs.BOM_UTF16_LE + b"x", "Save it as UTF-8"),
    ],
    ids=range(10),
)
def test_broken_json_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_json(tmp_path / "a.json")


def test_what_is_no_small_file_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 32)
    cases = {"pipe": "regular file", ".": "regular file", "huge": "limit", "none": "No such file"}
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            read_text(tmp_path / name)


def test_a_write_replaces_the_file_and_leaves_nothing_else(tmp_path):
    write_atomically(tmp_path / "a", b"old")
    write_json(tmp_path / "a", {"name": "caf\udce9"})
    assert read_json(tmp_path / "a") == {"name": "caf\udce9"}
    assert os.listdir(tmp_path) == ["a"]


def test_a_failed_write_keeps_the_old_content(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    code = (
        "import pathlib, sys; from mlcompopt.base.files import write_atomically;"
        f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (100, 100));"
        "write_atomically(pathlib.Path(sys.argv[1]), bytes(1000))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "a"], capture_output=True)
    assert f"File too large: '{tmp_path / 'a'}'" in done.stderr.decode()
    assert (tmp_path / "a").read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["a"]
