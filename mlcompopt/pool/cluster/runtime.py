"""Joining or starting Ray, its nodes, and actors."""

import contextlib
import dataclasses
import ipaddress
import logging
import os
import queue
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any

from mlcompopt.base.errors import UserError
from mlcompopt.pool import procfs
from mlcompopt.pool.cluster.internals import alone, as_driver, free_cpus, load_ray, on_loopback
from mlcompopt.pool.cluster.janitor import Janitor
from mlcompopt.pool.errors import NodeLostError
from mlcompopt.pool.pickling import describe

_JOIN_SECONDS = 45.0
_ACTOR_ENVIRONMENT = {
    # Ray would kill the keepers before they could clean up, and run the workers at nice 15.
    "RAY_kill_child_processes_on_worker_exit": "false",
    "RAY_worker_niceness": "0",
}


@dataclasses.dataclass(frozen=True)
class ClusterNode:
    """Its CPUs are Ray's logical ones, which may be fractions."""

    id: str
    address: str
    cpus: float
    free_cpus: float


def _is_loopback(address: str) -> bool:
    """Also makes sure that something listens there, since Ray would keep trying for minutes."""
    if address == "auto":
        return False
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit() or int(port) > 65535:
        raise UserError(f"The Ray address must be 'local', 'auto' or HOST:PORT, not {address!r}.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, "
            "or give the address 'local'."
        ) from None


class Connection:
    """A process has one connection to Ray, which its pools share and the last one closes."""

    _lock = threading.Lock()
    _current: "Connection | None" = None

    def __init__(self, address: str, local_cpus: int) -> None:
        self.address = address
        self._users = 0
        self._thread: threading.Thread | None = None
        self._released: queue.SimpleQueue[None] = queue.SimpleQueue()
        if load_ray().is_initialized():
            return  # The program's own, which it will also close.
        loopback = address == "local" or _is_loopback(address)
        connected: Future[None] = Future()
        # Ray's processes die with the thread that started them, and only on the main thread
        # does Ray replace the handler of SIGTERM.
        self._thread = threading.Thread(
            target=self._hold, args=[local_cpus, loopback, connected], name="ray", daemon=True
        )
        self._thread.start()
        try:
            connected.result(None if address == "local" else _JOIN_SECONDS)
        except BaseException as error:
            self._released.put(None)
            if isinstance(error, TimeoutError):
                raise UserError(
                    f"Ray at {address} did not let this process join within {_JOIN_SECONDS:g} s. "
                    "Give the address that `ray start --head` printed, on a machine of the cluster."
                ) from None
            raise

    @classmethod
    def acquire(cls, address: str, local_cpus: int) -> "Connection":
        with cls._lock:
            if cls._current is None:
                cls._current = cls(address, local_cpus)
            elif cls._current.address != address:
                raise UserError(f"This process already uses Ray at {cls._current.address}.")
            cls._current._users += 1
            return cls._current

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Connection._current = None
                self._released.put(None)
                if self._thread is not None:
                    self._thread.join()

    def _hold(self, local_cpus: int, loopback: bool, connected: Future[None]) -> None:
        ray, excepthook = load_ray(), sys.excepthook
        janitor = None
        local = {"num_cpus": local_cpus, "include_dashboard": False}
        try:
            settings = alone if self.address == "local" else on_loopback if loopback else as_driver
            with settings():
                ray.init(
                    self.address,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    **(local if self.address == "local" else {}),
                )
            if self.address == "local" and procfs.lists_children():
                # Ray's helpers outlive a raylet that no init reaps.
                started = procfs.children(os.getpid(), [threading.get_native_id()])
                janitor = Janitor(pids=procfs.family(started))
        except Exception as error:
            connected.set_exception(UserError(f"Can't use Ray at {self.address}: {error}"))
        else:
            sys.excepthook = excepthook
            connected.set_result(None)
            self._released.get()
        finally:
            ray.shutdown()
            if janitor is not None:
                janitor.finish()

    def nodes(self) -> list[ClusterNode]:
        """The living ones."""
        ray, free = load_ray(), free_cpus()
        return [
            ClusterNode(
                node["NodeID"],
                node["NodeManagerAddress"],
                node["Resources"].get("CPU", 0.0),
                free.get(node["NodeID"], 0.0),
            )
            for node in ray.nodes()
            if node["Alive"]
        ]


class Actor:
    """An instance of `kind` on one node. Two of its methods can run at a time."""

    def __init__(self, kind: type, node: ClusterNode, cpus: float) -> None:
        self._ray = ray = load_ray()
        self._node = node
        placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, False)
        self._handle = ray.remote(
            num_cpus=cpus,
            max_concurrency=2,
            scheduling_strategy=placement,
            runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
            enable_task_events=False,
        )(kind).remote()

    def call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        """After any failure the call may or may not have run, so the actor counts as lost."""
        try:
            return self._ray.get(getattr(self._handle, method).remote(*args), timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            raise NodeLostError(f"node {self._node.address} did not answer in time") from None
        except Exception as error:
            cause = " ".join(describe(error).split())
            raise NodeLostError(f"node {self._node.address} was lost ({cause})") from None

    def kill(self) -> None:
        with contextlib.suppress(Exception):  # The cluster itself may be gone.
            self._ray.kill(self._handle)
