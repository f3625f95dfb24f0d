"""Stateful worker processes that can be paused, pinned and cancelled, with their children."""

from typing import TYPE_CHECKING

from mlcompopt.pool.call import Call, CallTiming
from mlcompopt.pool.cancellation import CallInterrupted, CancellationManager
from mlcompopt.pool.errors import (
    CallTimeoutError,
    NodeLostError,
    PoolClosedError,
    PoolError,
    SerializationError,
    WorkerCrashError,
    WorkerStartError,
)
from mlcompopt.pool.local import LocalWorkerPool
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.movable import movable
from mlcompopt.pool.profiler import PhaseUsage, ResourceProfiler
from mlcompopt.pool.protocols import Worker, WorkerPool
from mlcompopt.pool.shared_file import SharedFile
from mlcompopt.pool.stats import CallStats, Percentiles, PoolStats
from mlcompopt.pool.topology import CpuPlan, cpu_order, plan_cpus, usable_cpu_count

if TYPE_CHECKING:
    from mlcompopt.pool.cluster.pool import RayWorkerPool
else:

    def __getattr__(name):
        """Every worker imports this package, and has no use for the cluster's code."""
        if name != "RayWorkerPool":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mlcompopt.pool.cluster.pool import RayWorkerPool

        return RayWorkerPool


__all__ = [
    "Call",
    "CallInterrupted",
    "CallStats",
    "CallTimeoutError",
    "CallTiming",
    "CancellationManager",
    "CpuPlan",
    "LocalWorkerPool",
    "Machine",
    "NodeLostError",
    "Percentiles",
    "PhaseUsage",
    "PoolClosedError",
    "PoolError",
    "PoolStats",
    "RayWorkerPool",
    "ResourceProfiler",
    "SerializationError",
    "SharedFile",
    "Worker",
    "WorkerCrashError",
    "WorkerPool",
    "WorkerStartError",
    "cpu_order",
    "movable",
    "plan_cpus",
    "usable_cpu_count",
]
