import subprocess

import numpy as np
import pytest

from mlcompopt.measure.worker.episodes import key_of
from mlcompopt.optimizers.gradient import sharing
from mlcompopt.optimizers.gradient.languages import select_modules
from mlcompopt.toolchains.llvm.bitcode import mergeable_functions
from tests.validation.kit import corpus_of

_SOURCE = """
template <int N> int twice(int x) { return N * x; }
inline int counter;
int elsewhere(int);
int own(int x) { return twice<0>(x) + twice<%d>(x) + elsewhere(counter); }
"""
EVERYWHERE, IN_HALF, ONCE = (f"_Z5twiceILi{n}EEii" for n in (0, 1, 2))


@pytest.fixture(scope="module")
def modules(wheel):
    argv = [*wheel.driver, "-std=c++17", "-c", "-emit-llvm", "-xc++", "-", "-o", "-"]
    return [subprocess.check_output(argv, input=(_SOURCE % n).encode()) for n in range(3)]


def counts(corpora, corpus=0):
    table = sharing.Sharing.count(select_modules(corpora, None))
    names = (EVERYWHERE, IN_HALF, ONCE, "_Z3owni")
    return table.modules(np.array([key_of(name) ^ corpus for name in names])).tolist()


def test_only_defined_templates_are_mergeable(modules, tmp_path):
    for content, expected in [(modules[1], [EVERYWHERE, IN_HALF]), (b"BC\xc0\xde", [])]:
        (tmp_path / "a.bc").write_bytes(content)
        assert sorted(mergeable_functions(tmp_path / "a.bc")) == expected


def test_templates_are_counted_over_each_whole_corpus(modules, tmp_path, monkeypatch):
    files = {f"m{n}": modules[2 if n == 0 else n % 2] for n in range(200)}
    corpora = [corpus_of(tmp_path / "a", files), corpus_of(tmp_path / "b", {"m": modules[1]})]
    assert counts(corpora) == [200, 100, 1, 1]
    assert counts(corpora, corpus=1) == [1, 1, 1, 1]

    monkeypatch.setattr(sharing, "_MAX_READ", 50)
    assert counts(corpora) == [pytest.approx(200), pytest.approx(100, rel=0.25), 1, 1]
