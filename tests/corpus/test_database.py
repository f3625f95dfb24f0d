import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import split_words
from mlcompopt.corpus.database import Entry, invocation_of, read_database


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text("ab é\t'\"\\", max_size=12))
def test_words_split_as_shlex_has_them(line):
    try:
        expected = shlex.split(line)
    except ValueError:
        with pytest.raises(UserError, match="unclosed quote"):
            split_words(line)
    else:
        assert split_words(line) == expected


def test_a_continued_line_is_one_line():
    assert split_words("cc \\\n  -c a\\\nb.c") == ["cc", "-c", "ab.c"]


@pytest.mark.parametrize(
    ("start", "compiler", "is_cxx", "target"),
    [
        ("cc", "cc", False, None),
        ("/usr/bin/ccache /usr/bin/g++-12", "/usr/bin/g++-12", True, None),
        ("env A=b/cc ccache distcc clang++", "clang++", True, None),
        ("python3 wrap.py arm-none-eabi-gcc", "arm-none-eabi-gcc", False, "arm-none-eabi"),
        ("aarch64-linux-gnu-g++-12", "aarch64-linux-gnu-g++-12", True, "aarch64-linux-gnu"),
        ("mlcompopt-cc musl-gcc", "musl-gcc", False, None),
        ("env - PATH=/usr/bin clang", "clang", False, None),
        ("/usr/bin/env -i -u cc -- A=b mycompiler", "mycompiler", False, None),
        ("rewrapper -cfg=a/gcc -exec_root=/src ../bin/clang++", "../bin/clang++", True, None),
        (": && rm -f a.o && g++ 2> log", "g++", True, None),
        ("zig c++", "c++", True, None),
        ("sccache mycompiler", "mycompiler", False, None),
    ],
)
def test_the_compiler_is_found_behind_launchers(start, compiler, is_cxx, target):
    invocation = invocation_of(Entry("/", "/a.cc", f"{start} a.cc -c"))
    assert (invocation.compiler, invocation.flags) == (compiler, ("a.cc", "-c"))
    assert (invocation.is_cxx, invocation.target) == (is_cxx, target)


def test_response_files_nest_and_may_come_from_windows(tmp_path):
    (tmp_path / "a.rsp").write_bytes('-DA="x y"\r\n@b.rsp\r\n'.encode("utf-16"))
    (tmp_path / "b.rsp").write_text("-I'é é'")
    flags = invocation_of(Entry(str(tmp_path), "a.c", ("cc", "@a.rsp", "-c"))).flags
    assert flags == ("-DA=x y", "-Ié é", "-c")


def test_endless_response_files_are_refused(tmp_path):
    (tmp_path / "loop").write_text("@loop")
    for level in range(10):
        (tmp_path / f"wide{level}").write_text(f"@wide{level + 1} " * 10)
    (tmp_path / "wide10").write_text("")
    for name in ("@loop", "@wide0"):
        with pytest.raises(UserError, match="past the limit"):
            invocation_of(Entry(str(tmp_path), "a.c", ("cc", name)))


def test_relative_paths_start_at_the_database(tmp_path):
    record = {"directory": "build", "file": "../a.c", "command": "x", "arguments": ["cc"]}
    (tmp_path / "compile_commands.json").write_text(json.dumps([record]))
    assert read_database(tmp_path) == [Entry(f"{tmp_path}/build", f"{tmp_path}/a.c", ("cc",))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "CMAKE_EXPORT_COMPILE_COMMANDS"),
        ([], "not a list of compile commands"),
        (["cc a.c"], "entry 1: it must be an object"),
        ([{"file": "a.c", "command": "cc"}], '"directory" must be a path'),
        ([{"directory": ".", "file": "a\0", "command": "cc"}], '"file" must be a path'),
        ([{"directory": ".", "file": "a.c"}], '"command" must be a string'),
        ([{"directory": ".", "file": "a.c", "arguments": "cc"}], "must be a list of strings"),
    ],
)
def test_a_bad_database_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "compile_commands.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        read_database(tmp_path)
