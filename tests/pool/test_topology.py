"""CPU order, plans and quotas, on made-up sysfs trees."""

import os

import pytest

from mlcompopt.pool import cpu_order, plan_cpus, usable_cpu_count
from mlcompopt.pool.topology import free_memory, read_topology


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def _machine(root, count, core, cache, node=lambda cpu: 0, capacity=None, allowed=None):
    """`core`, `cache` and `node` map a CPU to a key that it shares with its siblings."""
    for cpu in range(count):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings, sharers = (
            ",".join(str(other) for other in range(count) if key(other) == key(cpu))
            for key in (core, cache)
        )
        _write(folder / "topology/thread_siblings_list", siblings)
        for index, (level, shared) in enumerate([(1, siblings), (3, sharers)]):
            _write(folder / f"cache/index{index}/level", level)
            _write(folder / f"cache/index{index}/shared_cpu_list", shared)
        (folder / f"node{node(cpu)}").mkdir()
        if capacity:
            _write(folder / "cpu_capacity", capacity(cpu))
    return read_topology(allowed or range(count), root)


def _ids(topology):
    return [cpu.id for cpu in topology]


def test_amd_zen_with_256_threads_keeps_validation_off_the_trainers_cache(tmp_path):
    zen = _machine(
        tmp_path, 256, lambda c: c % 128, lambda c: c % 128 // 8, lambda c: c % 128 // 64
    )
    assert _ids(zen) == list(range(256))
    plan = plan_cpus(trainer_cpus=2, topology=zen)
    assert plan.trainer == (0, 1) and len(plan.workers) == 256
    assert set(plan.workers) - set(plan.validation) == {*range(8), *range(128, 136)}


def test_intel_with_adjacent_threads_uses_whole_cores_first(tmp_path):
    intel = _machine(tmp_path, 8, lambda c: c // 2, lambda c: 0)
    assert _ids(intel) == [0, 2, 4, 6, 1, 3, 5, 7]
    assert plan_cpus(topology=intel).validation == (2, 4, 6, 3, 5, 7)
    assert plan_cpus(3, topology=intel).workers == (0, 2, 4)


def test_sockets_with_interleaved_numbers_are_taken_one_at_a_time(tmp_path):
    xeon = _machine(tmp_path, 8, lambda c: c, lambda c: c % 2, lambda c: c % 2)
    assert _ids(xeon) == [0, 2, 4, 6, 1, 3, 5, 7]
    # Keeping off the trainer's cache would leave half the machine idle.
    assert plan_cpus(topology=xeon).validation == (2, 4, 6, 1, 3, 5, 7)


def test_hybrid_intel_takes_small_cores_before_second_threads(tmp_path):
    _write(tmp_path / "sys/devices/cpu_atom/cpus", "4-7")
    hybrid = _machine(tmp_path, 8, lambda c: c // 2 if c < 4 else c, lambda c: 0)
    assert _ids(hybrid) == [0, 2, 4, 5, 6, 7, 1, 3]
    assert [cpu.id for cpu in hybrid if cpu.efficient] == [4, 5, 6, 7]


def test_arm_gives_the_trainer_a_big_core(tmp_path):
    arm = _machine(tmp_path, 6, int, lambda c: c // 4, capacity=lambda c: 1024 if c > 3 else 446)
    assert _ids(arm) == [4, 5, 0, 1, 2, 3]
    assert plan_cpus(topology=arm).trainer == (4,)


def test_only_the_mask_is_used(tmp_path):
    masked = _machine(tmp_path, 64, lambda c: c % 39, lambda c: 0, allowed={5, 7, 44})
    plan = plan_cpus(4, topology=masked)
    assert (plan.workers, plan.trainer, plan.validation) == ((5, 7, 44, 5), (5,), (7,))
    assert plan_cpus(order=[44, 7], topology=masked).trainer == (44,)
    with pytest.raises(ValueError, match=r"\[6\] are outside the affinity mask"):
        plan_cpus(order=[5, 6], topology=masked)


@pytest.mark.parametrize(
    ("cpus", "workers", "trainer_cpus", "expected"),
    [
        ([3], None, 1, ((3,), (3,), (3,))),
        ([3], 2, 4, ((3, 3), (3,), (3,))),
        ([0, 1], None, 8, ((0, 1), (0,), (1,))),
        ([0, 1], 1, 1, ((0,), (0,), (1,))),
    ],
)
def test_small_machines_without_sysfs(tmp_path, cpus, workers, trainer_cpus, expected):
    plan = plan_cpus(workers, trainer_cpus, topology=read_topology(cpus, tmp_path))
    assert (plan.workers, plan.trainer, plan.validation) == expected


@pytest.mark.parametrize(("quota", "count"), [(50_000, 1), (150_000, 2), (None, 8), (9_900_000, 8)])
@pytest.mark.parametrize("folder", ["", "pod", "pod/job"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_anywhere_above_us_limits_the_count(tmp_path, version, folder, quota, count):
    groups = tmp_path / "sys/fs/cgroup"
    if version == 1:
        _write(tmp_path / "proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/pod/job\n0::/")
        _write(groups / "cpu,cpuacct" / folder / "cpu.cfs_quota_us", quota or -1)
        _write(groups / "cpu,cpuacct" / folder / "cpu.cfs_period_us", 100_000)
    else:
        _write(tmp_path / "proc/self/cgroup", "0::/pod/job")
        _write(groups / "pod/job/cpu.max", "max 100000")
        _write(groups / folder / "cpu.max", f"{quota or 'max'} 100000")
    assert usable_cpu_count(range(8), tmp_path) == count


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_bounds_its_free_memory(tmp_path, group, file):
    _write(tmp_path / "proc/self/cgroup", group)
    _write(tmp_path / "sys/fs/cgroup" / file, "max")
    assert free_memory(tmp_path) > 4096
    _write(tmp_path / "sys/fs/cgroup" / file, 4096)
    assert free_memory(tmp_path) == 4096


def test_pin_must_be_a_truth_value():
    with pytest.raises(TypeError, match="True, False or None, not 'no'"):
        plan_cpus(pin="no")


def test_this_machine():
    assert sorted(cpu_order()) == sorted(os.sched_getaffinity(0))
    assert 1 <= usable_cpu_count() == len(plan_cpus().workers) <= len(cpu_order())
