import functools
import os

import pytest

from mlcompopt import api
from mlcompopt.pool import RayWorkerPool, plan_cpus
from mlcompopt.validation.evaluation import evaluate
from mlcompopt.validation.lending.scheduler import Scheduler
from tests.pool.cluster.conftest import cluster, ray_environment  # noqa: F401
from tests.support import wait_until
from tests.validation.kit import Faulty, Probe, calls_so_far, runner_on, snapshot


@pytest.fixture(scope="module")
def head(cluster):  # noqa: F811
    return cluster.add(cpus=1)


def test_validation_runs_a_function_on_a_node(cluster, head, pool, wheel, held, tmp_path):  # noqa: F811
    def on_the_node(features):
        return os.environ["NODE_NAME"] == "node0" and features["cost_estimate"] < 30

    workers = api.Workers(ray_address=cluster.address)
    with api.Validation(held.path, tmp_path / "run", workers=workers, clang_path="wheel") as run:
        with run.paused():
            run.submit(on_the_node, 1)
        run.finish()
        (report,) = run.reports()
    assert report.corpora == evaluate(pool, wheel, [held], snapshot(30, 1)).corpora


def test_a_node_dies_mid_report(cluster, head, pool, wheel, held, tmp_path):  # noqa: F811
    expected = evaluate(pool, wheel, [held], snapshot(10, 1), threshold=25)
    (tmp_path / "calls").unlink()
    (tmp_path / "hold").touch()
    doomed = cluster.add(cpus=1)
    with RayWorkerPool(Probe, count=2, address=cluster.address) as training:
        scheduler = Scheduler(training, plan_cpus())
        factory = functools.partial(Faulty, tmp_path)
        make_pool = functools.partial(RayWorkerPool, factory, beside=training)
        with runner_on(scheduler, make_pool, wheel, [held], tmp_path / "run") as runner:
            runner.set_threshold(25)
            runner.submit(snapshot(10, 1))
            wait_until(lambda: calls_so_far(tmp_path).count("policy") == 2)
            with scheduler.trainer_busy([worker.home_cpu for worker in training.workers]):
                assert runner.cpus.pool.stats().paused_workers == 2
            doomed.kill()
            (tmp_path / "hold").unlink()
            runner.finish()
            (report,) = runner.poll()
    assert (report.corpora, report.basis) == (expected.corpora, expected.basis)
    assert (report.failed, report.compiled) == (0, 4)
    assert calls_so_far(tmp_path).count("policy") == 5
