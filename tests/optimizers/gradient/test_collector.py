"""Collection and the warm start's compiles, which need no TensorFlow."""

import dataclasses
import errno
import math
import shutil

import numpy as np
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits, open_corpus
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.optimizers.gradient.collector import Collector
from mlcompopt.optimizers.gradient.failures import Failures
from mlcompopt.optimizers.gradient.languages import select_modules
from mlcompopt.optimizers.gradient.settings import Collection, WarmStart
from mlcompopt.optimizers.gradient.warm_start import Demonstrator, samples
from mlcompopt.pool import CallTimeoutError, LocalWorkerPool
from tests.measuring import drive, evaluators_on
from tests.optimizers.gradient.runs import default_settings
from tests.programs import cost_policy
from tests.validation.kit import bitcode_of, corpus_of, files_of


class Troubled(BuildWorker):
    """The real compiler, but for modules whose names ask for trouble. It marks each time."""

    def replay(self, job, network):
        self._trouble(bitcode_of(job))
        return super().replay(job, network)

    def explore(self, job, network, exploration, link):
        self._trouble(bitcode_of(job))
        episode = super().explore(job, network, exploration, link)
        if bitcode_of(job).stem.startswith("nameless"):
            return dataclasses.replace(episode, sites=np.zeros_like(episode.sites))
        return episode

    def _trouble(self, path):
        if path.stem == "hangs":
            with path.with_suffix(".waits").open("a") as log:
                log.write(".")
            raise CallTimeoutError("it ran for too long")
        for mark in path.parent.glob("full-*"):
            mark.unlink()
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(scope="module")
def troubled():
    with LocalWorkerPool(Troubled, count=1) as pool:
        yield pool


@pytest.fixture
def measure_on(troubled, wheel, tmp_path):
    return lambda corpus: evaluators_on(troubled, corpus, wheel, tmp_path).measure


@pytest.fixture
def collector(measure_on):
    def make(corpus, modules=3):
        settings = dataclasses.replace(
            default_settings(Collection), modules_per_round=modules, samples_per_module=1
        )
        made = Collector(settings, select_modules([corpus], None), Failures(), seed=0)
        made.measure = measure_on(corpus)
        return made

    return make


@pytest.fixture
def collect():
    def run(collector, step=0):
        return drive(collector.collect(cost_policy(40), step, math.inf), collector.measure)

    return run


@pytest.fixture
def good(train_corpus):
    return dict(list(files_of(open_corpus(train_corpus)).items())[:4])


def outcome(collected):
    return collected.greedy_size, [c.flips.growth.tolist() for c in collected.comparisons]


def test_rounds_are_full_and_the_same_after_a_resume(collector, collect, good, tmp_path):
    corpus = corpus_of(tmp_path / "c", good | {f"bad{n}": b"BC\xc0\xde" for n in range(5)})
    straight, resumed = collector(corpus), collector(corpus)
    assert len(collect(straight).comparisons) == 3
    assert resumed.restore({name: array.copy() for name, array in straight.state().items()})
    second = collect(straight, 1)
    assert len(second.comparisons) == 3 and outcome(second) == outcome(collect(resumed, 1))
    assert straight.state()["drawn"] == resumed.state()["drawn"]


def test_a_passing_full_disk_changes_no_round(collector, collect, good, tmp_path, caplog):
    corpus = corpus_of(tmp_path / "c", good)
    calm = collect(collector(corpus))
    for number in range(12):
        (corpus.path / f"full-{number}").touch()
    assert outcome(collect(collector(corpus))) == outcome(calm)
    assert not list(corpus.path.glob("full-*")) and "leaves out" not in caplog.text


def test_other_content_or_commands_are_noticed(collector, collect, good, tmp_path):
    corpus = corpus_of(tmp_path / "c", {"a": good["unit0"]})
    collect(first := collector(corpus))
    assert collector(corpus).restore(first.state())
    edited = open_corpus(corpus.path, FlagEdits(add=["-fPIC"]))
    assert not collector(edited).restore(first.state())
    shutil.copy(good["unit1"], corpus.path / "a.bc")
    assert not collector(corpus).restore(first.state())


def test_remarks_that_match_nothing_are_told(collector, collect, good, tmp_path, caplog):
    mixed = corpus_of(tmp_path / "a", {"fine": good["unit0"], "nameless": good["unit1"]})
    assert len(collect(collector(mixed)).comparisons) == 1
    assert "nameless: clang's optimisation remarks" in caplog.text
    with pytest.raises(UserError, match="remarks don't match"):
        collect(collector(corpus_of(tmp_path / "b", {"nameless": good["unit1"]})))


def test_a_module_that_hangs_is_waited_for_once(collector, collect, measure_on, good, tmp_path):
    corpus = corpus_of(tmp_path / "c", {"fine": good["unit0"], "hangs": good["unit1"]})
    collect(collector(corpus))
    assert (corpus.path / "hangs.waits").read_text() == "."
    demonstrator = Demonstrator(default_settings(WarmStart), Failures())
    shown = drive(demonstrator.record(select_modules([corpus], None), 0), measure_on(corpus))
    assert len(shown.decisions) == 1 and (corpus.path / "hangs.waits").read_text() == ".."


@pytest.mark.parametrize(
    ("sizes", "taken"),
    [
        ([2, *range(501, 540)], True),
        ([2, *[3000] * 39], True),
        ([2] * 30 + [600] * 10, True),
        ([20] * 39 + [50_000], False),
    ],
)
def test_the_sample_has_large_modules_where_they_are_typical(tmp_path, sizes, taken):
    corpus = corpus_of(tmp_path / "c", {f"m{n}": bytes(size) for n, size in enumerate(sizes)})
    settings = dataclasses.replace(default_settings(WarmStart), max_bytes=2000)
    first = next(samples(select_modules([corpus], None), settings, seed=0))
    assert (first[0].byte_size() > 500) == taken
