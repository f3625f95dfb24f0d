"""What answering the inliner from Python costs, beside a file of recorded answers and plain clang.

    python -m tools.benchmarks.compile --policy_path=DIR [--data_path=CORPUS] [--repeats=5]

Everything runs on one CPU, as in a training worker. The ways alternate module by module.
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.corpus.replay import Job
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.worker import BuildWorker, Exploration
from mlcompopt.measure.worker.episodes import EPISODE_PASSES
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.llvm.inliner import REPLIES, Inliner
from mlcompopt.toolchains.policy import Policy


def replay(job: Job, replies: bytes) -> bytes:
    """Compiles with the answers in a regular file, which is the limit for any host."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "channel.in").write_bytes(replies)
        options = tuple(Inliner.flags(Path(scratch, "channel"))[1::2])
        configs = {number: each._replace(options=options) for number, each in job.configs.items()}
        made, _ = BuildWorker().replay(dataclasses.replace(job, configs=configs), None)
    (content,) = made.outputs.values()
    return content


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy_path", type=Path, required=True)
    parser.add_argument("--data_path", type=Path, help="default: the demo's held-out corpus")
    parser.add_argument("--clang_path", default="wheel")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    toolchain = find_toolchain(args.clang_path)
    corpus = open_corpus(args.data_path or demo_corpora(toolchain)[1])
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    worker, jobs = BuildWorker(), Jobs(corpus, toolchain)
    config = Configuration(corpus.kind)
    # A cautious network sets limits of its own, under which the recorded answers wouldn't fit.
    folder = tempfile.TemporaryDirectory()
    dataclasses.replace(Policy.load(args.policy_path), cautious=False).save(Path(folder.name))
    policy = SharedFile(Path(folder.name, "policy.json"))

    modules: list[dict[str, Callable[[], object]]] = []
    decisions = 0
    for module in corpus.modules:
        job, traced = jobs.compile(module, config), jobs.compile(module, config, EPISODE_PASSES)
        made, asked = worker.replay(job, policy)
        decisions += len(asked)
        replies = b"".join(REPLIES[action] for action in asked.actions.tolist())
        assert [replay(job, replies)] == [*made.outputs.values()]
        modules.append(
            {
                "recorded answers": partial(replay, job, replies),
                "plain clang": partial(worker.replay, job, None),
                "policy": partial(worker.replay, job, policy),
                "policy, traced for training": partial(
                    worker.explore, traced, policy, Exploration(), None
                ),
            }
        )

    seconds = {way: [0.0] * args.repeats for way in modules[0]}
    for repeat in range(args.repeats):
        for number, ways in enumerate(modules):
            order = list(ways)
            shift = (number + repeat) % len(order)
            for way in order[shift:] + order[:shift]:
                started = time.perf_counter()
                ways[way]()
                seconds[way][repeat] += time.perf_counter() - started

    print(f"{len(modules)} modules, {decisions:,} decisions, {args.repeats} repeats\n")
    print("| compile | ms per module | against recorded answers (range) |\n| --- | --: | --- |")
    for way, times in seconds.items():
        ratios = [a / b for a, b in zip(times, seconds["recorded answers"], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {way} | {1000 * statistics.median(times) / len(modules):.0f} | {ratio} |")


if __name__ == "__main__":
    main()
