"""Keeps a pool's workers in step with the cluster's nodes."""

import collections
import logging
import os
import time

from mlcompopt.pool import procfs
from mlcompopt.pool.cluster import placement
from mlcompopt.pool.cluster.demand import Demand
from mlcompopt.pool.cluster.link import START_SECONDS, NodeLink, WorkerSettings
from mlcompopt.pool.cluster.runtime import ClusterNode, Connection
from mlcompopt.pool.errors import NodeLostError, WorkerStartError
from mlcompopt.pool.profiler import Usage
from mlcompopt.pool.router import Router

_MAX_LOSSES_PER_NODE = 3
_STABLE_SECONDS = 600.0
_SCALE_UP_SECONDS = 600.0

_log = logging.getLogger(__name__)


class Fleet:
    """One thread at a time calls `reconcile`. Others only read, and set `paused` and `cpus`."""

    def __init__(
        self,
        connection: Connection,
        recipe: WorkerSettings,
        count: int | None,
        beside: "Fleet | None",
    ) -> None:
        self.connection = connection
        self.router = Router()
        self.demand = Demand()
        self.links: tuple[NodeLink, ...] = ()
        self.ended: list[NodeLink] = []  # Whose threads may still run.
        self.paused = False  # These two are what the workers of a new node inherit.
        self.cpus: frozenset[int] | None = None
        self._recipe, self._count, self._beside = recipe, count, beside
        self._hosts: dict[NodeLink, NodeLink] = {}
        self._descendants: set[NodeLink] = set()
        self._losses: dict[str, list[float]] = collections.defaultdict(list)
        self._refused: set[str] = set()
        self._problem: Exception | None = None
        self._lost_cpu_seconds = 0.0
        self._nodes: list[ClusterNode] = []
        self._had_workers_at = time.monotonic()

    @property
    def starting(self) -> bool:
        return any(not link.workers for link in self.links)

    @property
    def _patience(self) -> float:
        """A head without CPUs is the mark of a cluster that boots machines on demand."""
        if self._recipe.start_timeout is not None:
            return self._recipe.start_timeout
        return START_SECONDS if all(node.cpus for node in self._nodes) else _SCALE_UP_SECONDS

    @property
    def _lacking(self) -> int:
        wanted = 0 if self._beside else self._count or 1
        return max(0, wanted - sum(link.count for link in self.links))

    def start(self) -> None:
        """Returns when the workers are there. A node that is refused now fails the pool."""
        began, told = time.monotonic(), False
        while True:
            overdue = time.monotonic() - began > self._patience
            self.reconcile(strict=True, recruit=not overdue)
            if not self.starting:
                if len(self.router.workers) >= (1 if self._beside else self._count or 1):
                    return
                if overdue:
                    raise self._shortfall(self._count or 1)
            if self._lacking and not told:
                told = True
                _log.info(
                    "Waiting up to %g s for %d more CPUs in the cluster",
                    self._patience,
                    self._lacking,
                )
            time.sleep(0.05)

    def _shortfall(self, wanted: int) -> WorkerStartError:
        have, nodes = len(self.router.workers), self._nodes
        return WorkerStartError(
            f"{wanted} workers are wanted, but after {self._patience:g} s the cluster "
            f"has room for {have}: {wanted - have} short. Its {len(nodes)} nodes have "
            f"{sum(node.cpus for node in nodes):g} CPUs in all, and a worker needs a free one. "
            "Add nodes, or ask for fewer workers."
            + (f" The last trouble: {self._problem}" if self._problem else "")
        )

    def reconcile(self, strict: bool = False, recruit: bool = True) -> None:
        try:
            self._nodes = self.connection.nodes()
        except Exception as error:
            self._problem = error  # Without its head, the cluster's actors fail by themselves.
        else:
            self._drop_failed(strict)
            if recruit:
                self._recruit()
                self.demand.show(self._lacking)
        for link in self.links:
            if not link.starting and not link.workers:
                self._open(link)
        with self.router:
            if self.router.workers:
                self._had_workers_at = time.monotonic()
            elif time.monotonic() - self._had_workers_at > self._patience:
                self.router.fail(self.router.failure or self._shortfall(1))

    def _drop_failed(self, strict: bool) -> None:
        alive = {node.id for node in self._nodes}
        self.ended = [link for link in self.ended if link.is_alive()]
        for link in self.links:
            if link.node.id not in alive:
                link.abandon(NodeLostError(f"node {link.node.address} left the cluster"))
            elif link in self._hosts and self._hosts[link].failure:
                link.abandon(NodeLostError(f"node {link.node.address} lost the other pool"))
            if link.failure is None:
                continue
            self._problem = link.failure
            self._losses[link.node.id].append(time.monotonic())
            with self.router:
                self.links = tuple(other for other in self.links if other is not link)
                if link not in self._descendants:
                    self._lost_cpu_seconds += link.usage.cpu_seconds
            self.ended.append(link)
            self._hosts.pop(link, None)
            self._descendants.discard(link)
            if isinstance(link.failure, WorkerStartError):
                if strict:
                    raise link.failure
                self._refused.add(link.node.id)
                _log.warning("Not using a node that joined: %s", link.failure)
            elif not link.workers:
                _log.warning("Can't start workers: %s", link.failure)

    def _is_usable(self, node: ClusterNode) -> bool:
        recent = time.monotonic() - _STABLE_SECONDS
        losses = sum(moment > recent for moment in self._losses.get(node.id, ()))
        return node.id not in self._refused and losses < _MAX_LOSSES_PER_NODE

    def _recruit(self) -> None:
        nodes = {node.id: node for node in self._nodes if self._is_usable(node)}
        wanted = self._count and self._count - sum(link.count for link in self.links)
        if self._beside is not None:
            for host in self._beside.links:
                count = host.count if wanted is None else min(host.count, wanted)
                unpaired = host.workers and host not in self._hosts.values()
                if count and unpaired and not host.failure and host.node.id in nodes:
                    self._hosts[self._add(host.node, count, 0.0)] = host
                    wanted = wanted and wanted - count
            return
        reserved: dict[str, float] = collections.defaultdict(float)
        for link in self.links:
            reserved[link.node.id] += link.reserved_cpus
        rooms = {name: placement.room(node, reserved[name]) for name, node in nodes.items()}
        for name, count in placement.share_out(rooms, wanted).items():
            self._add(nodes[name], count, count * placement.cpus_per_worker(nodes[name]))

    def _add(self, node: ClusterNode, count: int, cpus: float) -> NodeLink:
        link = NodeLink(self.router, self._recipe, node, count, cpus)
        self.links += (link,)
        return link

    def _open(self, link: NodeLink) -> None:
        with self.router:
            if link.failure is not None or self.router.closed:
                return
            machine, agent_pid, _ = link.started
            if machine.is_here and agent_pid in procfs.family([os.getpid()]):
                self._descendants.add(link)
            link.open(self._homes(link))
            self.router.failure = None
            for worker in link.workers:
                if self.cpus is not None and self.cpus.issubset(machine.cpus):
                    worker.pin(self.cpus)
                worker.set_paused(self.paused)
                self.router.feed(worker)

    def _homes(self, link: NodeLink) -> list[int]:
        if link in self._hosts:
            return [worker.home_cpu for worker in self._hosts[link].workers[: link.count]]
        machine = link.started.machine
        taken = [
            worker.home_cpu
            for other in self.links
            for worker in other.workers
            if worker.machine.boot_id == machine.boot_id
        ]
        return placement.choose_homes(machine.cpus, taken, link.count)

    def usage(self) -> Usage:
        """Of the nodes that a profiler doesn't see among this process's descendants."""
        links, lost = self.links, self._lost_cpu_seconds
        remote = [link.usage for link in links if link not in self._descendants]
        return Usage(
            lost + sum(usage.cpu_seconds for usage in remote),
            sum(usage.memory_bytes for usage in remote),
            sum(usage.processes for usage in remote),
        )
