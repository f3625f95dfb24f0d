import os
import pickle
import tracemalloc

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits, open_corpus
from mlcompopt.corpus.description import MAX_MODULES
from tests.corpus.support import describe


def names(corpus):
    return [module.name for module in corpus.modules]


def test_a_module_reads_its_files_on_demand(tmp_path):
    describe(tmp_path, ["a.cpp.o", "b"])
    first, second = open_corpus(tmp_path, FlagEdits(add=["-g"], replace={"-a": "b"})).modules
    (tmp_path / "a.cpp.o.bc").write_bytes(b"12345")
    (tmp_path / "b.bc").write_bytes(b"12345")
    (tmp_path / "a.cpp.o.cmd").write_bytes(b"-cc1\0-main-file-name\0caf\xe9.c\0-Oz\0")
    arguments = list(map(os.fsencode, first.command().arguments))
    assert arguments == [b"-main-file-name", b"caf\xe9.c", b"-Oz", b"-g"]
    assert (first.byte_size(), first.digest()) == (5, second.digest())
    assert pickle.loads(pickle.dumps(first)) in {first}
    assert first != second


def test_the_digest_covers_the_thinlto_index(tmp_path):
    first, second = open_corpus(describe(tmp_path, ["a", "b"], has_thinlto=True)).modules
    for module in (first, second):
        module.bitcode.write_text("same")
        module.thinlto_index.write_text(module.name)
    assert first.digest() != second.digest()


def test_an_empty_override_still_wins(tmp_path):
    (tmp_path / "a.cmd").write_bytes(b"-cc1\0-Oz\0")
    (module,) = open_corpus(describe(tmp_path, ["a"], global_command_override=[])).modules
    assert (module.command().arguments, module.command().is_cc1) == ((), False)


def test_repeats_and_indexes_are_not_modules(tmp_path):
    listed = ["a", "./a", "a.thinlto", f"{tmp_path}/d/b", "d//b", "c.thinlto", "..x"]
    corpus = open_corpus(describe(tmp_path, listed))
    assert names(corpus) == ["a", "d/b", "c.thinlto", "..x"]
    assert corpus.ignored == ("a", "a.thinlto", "d/b")


@pytest.mark.parametrize("name", ["../a", "d/../../a", "/a", "..", ".", "{}-other/a", "{}/../a"])
def test_names_that_lead_outside_are_refused(tmp_path, name):
    with pytest.raises(UserError, match="leads outside"):
        open_corpus(describe(tmp_path, [name.format(tmp_path)]))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"modules": []}, "lists no modules"),
        ({"modules": "a"}, "lists no modules"),
        *(({"modules": [n]}, "no module name") for n in (1, "", "a\0", "\ud800", "a" * 5000)),
        ({"has_thinlto": "false"}, "Write true or false"),
        ({"global_command_override": "-Oz"}, "not a list of strings"),
        ({"global_command_override": ["<UNSPECIFIED>"]}, "still a placeholder"),
        ({"global_command_override": ["clang", "-Oz"]}, "'clang', which is no flag"),
        ({"global_command_override": ["-" * (5 << 20)]}, "past the limit"),
        ({"Has_ThinLTO ": True}, 'Did you mean "has_thinlto"'),
        ({"global_command_overide": []}, 'Did you mean "global_command_override"'),
    ],
)
def test_a_bad_description_is_refused_with_its_cause(tmp_path, description, message):
    with pytest.raises(UserError, match=message):
        open_corpus(describe(tmp_path, **{"modules": ["a"], **description}))


def test_too_many_modules_are_refused(tmp_path):
    with pytest.raises(UserError, match="past the limit of 2,000,000"):
        open_corpus(describe(tmp_path, ["a"] * (MAX_MODULES + 1)))


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        open_corpus(tmp_path / "nowhere")
    with pytest.raises(UserError, match="has no corpus_description"):
        open_corpus(tmp_path)
    assert open_corpus(describe(tmp_path, ["a"]) / "corpus_description.json").path == tmp_path


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"-cc1 -Oz\n", "NUL bytes"), (b"-" * (5 << 20), "limit"), (None, "read")],
    ids=range(4),
)
def test_a_bad_command_spoils_only_its_module(tmp_path, content, message):
    (module,) = open_corpus(describe(tmp_path, ["a"])).modules
    if content is not None:
        (tmp_path / "a.cmd").write_bytes(content)
    with pytest.raises(UserError, match=message):
        module.command()


def test_a_pipe_in_place_of_bitcode_is_not_opened(tmp_path):
    (module,) = open_corpus(describe(tmp_path, ["a"])).modules
    os.mkfifo(module.bitcode)
    with pytest.raises(UserError, match="not a regular file"):
        module.digest()


def test_a_module_costs_little_memory(tmp_path):
    describe(tmp_path, [f"obj/third_party/library/source/file{n}.cc.o" for n in range(30_000)])
    tracemalloc.start()
    try:
        corpus = open_corpus(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(corpus.modules) == 30_000
    assert peak / 30_000 < 1000
