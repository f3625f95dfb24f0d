import shutil

import pytest

from mlcompopt import api
from tests.pool.cluster.conftest import cluster, ray_environment  # noqa: F401
from tests.watching import kit


@pytest.mark.thorough
def test_a_node_replays_a_build_whose_tree_is_gone(cluster, tmp_path, monkeypatch):  # noqa: F811
    folder = kit.firmware(tmp_path / "p", "-flto")
    corpus = kit.watch(folder, monkeypatch, "app.bin")
    policy = kit.gcc_policy(corpus, is_verified=True, answers={"one_mix0": False})
    kit.shell(folder, "make clean")
    kit.run_under(policy, folder, "make")
    expected = kit.size(folder / "app.elf")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    cluster.add(cpus=1)
    workers = api.Workers(1, ray_address=cluster.address)
    sizes = api.evaluate(corpus.path, policy, workers=workers).sizes
    assert sizes.policy_linked_size == expected != sizes.default_linked_size
