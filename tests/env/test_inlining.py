"""The Gymnasium environment, on real compiles."""

import os
import signal
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import programs
from tests.pool.watching import dead
from tests.support import require, wait_until
from tests.validation.kit import corpus_of, files_of, job_of, write_vocabulary

ID = "mlcompopt.env:Inlining-v0"
_HELPERS = """
void sink(int);
int cheap(int x) { return x + 1; }
int dear(int x) { for (int i = 0; i < x; ++i) sink(i * x); if (x & 4) sink(x); return x / 3; }
int both(int x) { return cheap(x) + dear(x) + dear(x + 1) + cheap(7); }
"""


@pytest.fixture(scope="module")
def env(held_out_corpus):
    with gymnasium.make(ID, data_path=held_out_corpus, clang_path="wheel") as made:
        yield made


def play(env, choose, **reset):
    """Returns the observations, the heuristic's answers, the sum of the rewards and the end."""
    observation, info = env.reset(**reset)
    rows, defaults, total = [], [], 0.0
    while True:
        rows.append(observation)
        defaults.append(info["default"])
        observation, reward, terminated, truncated, info = env.step(choose(observation, info))
        total += reward
        if terminated or truncated:
            return np.array(rows), defaults, total, info


def compilers_below(pid):
    return [p for p in psutil.Process(pid).children(True) if p.name().startswith(("zig", "clang"))]


def test_it_passes_gymnasiums_own_check_without_a_warning(env):
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)


def test_the_rewards_add_up_to_what_evaluate_measures(env, held_out_corpus, tmp_path):
    programs.cost_policy(30).save(tmp_path)
    report = api.evaluate(held_out_corpus, tmp_path, clang_path="wheel", workers=api.Workers(1))
    cost = env.unwrapped.features.index("cost_estimate")
    saved = {
        name: play(env, lambda row, _: int(row[cost] < 30), options={"module": name})[2]
        for name in env.unwrapped.modules
    }
    assert saved == {each.module: -each.growth for each in report.by_module} and any(saved.values())


@pytest.mark.parametrize("clang", ["clang-19", "clang-22"])
def test_info_has_the_heuristics_answer_beside_the_true_features(clang, tmp_path, monkeypatch):
    toolchain = find_toolchain(require(clang))
    monkeypatch.setattr(programs, "c_source", lambda _: _HELPERS)
    corpus = open_corpus(programs.make_corpus(tmp_path / "corpus", toolchain, [], c_seeds=[0]))
    shown = BuildWorker().demonstrate(job_of(corpus, toolchain))
    with gymnasium.make(ID, data_path=corpus.path, clang_path=clang) as env:
        env.reset()  # An episode that is given up must not be in the way.
        rows, defaults, _, _ = play(env, lambda _, info: info["default"])
        assert env.unwrapped.features == shown.features
    assert defaults == shown.actions.tolist() and 0 < sum(defaults) < len(defaults)
    assert np.array_equal(rows, shown.observations)


def test_several_run_side_by_side_and_with_embeddings(held_out_corpus, tmp_path):
    options = {"data_path": held_out_corpus, "vocabulary": write_vocabulary(tmp_path)}
    envs = gymnasium.make_vec(
        ID, 2, "async", {"context": "forkserver"}, clang_path="wheel", **options
    )
    try:
        rows, info = envs.reset(seed=[0, 1])
        assert rows.shape == (2, 38 + 6) and rows[:, 38:].any(axis=1).all()
        assert info["module"][0] != info["module"][1]
        ended = np.zeros(2, bool)
        while not ended.all():
            _, rewards, terminated, truncated, info = envs.step(np.ones(2, int))
            assert not truncated.any() and not rewards[~terminated].any()
            ended |= terminated
    finally:
        envs.close()


def test_modules_that_fail_or_ask_nothing_are_passed_over(wheel, held_out_corpus, tmp_path, caplog):
    argv = [*wheel.driver, "-Oz", "-c", "-emit-llvm", "-xc", "-", "-o", "-"]
    useless = {"silent": subprocess.check_output(argv, input=b"int x;"), "broken": b"BC\xc0\xde"}
    good = {"good": files_of(open_corpus(held_out_corpus))["unit100"]}
    corpus = corpus_of(tmp_path / "mixed", useless | good)
    with gymnasium.make(ID, data_path=corpus.path, clang_path="wheel") as env:
        assert {env.reset(seed=seed)[1]["module"] for seed in range(4)} == {"good"}
        assert "leaves out broken" in caplog.text
        for name, message in [("silent", "asks nothing"), ("other", "no module 'other'")]:
            with pytest.raises(api.UserError, match=message):
                env.reset(options={"module": name})
        corpus.modules[-1].bitcode.unlink()
        with pytest.raises(api.UserError, match="No module gives an episode"):
            env.reset()


def test_a_compiler_that_dies_cuts_its_episode_short(env):
    play(env, lambda *_: 0, seed=0)
    env.reset(seed=0)
    with pytest.raises(gymnasium.error.InvalidAction):
        env.step(2)
    (compiler,) = wait_until(lambda: compilers_below(os.getpid()))
    compiler.send_signal(signal.SIGSEGV)
    wait_until(lambda: dead([compiler]) or compiler.send_signal(signal.SIGSEGV))
    while not any((step := env.step(0))[2:4]):
        pass
    assert step[1:4] == (0, False, True) and "error" in step[4]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    assert play(env, lambda *_: 0, seed=0)[3]["size"] > 0


def test_a_program_with_lto_is_refused(built):
    with pytest.raises(api.UserError, match="decides in the link"):
        gymnasium.make(ID, data_path=built("full").corpus.path)


def test_no_compiler_outlives_a_learner_that_is_killed(held_out_corpus, tmp_path):
    code = f"""
import gymnasium, sys
gymnasium.make({ID!r}, data_path={str(held_out_corpus)!r}, clang_path="wheel").reset()
print("tensorflow" in sys.modules, flush=True)
input()
"""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], **streams, env=environment) as learner:
        assert learner.stdout.readline() == b"False\n"
        assert compilers_below(learner.pid)
        family = psutil.Process(learner.pid).children(recursive=True)
        learner.kill()
    wait_until(lambda: dead(family))
