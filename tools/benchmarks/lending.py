"""Simulates the lending of CPUs on a large machine: the real planner, on a fake clock.

Compile times come from a file that validation.py's --record wrote. Without one, they are measured
now on the demo's modules. Memory bandwidth and the driver's own CPU are not modelled.
"""

import argparse
import heapq
import json
import math
import random
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlcompopt.validation.lending.planner import Lend, Pause, Planner
from mlcompopt.validation.lending.timeline import Slot


@dataclass(frozen=True)
class Workload:
    """Seconds for each task."""

    cpus: int
    rounds: Sequence[Sequence[float]]
    held_out: Sequence[float]
    link: float = 0.05
    update: float = 0.2
    signal: float = 0.001
    """What a pause, a resume or a submit takes. They are made one after another."""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    reports: int
    last_reported_round: int
    busy: float
    """The share of CPU time that was used while a report was under way."""
    busy_while_waiting: float
    """The same, while a validation task was queued or paused."""


class Simulation:
    """`mode` is none, concurrent or blocking. Blocking makes `reports` reports in all."""

    def __init__(self, load: Workload, mode: str, share=0.0, reports=0) -> None:
        self.load, self.mode, self.wanted = load, mode, reports
        self.now = self.signalled = 0.0
        self.planner = Planner(lambda: self.now)
        self.planner.cpu_share = share
        cpus = range(load.cpus)
        self.planner.add_training_workers({("training", n): Slot("here", n) for n in cpus})
        self.planner.add_validation_workers({("validation", n): "here" for n in cpus})
        self.queues = {"training": deque(), "validation": deque()}
        self.unfinished = {"training": 0, "validation": 0}
        self.ends, self.left, self.heap, self.starts = {}, {}, [], []
        self.snapshot_waits = False
        self.stages = deque()
        self.reports = self.round = self.last_reported_round = 0
        self.used, self.offered = Counter(), Counter()

    def run(self) -> Outcome:
        rounds = len(self.load.rounds)
        for number, tasks in enumerate(self.load.rounds, 1):
            self.round = number
            self.queue("training", tasks)
            self.planner.begin_batch()
            self.advance(lambda: not self.unfinished["training"])
            self.planner.reserve([Slot("here", 0)])
            self.advance(lambda: False, self.now + self.load.update, updating=True)
            self.planner.reserve([])
            self.snapshot_waits = self.mode == "concurrent"
            while self.mode == "blocking" and self.reports < self.wanted * number // rounds:
                self.snapshot_waits = True
                self.advance(lambda: not self.behind)
        busy = [self.used[key] / (self.offered[key] or math.nan) for key in ("behind", "waiting")]
        return Outcome(self.now, self.reports, self.last_reported_round, *busy)

    def conditions(self) -> list[str]:
        return ["behind"] * self.behind + ["waiting"] * bool(self.left or self.queues["validation"])

    @property
    def behind(self) -> bool:
        return bool(self.snapshot_waits or self.stages or self.unfinished["validation"])

    def queue(self, side: str, tasks: Sequence[float]) -> None:
        self.queues[side].extend(sorted(tasks, reverse=True))
        self.unfinished[side] += len(tasks)

    def advance(self, done, until=math.inf, updating=False) -> None:
        while self.now < until and not done():
            self.feed_validation()
            self.act()
            while self.heap and self.ends.get(self.heap[0][1]) != self.heap[0][0]:
                heapq.heappop(self.heap)
            deadline = self.planner.deadline or math.inf
            then = min(self.heap[0][0] if self.heap else math.inf, deadline, until)
            # A task is under way from its signal, which may be yet to come.
            self.starts = [start for start in self.starts if start > self.now]
            unsignalled = sum(min(start, then) - self.now for start in self.starts)
            for key in self.conditions():
                self.used[key] += (len(self.ends) + updating) * (then - self.now) - unsignalled
                self.offered[key] += self.load.cpus * (then - self.now)
            self.now = then
            if self.heap and self.heap[0][0] <= then:
                _, worker = heapq.heappop(self.heap)
                del self.ends[worker]
                self.planner.finished(worker)
                self.unfinished[worker[0]] -= 1
                if worker[0] == "validation" and not (self.unfinished["validation"] or self.stages):
                    self.reports += 1
                    self.last_reported_round = self.round

    def feed_validation(self) -> None:
        if not self.unfinished["validation"]:
            if self.snapshot_waits and not self.stages:
                self.snapshot_waits = False
                self.stages.extend([self.load.held_out, [self.load.link]])
            if self.stages:
                self.queue("validation", self.stages.popleft())
        self.planner.set_behind(self.behind)

    def act(self) -> None:
        self.planner.queued = {side: len(queue) for side, queue in self.queues.items()}
        for action in self.planner.decide():
            worker = action.worker
            if isinstance(action, Lend) and worker not in self.left:
                continue
            self.signalled = max(self.signalled, self.now) + self.load.signal
            if isinstance(action, Pause):
                self.left[worker] = self.ends.pop(worker) - self.now
                continue
            resumed = isinstance(action, Lend)
            work = self.left.pop(worker) if resumed else self.queues[action.side].popleft()
            self.ends[worker] = self.signalled + work
            self.starts.append(self.signalled)
            heapq.heappush(self.heap, (self.ends[worker], worker))


