"""Which CPUs this process may use, how many of them, and which share a core or a cache."""

import dataclasses
import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import psutil

from mlcompopt.pool.checks import check_cpus

_ROOT = Path("/")


@dataclasses.dataclass(frozen=True)
class Cpu:
    """A logical CPU. A core or cache is named by the lowest CPU in it."""

    id: int
    core: int
    cache: int  # The last level, usually L3.
    node: int  # NUMA.
    efficient: bool = False  # One of the small cores of a hybrid processor.


@dataclasses.dataclass(frozen=True)
class CpuPlan:
    """Who runs where. `trainer` and `validation` overlap only if there is a single CPU."""

    workers: tuple[int, ...]  # Each worker's home.
    trainer: tuple[int, ...]  # What the trainer keeps during its update.
    validation: tuple[int, ...]  # The homes that validation may borrow meanwhile.
    pin: bool | None = True  # None pins only on a machine whose CPUs the workers fill.


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cpu_list(path: Path) -> list[int]:
    """Reads the kernel's `0-3,8` form."""
    cpus: list[int] = []
    for span in filter(None, _text(path).split(",")):
        first, _, last = span.partition("-")
        if first.isdigit():
            cpus += range(int(first), int(last or first) + 1)
    return cpus


def read_topology(allowed: Collection[int] | None = None, root: Path = _ROOT) -> tuple[Cpu, ...]:
    """The allowed CPUs in cache-sharing order. What sysfs doesn't tell counts as not shared."""
    ids = sorted(os.sched_getaffinity(0) if allowed is None else allowed)
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in ids}
    capacities = {cpu: int(_text(folders[cpu] / "cpu_capacity") or 0) for cpu in ids}
    # Capacities also differ by a few percent between like cores that boost differently.
    small = {cpu for cpu in ids if capacities[cpu] < 0.8 * max(capacities.values())}
    small.update(_cpu_list(root / "sys/devices/cpu_atom/cpus"))
    cpus = []
    for cpu, folder in folders.items():
        core = min(_cpu_list(folder / "topology/thread_siblings_list"), default=cpu)
        caches = [
            (_text(index / "level"), min(_cpu_list(index / "shared_cpu_list"), default=core))
            for index in folder.glob("cache/index*")
        ]
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        cpus.append(Cpu(cpu, core, max(caches, default=("", core))[1], node, cpu in small))
    cpus.sort(key=lambda cpu: (cpu.efficient, cpu.node, cpu.cache, cpu.core, cpu.id))
    # A core's second thread adds far less than another core does, so those come last.
    rank = {
        cpu: index
        for _, siblings in itertools.groupby(cpus, key=lambda cpu: cpu.core)
        for index, cpu in enumerate(siblings)
    }
    return tuple(sorted(cpus, key=rank.__getitem__))


def cpu_order() -> tuple[int, ...]:
    """One allowed thread of each core, cache by cache and fast cores first; then the rest."""
    return tuple(cpu.id for cpu in read_topology())


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, any of which may hold the tightest quota."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for mount in {controllers, controller} if controllers else {""}:
                # A container sees its own cgroup at the top, whatever the path says.
                for folder in (relative, *relative.parents):
                    yield root / "sys/fs/cgroup" / mount / folder


def _quota(folder: Path) -> float:
    quota, _, period = _text(folder / "cpu.max").partition(" ")
    if not quota:
        quota, period = _text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def usable_cpu_count(allowed: Collection[int] | None = None, root: Path = _ROOT) -> int:
    """The CPUs in the affinity mask, or the cgroup's quota rounded up if that is fewer."""
    count = len(os.sched_getaffinity(0) if allowed is None else allowed)
    return max(1, math.ceil(min([count, *map(_quota, _cgroup_folders(root, "cpu"))])))


def free_memory(root: Path = _ROOT) -> int:
    """The machine's available bytes, or the cgroup's limit if that is less."""
    limits = [
        _text(folder / name)
        for folder in _cgroup_folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])


def plan_cpus(
    workers: int | None = None,
    trainer_cpus: int = 1,
    order: Sequence[int] | None = None,
    *,
    topology: Sequence[Cpu] | None = None,
    pin: bool | None = None,
) -> CpuPlan:
    """Shares out the CPUs. `order` replaces `cpu_order()`, and `topology` this machine's.

    The trainer gets the first CPUs. Validation gets the other homes, less those on the trainer's
    cores, and less those on its caches if that leaves at least three quarters of them.
    Giving an `order` turns pinning on, unless `pin` is False.
    """
    if trainer_cpus < 1 or (workers is not None and workers < 1):
        raise ValueError("workers and trainer_cpus must be at least 1")
    if pin is not None and not isinstance(pin, bool):
        raise TypeError(f"pin must be True, False or None, not {pin!r}")
    if pin is None and order is not None:
        pin = True
    cpus = {cpu.id: cpu for cpu in (read_topology() if topology is None else topology)}
    ids = list(cpus if order is None else dict.fromkeys(order))
    check_cpus(ids, cpus)
    usable = min(len(ids), usable_cpu_count()) if topology is None else len(ids)
    homes = tuple(itertools.islice(itertools.cycle(ids), workers or usable))
    trainer = ids[: max(1, min(trainer_cpus, usable - 1))]
    others = [cpu for cpu in dict.fromkeys(homes) if cpu not in trainer]
    if not others and usable > len(trainer):
        others = [cpu for cpu in ids if cpu not in trainer][:1]
    cores, caches = {cpus[cpu].core for cpu in trainer}, {cpus[cpu].cache for cpu in trainer}
    others = [cpu for cpu in others if cpus[cpu].core not in cores] or others
    apart = [cpu for cpu in others if cpus[cpu].cache not in caches]
    if len(apart) >= 0.75 * len(others):
        others = apart
    return CpuPlan(homes, tuple(trainer), tuple(others or trainer), pin)
