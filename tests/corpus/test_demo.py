import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import demo, open_corpus
from tests.corpus.support import size_of

QUICK = ("libunwind.cpp", "abort_message.cpp", "typeinfo.cpp", "new_handler.cpp")


@pytest.fixture(autouse=True)
def few_sources(monkeypatch, tmp_path):
    """All of them take too long here. One or more of each library still tries its flags."""
    entries = demo._entries
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(
        demo, "_entries", lambda at: (e for e in entries(at) if os.path.basename(e.file) in QUICK)
    )


def test_runs_at_once_build_it_once(wheel):
    ticks = []
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(demo.demo_corpora, wheel, lambda *t: ticks.append(t)) for _ in "ab"]
    assert runs[0].result() == runs[1].result()
    assert ticks == [(1, 4), (2, 4), (3, 4), (4, 4)]
    train, held_out = map(open_corpus, runs[0].result())
    assert len(train.modules) == 3
    assert [module.name for module in held_out.modules] == ["libcxx/src/new_handler.cpp"]
    assert size_of(train.modules[-1], wheel) > 5000
    assert "-nostdsysteminc" in train.modules[0].command().arguments


def test_an_interrupted_or_damaged_cache_is_built_again(wheel):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        demo.demo_corpora(wheel, interrupt)
    train, _ = demo.demo_corpora(wheel)
    module = open_corpus(train).modules[0]
    digest = module.digest()
    module.bitcode.write_bytes(b"")
    assert demo.demo_corpora(wheel)[0] == train
    assert module.digest() == digest


def test_another_compiler_does_not_get_this_ones_corpus(wheel):
    demo.demo_corpora(wheel)
    with pytest.raises(UserError, match="can't compile the demo's sources"):
        demo.demo_corpora(dataclasses.replace(wheel, identity="other", clang=("false",)))


def test_an_unusable_cache_folder_is_explained(wheel, tmp_path):
    (tmp_path / "mlcompopt").touch()
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        demo.demo_corpora(wheel)
