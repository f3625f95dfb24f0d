import functools

from mlcompopt.pool import RayWorkerPool, plan_cpus
from mlcompopt.run.evaluation import evaluate
from mlcompopt.run.lending.scheduler import Scheduler
from mlcompopt.run.validation import ValidationRunner
from tests.pool.cluster.conftest import cluster, ray_environment  # noqa: F401
from tests.run.kit import Faulty, Probe, calls_so_far, snapshot
from tests.support import wait_until


def test_a_node_dies_mid_report(cluster, pool, wheel, held, tmp_path):  # noqa: F811
    expected = evaluate(pool, wheel, [held], snapshot(10, 1), threshold=25)
    (tmp_path / "calls").unlink()
    (tmp_path / "hold").touch()
    cluster.add(cpus=1)
    doomed = cluster.add(cpus=1)
    with RayWorkerPool(Probe, count=2, address=cluster.address) as training:
        scheduler = Scheduler(training, plan_cpus())
        factory = functools.partial(Faulty, tmp_path)
        make_pool = functools.partial(RayWorkerPool, factory, beside=training)
        with ValidationRunner(scheduler, make_pool, wheel, [held], [], tmp_path / "run") as runner:
            runner.set_threshold(25)
            runner.submit(snapshot(10, 1))
            wait_until(lambda: calls_so_far(tmp_path).count("policy") == 2)
            with scheduler.trainer_busy([worker.home_cpu for worker in training.workers]):
                assert runner.pool.stats().paused_workers == 2
            doomed.kill()
            (tmp_path / "hold").unlink()
            runner.finish()
            (report,) = runner.poll()
    assert (report.corpora, report.basis) == (expected.corpora, expected.basis)
    assert (report.failed, report.compiled) == (0, 4)
    assert calls_so_far(tmp_path).count("policy") == 5
