"""Measures what validation costs training, on the demo's modules. Run it on a quiet machine.

Each round is played once without validation and once for each share, in turning order, so that a
drift in the machine's speed hits all alike. A share's validation stands still between its turns.
Each report that it delivers is also made by blocking validation, which has all CPUs to itself.
The update is a stand-in that uses one CPU for a set time.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.worker import Builder, BuildWorker, Exploration
from mlcompopt.measure.worker.episodes import EPISODE_PASSES
from mlcompopt.pool import LocalWorkerPool, SharedFile, plan_cpus
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.cpus import BorrowedCpus
from mlcompopt.validation.lending.scheduler import Scheduler
from mlcompopt.validation.runner import ValidationRunner
from mlcompopt.validation.settings import ValidationSettings

PLAN = plan_cpus()


def snapshot(step: int) -> Policy:
    """Inlines below a cost that changes with each step, so that few compiles can be spared."""
    limit = random.Random(step).uniform(0, 60)
    layer = np.array([[-1.0]]), np.array([np.arcsinh(limit)])
    return Policy(("cost_estimate",), (layer,), step=step)


def idle_seconds() -> float:
    cpus = psutil.cpu_times(percpu=True)
    return sum(cpus[cpu].idle + cpus[cpu].iowait for cpu in PLAN.workers)


def explore(job, policy, seed, worker):
    return worker.submit(Builder.explore, job, policy, Exploration(seed, 0.3, 0.02), None)


@dataclass
class Mode:
    """One way to train, with a scheduler of its own."""

    scheduler: Scheduler
    share: float = 0.0
    runner: ValidationRunner | None = None
    seconds: list[float] = field(default_factory=list)
    compile_seconds: list[float] = field(default_factory=list)
    reports: int = 0
    blocking_seconds: float = 0.0
    seconds_with_work: float = 0.0
    idle_with_work: float = 0.0
    parked: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def park(self) -> None:
        self.scheduler.set_limits(0, None)
        self.parked.enter_context(self.scheduler.trainer_busy(PLAN.workers))

    def play(self, step: int, tasks, update_seconds: float) -> list[int]:
        """An update and then a round. Returns the steps that were reported meanwhile."""
        start, idle = time.monotonic(), idle_seconds()
        self.scheduler.set_limits(self.share, None)
        with self.scheduler.trainer_busy():
            self.parked.close()
            block, end = bytes(1 << 20), time.thread_time() + update_seconds
            while time.thread_time() < end:
                hashlib.sha256(block)
        if self.runner:
            self.runner.submit(snapshot(step))
        for _, call in self.scheduler.run(tasks):
            call.result()
            self.compile_seconds.append(call.timing.running_seconds)
        self.seconds.append(time.monotonic() - start)
        idle = idle_seconds() - idle
        self.park()
        steps = [report.step for report in self.runner.poll()] if self.runner else []
        self.reports += len(steps)
        if step not in steps:
            self.seconds_with_work += self.seconds[-1]
            self.idle_with_work += idle
        return steps


def print_table(alone: Mode, modes: list[Mode]) -> None:
    compiles, base = len(alone.compile_seconds), sum(alone.seconds)
    print(f"{len(PLAN.workers)} CPUs; {len(alone.seconds)} rounds, {compiles} compiles a row.\n")
    print(
        "| validation | compiles a second | speed kept (± standard error) | target | reports "
        "| CPUs used while validation has work |\n| --- | ---: | ---: | ---: | ---: | ---: |"
    )
    print(f"| none | {compiles / base:.2f} | 100% | | 0 | |")
    for mode in modes:
        total = sum(mode.seconds)
        kept = base / total
        misfits = [a - kept * b for a, b in zip(alone.seconds, mode.seconds, strict=True)]
        error = statistics.stdev(misfits) * len(misfits) ** 0.5 / total
        offered = mode.seconds_with_work * len(PLAN.workers)
        used = f"{1 - mode.idle_with_work / offered:.1%}" if offered else ""
        print(
            f"| concurrent, cpu_share={mode.share:g} | {compiles / total:.2f} "
            f"| {kept:.1%} ± {error:.1%} | {0.98 - mode.share:.0%} | {mode.reports} | {used} |"
        )
        total = base + mode.blocking_seconds
        print(
            f"| blocking, the same reports | {compiles / total:.2f} | {base / total:.1%} | "
            f"| {mode.reports} | |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=450, help="how long to measure")
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.1])
    parser.add_argument("--modules_per_round", type=int, default=8)
    parser.add_argument("--update_seconds", type=float, default=0.2)
    parser.add_argument("--record", type=Path, help="write compile times for lending.py")
    flags = parser.parse_args()
    toolchain = find_toolchain("wheel")
    train, held_out = map(open_corpus, demo_corpora(toolchain))
    train_jobs, config = Jobs(train, toolchain), Configuration(train.kind)
    make_pool = functools.partial(LocalWorkerPool, BuildWorker)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(make_pool())

        def validating(share: float) -> Mode:
            scheduler, root = Scheduler(pool, PLAN), Path(tempfile.mkdtemp(dir=folder))
            for cache in list(folder.glob("*/validation_cache"))[:1]:
                shutil.copytree(cache, root / cache.name)
            settings, scored = ValidationSettings(share), HeldOut([held_out], [train])
            cpus = BorrowedCpus(scheduler, make_pool, settings)
            runner = ValidationRunner(cpus, toolchain, scored, root, settings, Objective(), {})
            stack.enter_context(runner).submit(snapshot(0))
            runner.finish()  # Baselines are made once in a run's life, and so are not timed.
            runner.poll()
            return Mode(scheduler, share, runner)

        alone = Mode(Scheduler(pool, PLAN))
        modes = [validating(share) for share in flags.shares]
        blocking = [validating(0).runner for _ in modes]
        (folder / "policy.json").write_bytes(snapshot(0).to_bytes())
        policy, rng = SharedFile(folder / "policy.json"), random.Random(0)
        turns, step, end = [alone, *modes], 0, time.monotonic() + flags.seconds
        while step < 2 or time.monotonic() < end:
            step += 1
            modules = rng.choices(train.modules, k=flags.modules_per_round)
            modules.sort(key=lambda module: -module.byte_size())
            jobs = [train_jobs.compile(module, config, EPISODE_PASSES) for module in modules]
            tasks = [functools.partial(explore, job, policy, n) for job in jobs for n in range(5)]
            turns = turns[1:] + turns[:1]
            reported = {id(mode): mode.play(step, tasks, flags.update_seconds) for mode in turns}
            for mode, runner in zip(modes, blocking, strict=True):
                for number in reported[id(mode)]:
                    start = time.monotonic()
                    runner.submit(snapshot(number))
                    runner.finish()
                    mode.blocking_seconds += time.monotonic() - start
    print_table(alone, modes)
    if flags.record:
        flags.record.write_text(json.dumps({"compile_seconds": alone.compile_seconds}))


if __name__ == "__main__":
    main()
