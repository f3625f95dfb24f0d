"""Compares RayWorkerPool with LocalWorkerPool on real compiles, and prints Markdown.

Both run the inlining worker under a policy, on the same CPUs and in turns. Needs the `ray` extra
and a quiet machine. Takes about three minutes on the demo's corpus.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlcompopt.compilation import Compiler, InliningCompiler, Job
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.llvm import find_toolchain
from mlcompopt.policy import Policy
from mlcompopt.pool import LocalWorkerPool, RayWorkerPool, SharedFile

DRIVER_LOAD = 0.5  # Of one CPU. The rest is left for the trainer's own work.


class Turn(NamedTuple):
    compiles_per_second: float
    driver_seconds_each: float
    running_seconds_each: float


def take_turn(pool, jobs, policy):
    started, cpu = time.perf_counter(), time.process_time()
    calls = [pool.submit(Compiler.compile, job, policy) for job in jobs]
    sizes = [call.result().size for call in calls]
    return sizes, Turn(
        len(jobs) / (time.perf_counter() - started),
        (time.process_time() - cpu) / len(jobs),
        statistics.mean(call.timing.running_seconds for call in calls),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", type=Path, help="a corpus; by default the demo's")
    parser.add_argument("--clang_path", default="wheel")
    parser.add_argument("--modules", type=int, help="use only this many")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    toolchain = find_toolchain(options.clang_path)
    modules = open_corpus(options.data_path or demo_corpora(toolchain)[0]).modules
    # Largest first, so that no turn ends with one worker alone on a long compile.
    modules = sorted(modules[: options.modules], key=lambda module: -module.byte_size())
    jobs = [Job.of(module) for module in modules]
    factory = InliningCompiler.factory(toolchain)
    turns = {"LocalWorkerPool": [], "RayWorkerPool": []}
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "policy")
        layer = np.array([[-1.0]]), np.array([np.arcsinh(24.5)])  # Inlines what costs under 25.
        policy.write_bytes(Policy(("cost_estimate",), (layer,), "any clang").to_bytes())
        expected = None
        for _ in range(options.turns):
            # Ray ends with its pool, so its idle processes don't slow the local turn down.
            for kind in (LocalWorkerPool, RayWorkerPool):
                with kind(factory) as pool:
                    workers = len(pool.workers)
                    sizes, turn = take_turn(pool, jobs, SharedFile(policy))
                turns[kind.__name__].append(turn)
                expected = expected or sizes
                if sizes != expected:
                    raise SystemExit("The pools gave different sizes.")
    local, ray = (Turn(*np.median(each, axis=0)) for each in turns.values())
    print(f"| {len(jobs)} modules, {workers} workers | Compiles per second | Of local ", end="")
    print("| Driver's CPU per compile |\n| --- | ---: | ---: | ---: |")
    for name, turn in zip(turns, (local, ray), strict=True):
        rate, cost = turn.compiles_per_second, turn.driver_seconds_each
        shares = np.array(turns[name])[:, 0] / np.array(turns["LocalWorkerPool"])[:, 0]
        share = f"{np.median(shares):.0%} ({shares.min():.0%} to {shares.max():.0%})"
        print(f"| {name} | {rate:.2f} | {share} | {cost * 1e3:.2f} ms |")
    limit = DRIVER_LOAD / ray.driver_seconds_each
    print(
        f"\nEstimate, not measured: {DRIVER_LOAD:.0%} of one CPU in the driver would feed "
        f"{limit:.0f} compiles a second. At {local.running_seconds_each:.2f} s a compile, that is "
        f"{limit * local.running_seconds_each:.0f} workers. The cost includes sending each module "
        "once. It leaves out the trainer, the network and the pausing of validation."
    )


if __name__ == "__main__":
    main()
