"""What answering the inliner from Python costs, beside a file of recorded answers and plain clang.

    python -m tools.benchmarks.compile --policy_path=DIR [--data_path=CORPUS] [--repeats=5]

Everything runs on one CPU, as in a training worker. The ways alternate module by module.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.measure.worker import BuildWorker, Exploration, Job
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.llvm.inliner import REPLIES, Inliner
from mlcompopt.toolchains.process import run_tool


def replay(toolchain: Clang, job: Job, replies: bytes) -> bytes:
    """Compiles with the answers in a regular file, which is the limit for any host."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "channel.in").write_bytes(replies)
        start = toolchain.clang if job.command.is_cc1 else toolchain.driver
        index = job.thinlto_index.path if job.thinlto_index else None
        argv = job.command.argv(job.bitcode.path, index, folder / "a.o")
        run_tool([*start, *argv, *Inliner.flags(folder / "channel")], folder)
        return (folder / "a.o").read_bytes()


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
    compiler, policy = BuildWorker(args.clang_path), SharedFile(args.policy_path.absolute())

    modules: list[dict[str, Callable[[], object]]] = []
    decisions = 0
    for job in map(Job.of, corpus.modules):
        compiled = compiler.compile(job, policy)
        decisions += len(compiled.decisions)
        replies = b"".join(REPLIES[action] for action in compiled.decisions.actions.tolist())
        assert replay(toolchain, job, replies) == compiled.object_file
        modules.append(
            {
                "recorded answers": partial(replay, toolchain, job, replies),
                "plain clang": partial(compiler.compile_plain, job),
                "policy": partial(compiler.compile, job, policy),
                "policy, traced for training": partial(
                    compiler.explore, job, policy, Exploration()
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
