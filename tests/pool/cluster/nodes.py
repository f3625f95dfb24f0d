"""A real Ray cluster on loopback, whose nodes can be killed."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from mlcompopt.pool.cluster.internals import LOOPBACK_SWITCH
from tests.support import wait_until

ENVIRONMENT = {
    LOOPBACK_SWITCH: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # So that Ray doesn't make one in the home folder.
}
_DIE_WITH_PARENT = "import ctypes; ctypes.CDLL(None).prctl(1, 9)"  # PR_SET_PDEATHSIG, SIGKILL
_HEAD = """
from unittest import mock
from mlcompopt.pool.cluster.internals import on_loopback
with on_loopback(), mock.patch("ray._private.node.Node.start_ray_client_server"):
    from ray.scripts.scripts import main
    main()
"""
# On loopback `ray start` makes heads only. Further nodes are made as ray.cluster_utils makes them.
_MEMBER = """
import signal, sys, ray
settings = ray._private.parameter.RayParams(
    gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), node_ip_address="127.0.0.1",
    object_store_memory=500_000_000, include_log_monitor=False, node_manager_port=0,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=None,
)
node = ray._private.node.Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Node:
    """Its temporary folder is its own, and its `NODE_NAME` tells workers where they are."""

    def __init__(self, folder, name, arguments, environment):
        self.name = name
        self.folder = folder / name
        self.folder.mkdir()
        self._log = folder / f"{name}.log"
        settings = {"TMPDIR": str(self.folder), "NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _DIE_WITH_PARENT + arguments[0], *arguments[1:]],
                env={**os.environ, **settings, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_up(self):
        started = "Ray runtime started"
        wait_until(lambda: started in self._log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()

    def descendants(self):
        if self._process.poll() is not None:
            return []
        return psutil.Process(self._process.pid).children(recursive=True)

    def leftovers(self):
        return list(self.folder.glob("mlcompopt-*"))

    def kill(self):
        """As a power cut would: nothing on it gets to report another's death."""
        self._process.send_signal(signal.SIGSTOP)
        doomed = set()
        while found := set(self.descendants()) - doomed:
            doomed |= found
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.kill()
        self._process.wait()


class Cluster:
    """Use it under ENVIRONMENT."""

    def __init__(self):
        # Short, because the paths of Ray's sockets must fit in 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.address = f"127.0.0.1:{free_port()}"
        self.nodes = []

    def add(self, cpus, **environment):
        if self.nodes:
            arguments = [_MEMBER, self.address, str(cpus)]
        else:
            arguments = [
                *(_HEAD, "start", "--head", "--block", f"--num-cpus={cpus}"),
                *("--node-ip-address=127.0.0.1", f"--port={self.address.partition(':')[2]}"),
                *("--include-dashboard=false", "--disable-usage-stats", "--no-monitor"),
                *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
                *(f"--temp-dir={self.folder}/ray", "--object-store-memory=500000000"),
                '--system-config={"enable_worker_prestart": false}',  # Ours can't use those.
            ]
        self.nodes.append(Node(self.folder, f"node{len(self.nodes)}", arguments, environment))
        self.nodes[-1].wait_until_up()
        return self.nodes[-1]

    def close(self):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
