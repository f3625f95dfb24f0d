"""`mlcompopt train`, `shrink` and `evaluate` on a cluster of two nodes, with real clang."""

import contextlib
import subprocess
import time

import psutil
import pytest

from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import latest, lines, train, train_arguments
from tests.pool.watching import PATIENCE, dead, state
from tests.programs import cost_policy
from tests.projects import Project, size
from tests.support import MLCOMPOPT, mlcompopt, wait_until

ROUNDS = 5
FIGURES = (
    *("step", "modules", "failed", "default_size", "policy_size", "reduction"),
    *("default_linked_size", "policy_linked_size", "linked_reduction"),
)


@pytest.fixture(scope="module")
def head(cluster):
    return cluster.add(cpus=1)


def _catch_a_compiler(node):
    """Stops one of the node's compilers, which then can't finish by itself."""

    def catch(process):
        with contextlib.suppress(psutil.Error):
            # Bitcode tells a compile from the probe of a starting worker.
            if "module.bc" in process.cmdline():
                process.suspend()
                time.sleep(0.05)
                return state(process) == "stopped"
        return False

    return wait_until(lambda: next(filter(catch, node.descendants()), None))


@contextlib.contextmanager
def _running(*arguments):
    with subprocess.Popen([*MLCOMPOPT, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.thorough
def test_a_run_that_loses_a_node_ends_with_the_figures_of_a_local_run(
    cluster, head, train_corpus, held_out_corpus, tmp_path
):
    local, remote = tmp_path / "local", tmp_path / "remote"
    flags = [f"--validation_data_path={held_out_corpus}", "--seed=5"]
    train(local, train_corpus, *flags, "--num_workers=2", rounds=ROUNDS)
    doomed = cluster.add(cpus=1)
    flags += [f"--ray_address={cluster.address}", "--num_workers=2"]
    with _running(*train_arguments(remote, train_corpus, *flags, rounds=ROUNDS)) as driver:
        wait_until(lambda: lines(remote / "training.jsonl") or driver.poll() is not None)
        _catch_a_compiler(doomed)
        doomed.kill()
        log = driver.communicate()[1]
    assert driver.returncode == 0 and "Traceback" not in log, log
    assert "Its work goes to the other nodes" in log

    def outcome(root):
        report = lines(root / "validation.jsonl")[-1]
        rounds = [(line["step"], line["compiles"]) for line in lines(root / "training.jsonl")]
        return {name: report[name] for name in FIGURES}, rounds, latest(root)

    assert outcome(remote) == outcome(local)
    assert Policy.load(remote / "latest_policy").step == ROUNDS
    wait_until(lambda: not head.leftovers(), PATIENCE)


def test_an_allocator_is_trained_on_a_node_as_it_is_here(
    cluster, head, train_corpus, held_out_corpus, tmp_path
):
    flags = [f"--validation_data_path={held_out_corpus}", "--advisor=priority", "--num_workers=1"]
    settings = {"bindings": ["Evolution.rounds=2", "Evolution.pairs=1"]}
    train(local := tmp_path / "local", train_corpus, *flags, **settings)
    flags.append(f"--ray_address={cluster.address}")
    train(remote := tmp_path / "remote", train_corpus, *flags, **settings)
    ours, theirs = (lines(root / "validation.jsonl")[-1] for root in (local, remote))
    assert [ours[name] for name in FIGURES] == [theirs[name] for name in FIGURES]
    assert latest(remote) == latest(local) and Policy.load(remote / "latest_policy").config.priority


@pytest.mark.thorough
def test_a_program_is_shrunk_and_checked_on_a_node(cluster, head, built, tmp_path):
    original = built("full")
    flags = [f"--data_path={original.corpus.path}", f"--root_dir={tmp_path}", "--num_workers=1"]
    flags += [f"--ray_address={cluster.address}", f"--check_command={original.check_command()}"]
    said = mlcompopt("shrink", *flags, "--gin_bindings=Search.rounds=4", "--nonetwork").stdout
    project = Project(tmp_path / "source", "full")
    project.build(tmp_path / "best_policy")
    assert size(project.app) < size(original.app)
    assert f"{size(project.app):,}" in said and "The check passed" in said
    wait_until(lambda: not head.leftovers(), PATIENCE)


def test_no_compiler_survives_the_driver(cluster, head, train_corpus, tmp_path):
    cost_policy(25).save(tmp_path / "policy")
    nodes = [head, cluster.add(cpus=1)]
    flags = [f"--data_path={train_corpus}", f"--policy_path={tmp_path}/policy", "--num_workers=2"]
    flags += ["--clang_path=wheel", f"--ray_address={cluster.address}"]
    with _running("evaluate", *flags) as driver:
        compilers = [_catch_a_compiler(node) for node in nodes]
        driver.kill()
    wait_until(lambda: dead(compilers) and not any(node.leftovers() for node in nodes), PATIENCE)
