import pytest

from mlcompopt.compilation import InliningCompiler
from mlcompopt.corpus import open_corpus
from mlcompopt.pool import LocalWorkerPool


@pytest.fixture(scope="module")
def pool(wheel):
    with LocalWorkerPool(InliningCompiler.factory(wheel), count=2) as pool:
        yield pool


@pytest.fixture
def held(held_out_corpus):
    return open_corpus(held_out_corpus)
