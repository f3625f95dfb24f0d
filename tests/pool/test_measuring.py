"""Counters and the profiler."""

import dataclasses
import json
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

from mlcompopt.pool import CallTiming, ResourceProfiler
from mlcompopt.pool.stats import Tally
from tests.pool.toolbox import Toolbox


def test_percentiles_are_within_three_percent_and_memory_is_bounded():
    generator = random.Random(0)
    samples = [generator.lognormvariate(-4, 2) for _ in range(20_000)]
    tally = Tally()
    for seconds in samples:
        tally.add("ok", CallTiming(running_seconds=seconds, result_bytes=3))
    stats = tally.snapshot()
    p50, p90, p99 = np.percentile(samples, [50, 90, 99])
    assert dataclasses.astuple(stats.running_seconds) == pytest.approx(
        (p50, p90, p99, max(samples)), rel=0.03
    )
    assert stats.totals.running_seconds == pytest.approx(sum(samples))
    assert (stats.calls, stats.totals.result_bytes, stats.cpu_seconds.p99) == (20_000, 60_000, 0)
    assert len(pickle.dumps(tally)) < 5_000


def test_phases_get_the_cpu_and_memory_of_children():
    code = "import sys; held = b'x' * (200 << 20); print(flush=True); sys.stdin.read()"
    with ResourceProfiler(interval=0.01) as profiler:
        for _ in range(2):
            with profiler.phase("compute"):
                Toolbox().burn_in_child(0.2)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            subprocess.Popen([sys.executable, "-c", code], **pipes) as child,
            profiler.phase("hold"),
        ):
            child.stdout.readline()
    report = profiler.report()
    compute, hold, total = report["compute"], report["hold"], report["total"]
    assert compute.entries == 2 and compute.cpu_seconds - compute.own_cpu_seconds > 0.33
    assert hold.peak_memory_bytes > compute.peak_memory_bytes + (150 << 20)
    assert total.wall_seconds >= compute.wall_seconds + hold.wall_seconds
    assert json.dumps({name: dataclasses.asdict(usage) for name, usage in report.items()})


def test_a_child_that_has_yet_to_exec_adds_no_memory():
    code = """
import os
from mlcompopt.pool.profiler import tree_usage
held, (wait, release) = b"x" * (200 << 20), os.pipe()
alone = tree_usage()
if not os.fork():
    os.close(release)
    os.read(wait, 1)
    os._exit(0)
both = tree_usage()
print(both.processes - alone.processes, both.memory_bytes / alone.memory_bytes)
"""
    more, ratio = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert more == 1 and ratio == pytest.approx(1, abs=0.1)


def test_the_profiler_is_a_decorator_and_leaves_no_thread():
    profiler = ResourceProfiler()

    @profiler
    @profiler.phase("step")
    def recurse(depth):
        if not depth:
            raise KeyError
        recurse(depth - 1)

    before = set(threading.enumerate())
    with pytest.raises(KeyError):
        recurse(2)
    assert set(threading.enumerate()) <= before
    assert profiler.report()["step"].entries == 3
    assert profiler.report() == profiler.report()
