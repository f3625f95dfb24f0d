"""Several nodes: sharing out, files, joining, refusal and death."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.pool import NodeLostError, RayWorkerPool, SharedFile, WorkerStartError
from tests.pool.cluster.nodes import free_port
from tests.pool.contract.owner import ROOT
from tests.pool.toolbox import Toolbox
from tests.pool.watching import PATIENCE, start_waiting
from tests.support import wait_until


def _where(worker):
    return worker.submit(Toolbox.run, os.getenv, "NODE_NAME").result()


def _slots(pool):
    return sorted((worker.node, worker.home_cpu) for worker in pool.workers)


@pytest.fixture(scope="module")
def head(cluster):
    return cluster.add(cpus=2)


def test_the_life_of_a_cluster(cluster, head, tmp_path, caplog):
    def picky():
        if compiler := os.getenv("OTHER_COMPILER"):
            raise RuntimeError(f"this node has {compiler}")
        return Toolbox()

    with (
        RayWorkerPool(picky, address=cluster.address) as pool,
        RayWorkerPool(Toolbox, beside=pool) as borrower,
    ):
        assert len(pool.workers) == 2 and _slots(borrower) == _slots(pool)

        # A node that joins is used by both pools, and inherits the pause.
        pool.pause()
        second = cluster.add(cpus=1)
        wait_until(lambda: len(pool.workers) == len(borrower.workers) == 3)
        assert pool.stats().paused_workers == 3 and _slots(borrower) == _slots(pool)
        pool.resume()
        assert Counter(map(_where, pool.workers)) == {head.name: 2, second.name: 1}

        # A file goes to each node once, and the workers read their node's copy.
        (tmp_path / "module").write_bytes(b"bitcode")
        for worker in pool.workers * 3:
            files = {"files": [SharedFile(tmp_path / "module")]}
            path, content = worker.submit(Toolbox.read, files).result()
            assert content == b"bitcode"
            assert Path(path).is_relative_to(cluster.folder / _where(worker))
        assert list(pool.files_sent().values()) == [1, 1]

        # The node dies under three calls, of which only the pool's own is retried.
        doomed, lent = pool.workers[2], borrower.workers[2]
        pool.pause()
        doomed.resume()
        retried = start_waiting(pool, tmp_path / "gate")
        pinned = [doomed.submit(Toolbox.add), start_waiting(lent, tmp_path / "other")]
        second.kill()
        doomed.pause()  # Returns although nobody answers.
        for call in (*pinned, doomed.submit(Toolbox.add)):
            assert isinstance(call.exception(PATIENCE), NodeLostError)
        assert len(pool.workers) == len(borrower.workers) == 2 and not retried.done()
        (tmp_path / "gate").touch()
        pool.resume()
        assert retried.result() == "released"
        assert pool.stats().methods["wait_for"].calls == 1

        # A node that the factory refuses is skipped now, and fails a pool that starts with it.
        third = cluster.add(cpus=1, OTHER_COMPILER="clang 9")
        wait_until(lambda: "this node has clang 9" in caplog.text)
        assert len(pool.workers) == 2
        with pytest.raises(WorkerStartError, match=r"is refused: .*this node has clang 9"):
            RayWorkerPool(picky, address=cluster.address)
        third.kill()
    wait_until(lambda: not head.leftovers(), PATIENCE)


def test_a_request_that_cannot_be_met_names_the_shortfall(cluster, head):
    with pytest.raises(WorkerStartError, match=r"50 workers are wanted.*room for \d: \d\d short"):
        RayWorkerPool(Toolbox, 50, address=cluster.address, start_timeout=1)
    wait_until(lambda: not head.leftovers(), PATIENCE)


def test_local_starts_ray_and_leaves_nothing_of_it(cluster, tmp_path):
    script = """
import os, psutil, ray, signal, threading
from mlcompopt.pool import RayWorkerPool
class Tool:
    def nice(self):
        return os.nice(0)
made = []
thread = threading.Thread(target=lambda: made.append(RayWorkerPool(Tool, 1)))
thread.start()
thread.join()
with made[0] as pool:
    assert pool.submit(Tool.nice).result() == os.nice(0)
    assert not ray.get_runtime_context().runtime_env, "Ray uploads the folder"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    started = psutil.Process().children(recursive=True)
    for process in started:
        assert "dashboard.py" not in " ".join(process.cmdline())
        for each in process.net_connections():
            for end in filter(None, (each.laddr, each.raddr)):
                assert end.ip in ("127.0.0.1", "::ffff:127.0.0.1", "::1"), (process, each)
alive = psutil.wait_procs(started, 30)[1]
assert all(process.status() == "zombie" for process in alive), alive
"""
    environment = {**os.environ, "RAY_TMPDIR": str(cluster.folder)}
    # Ray knows `uv run` by its command line alone.
    (tmp_path / "run").write_text('"$@"; exit')
    command = ["uv", "run", sys.executable, "-c", script]
    done = subprocess.run(
        command, executable="sh", cwd=tmp_path, env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_nothing_of_a_local_ray_runs_on_after_sigkill_without_an_init(cluster):
    driver = """
import signal
from mlcompopt.pool import RayWorkerPool
pool = RayWorkerPool(object, 1)
print(flush=True)
signal.pause()
"""
    init_that_reaps_nothing = f"""
import ctypes, psutil, subprocess, sys
from tests.pool.watching import PATIENCE, dead
from tests.support import wait_until
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
driver = subprocess.Popen([sys.executable, "-c", {driver!r}], stdout=subprocess.PIPE)
assert driver.stdout.readline()
everyone = psutil.Process().children(recursive=True)
driver.kill()
wait_until(lambda: dead(everyone), PATIENCE)
"""
    environment = {**os.environ, "RAY_TMPDIR": str(cluster.folder)}
    command = [sys.executable, "-c", init_that_reaps_nothing]
    assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


@pytest.mark.parametrize(
    ("address", "message"),
    [("nonsense", "HOST:PORT"), ("127.0.0.1:{}", "No Ray cluster answers")],
)
def test_a_wrong_address_is_refused_at_once(address, message):
    with pytest.raises(UserError, match=message):
        RayWorkerPool(Toolbox, address=address.format(free_port()))


def test_without_ray_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"pip install 'mlcompopt\[ray\]'"):
        RayWorkerPool(Toolbox)
