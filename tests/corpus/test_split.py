import random
import statistics

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.split import split
from tests.corpus.support import describe
from tests.support import mlcompopt


def make(folder, contents):
    describe(folder, [f"d/m{n}" for n in range(len(contents))])
    (folder / "d").mkdir()
    for n, content in enumerate(contents):
        (folder / f"d/m{n}.bc").write_bytes(content)
        (folder / f"d/m{n}.cmd").write_text(f"-cc1\0-DN={n}\0")
    return open_corpus(folder)


@pytest.fixture
def corpus(tmp_path):
    """A hundred modules, of 1 to 100 bytes."""
    return make(tmp_path / "all", [bytes(n) for n in random.Random(0).sample(range(1, 101), 100)])


def parts_of(corpus, output, seed=0, validation=0.2, test=0.1):
    split(corpus, output, validation=validation, test=test, seed=seed)
    found = output.glob("*/corpus_description.json")
    return {path.parent.name: open_corpus(path).modules for path in found}


def names(parts):
    return {part: [module.name for module in modules] for part, modules in parts.items()}


@pytest.mark.parametrize("seed", range(5))
def test_parts_are_disjoint_complete_and_alike(corpus, tmp_path, seed):
    parts = parts_of(corpus, tmp_path / "out", seed)
    assert {n: len(m) for n, m in parts.items()} == {"train": 70, "validation": 20, "test": 10}
    copies = {m.name: (m.digest(), m.command()) for part in parts.values() for m in part}
    assert copies == {m.name: (m.digest(), m.command()) for m in corpus.modules}
    for modules in parts.values():
        sizes = [module.byte_size() for module in modules]
        assert statistics.mean(sizes) == pytest.approx(50, abs=4)
        assert min(sizes) <= 12 and max(sizes) >= 89


def test_only_the_seed_decides(corpus, tmp_path):
    first = names(parts_of(corpus, tmp_path / "out"))
    assert names(parts_of(corpus, tmp_path / "out", seed=1)) != first
    describe(corpus.path, [module.name for module in reversed(corpus.modules)])
    assert names(parts_of(open_corpus(corpus.path), tmp_path / "out")) == first
    assert len(list((tmp_path / "out").rglob("*.bc"))) == 100


def test_identical_modules_stay_together(tmp_path):
    corpus = make(tmp_path / "all", [bytes([n % 10]) for n in range(40)])
    digests = [{m.digest() for m in part} for part in parts_of(corpus, tmp_path / "out").values()]
    assert sorted(map(len, digests)) == [1, 2, 7]


def test_a_share_of_zero_leaves_no_stale_part(corpus, tmp_path):
    parts_of(corpus, tmp_path / "out")
    assert set(parts_of(corpus, tmp_path / "out", test=0)) == {"train", "validation"}


def test_what_cannot_work_is_refused(corpus, tmp_path):
    out = tmp_path / "out"
    for share in (-0.1, 0.9, float("nan")):
        with pytest.raises(UserError, match="under 1"):
            parts_of(corpus, out, validation=share)
    with pytest.raises(UserError, match=r"too few distinct modules \(2\)"):
        parts_of(make(tmp_path / "few", [b"a", b"a", b"b"]), out)
    with pytest.raises(UserError, match="holds other files"):
        parts_of(corpus, corpus.path)
    parts_of(corpus, out)
    with pytest.raises(UserError, match="overwrite the input"):
        parts_of(open_corpus(out / "train"), out)
    corpus.modules[3].command_file.unlink()
    with pytest.raises(UserError, match=r"m3\.cmd is missing"):
        parts_of(corpus, out)


def test_the_command_keeps_an_override(train_corpus, tmp_path):
    done = mlcompopt("split", f"--data_path={train_corpus}", f"--output_dir={tmp_path}")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["modules", "6", "1", "1"]
    assert open_corpus(tmp_path / "test").modules[0].command().arguments == ("-Oz",)