def compare(load: Workload, share: float) -> tuple[Outcome, Outcome, Outcome]:
    """No, concurrent and blocking validation, up to the round of the last concurrent report."""
    last = Simulation(load, "concurrent", share).run().last_reported_round
    load = replace(load, rounds=load.rounds[: last or None])
    beside = Simulation(load, "concurrent", share).run()
    blocking = Simulation(load, "blocking", reports=beside.reports).run()
    return Simulation(load, "none").run(), beside, blocking


def measure_demo() -> dict[str, list[float]]:
    from mlcompopt.corpus import open_corpus
    from mlcompopt.corpus.demo import demo_corpora
    from mlcompopt.measure.jobs import Jobs
    from mlcompopt.measure.worker import BuildWorker
    from mlcompopt.toolchains.configuration import Configuration
    from mlcompopt.toolchains.llvm.clang import find_toolchain

    toolchain, worker, seconds = find_toolchain("wheel"), BuildWorker(), []
    for corpus in map(open_corpus, demo_corpora(toolchain)):
        jobs = Jobs(corpus, toolchain)
        for module in corpus.modules:
            start = time.monotonic()
            worker.replay(jobs.compile(module, Configuration(corpus.kind)), None)
            seconds.append(time.monotonic() - start)
    return {"compile_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=Path, help="recorded compile times")
    parser.add_argument("--cpus", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--modules_per_round", type=int, nargs="+", default=[96, 384])
    parser.add_argument("--held_out", type=int, default=1000, help="modules")
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.1, 0.3])
    parser.add_argument("--signal_ms", type=float, default=0.5, help="a pause, resume or submit")
    flags = parser.parse_args()
    recorded = json.loads(flags.times.read_text()) if flags.times else measure_demo()
    times, rng = recorded["compile_seconds"], random.Random(0)
    print(
        f"SIMULATION of {flags.cpus} CPUs, from {len(times)} recorded compile times: "
        f"{flags.rounds} rounds, 5 compiles a module, {flags.held_out} held-out modules, "
        f"{flags.signal_ms} ms a signal.\n\n"
        "| modules a round | cpu_share | training speed kept | reports "
        "| kept by blocking, for as many reports | CPUs used during a report "
        "| CPUs used while a validation task waits |\n"
        "| ---: | ---: | ---: | ---: | ---: | ---: | ---: |"
    )
    held_out = rng.choices(times, k=flags.held_out)
    for modules in flags.modules_per_round:
        rounds = [rng.choices(times, k=modules) * 5 for _ in range(flags.rounds)]
        load = Workload(flags.cpus, rounds, held_out, link=0.5, signal=flags.signal_ms / 1000)
        for share in flags.shares:
            alone, beside, blocking = compare(load, share)
            print(
                f"| {modules} | {share:g} | {alone.seconds / beside.seconds:.1%} "
                f"| {beside.reports} | {alone.seconds / blocking.seconds:.1%} | {beside.busy:.1%} "
                f"| {beside.busy_while_waiting:.1%} |"
            )


if __name__ == "__main__":
    main()
