import dataclasses
import functools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.measure.worker import BuildWorker, Exploration
from mlcompopt.pool import SharedFile
from tests import programs
from tests.validation.kit import job_of


@pytest.fixture(scope="module")
def bench(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    corpus = open_corpus(programs.make_corpus(folder / "corpus", toolchain, [3]))
    policy = programs.random_policy(toolchain.features)
    policy.save(folder)
    return SimpleNamespace(
        compiler=BuildWorker(),
        job=functools.partial(job_of, corpus, toolchain),
        policy=policy,
        file=SharedFile(folder / "policy.json"),
    )


def column(decisions, name):
    return decisions.observations[:, decisions.features.index(name)]


def test_recorded_decisions_are_the_policys(bench):
    decisions = bench.compiler.replay(bench.job(), bench.file)[1]
    assert set(decisions.actions) == {False, True}
    assert decisions.repeated_by(bench.policy)
    assert not decisions.repeated_by(programs.cost_policy(10_000))


def test_demonstrations_follow_the_threshold_and_keep_their_features(bench):
    low, high = (
        bench.compiler.demonstrate(bench.job(threshold=threshold)) for threshold in (40, 500)
    )
    assert 0 < low.actions.mean() < high.actions.mean()
    blocks = column(low, "callee_basic_block_count")
    assert blocks.min() == 1 < blocks.max()


def test_an_episode_without_exploration_is_the_greedy_compile(bench):
    _, compiled = bench.compiler.replay(bench.job(), bench.file)
    episode = bench.compiler.explore(bench.job(), bench.file, Exploration(), None)
    assert np.array_equal(episode.decisions.observations, compiled.observations)
    assert not episode.flipped.any()
    assert episode.sites.all()
    assert episode.mergeable < episode.functions.keys()


def test_a_callee_that_is_never_inlined_stays_in_the_object(bench):
    episode = bench.compiler.explore(bench.job(), bench.file, Exploration(), None)
    assert episode.inlined.tolist() == episode.sites[episode.decisions.actions].tolist()
    assert set(episode.sites[:, 1]) - set(episode.inlined[:, 1]) <= episode.functions.keys()


def test_exploration_depends_on_its_seed_alone(bench):
    first, again, other = (
        bench.compiler.explore(bench.job(), bench.file, Exploration(seed, 1.0, 0.2), None)
        for seed in (1, 1, 2)
    )
    assert first.flipped.any()
    assert first.flipped.tolist() == again.flipped.tolist() != other.flipped.tolist()
    greedy = bench.policy.logits(first.decisions.observations, first.decisions.features) > 0
    assert np.array_equal(first.flipped, greedy != first.decisions.actions)


def test_forced_inlinings_do_not_shift_the_names(toolchain, tmp_path, monkeypatch):
    source = """
        void sink(int);
        [[gnu::always_inline]] inline void forced() { sink(1); }
        inline void chosen() { sink(2); forced(); sink(3); }
        void f() { forced(); chosen(); forced(); }
    """
    monkeypatch.setattr(programs, "source", lambda _: source)
    job = job_of(open_corpus(programs.make_corpus(tmp_path / "c", toolchain, [0])), toolchain)
    programs.cost_policy(-1000).save(tmp_path)
    episode = BuildWorker().explore(job, SharedFile(tmp_path / "policy.json"), Exploration(), None)
    [(caller, callee)] = episode.sites.tolist()
    assert episode.functions.keys() == {caller, callee}
    assert episode.mergeable == {callee}


def test_another_build_of_the_compiler_is_refused(train_corpus, wheel):
    job = job_of(open_corpus(train_corpus), dataclasses.replace(wheel, identity="another"))
    with pytest.raises(UserError, match="same compiler"):
        BuildWorker().replay(job, None)


def test_a_worker_imports_neither_tensorflow_nor_gin():
    code = "import sys, mlcompopt.measure.worker; print({'tensorflow', 'gin'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
