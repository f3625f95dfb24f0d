"""Stateful worker processes that can be paused, pinned and cancelled, with their children."""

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
from mlcompopt.pool.profiler import PhaseUsage, ResourceProfiler
from mlcompopt.pool.protocols import Worker, WorkerPool
from mlcompopt.pool.shared_file import SharedFile
from mlcompopt.pool.stats import CallStats, Percentiles, PoolStats
from mlcompopt.pool.topology import CpuPlan, cpu_order, plan_cpus, usable_cpu_count

__all__ = [
    "Call",
    "CallInterrupted",
    "CallStats",
    "CallTimeoutError",
    "CallTiming",
    "CancellationManager",
    "CpuPlan",
    "LocalWorkerPool",
    "NodeLostError",
    "Percentiles",
    "PhaseUsage",
    "PoolClosedError",
    "PoolError",
    "PoolStats",
    "ResourceProfiler",
    "SerializationError",
    "SharedFile",
    "Worker",
    "WorkerCrashError",
    "WorkerPool",
    "WorkerStartError",
    "cpu_order",
    "plan_cpus",
    "usable_cpu_count",
]
