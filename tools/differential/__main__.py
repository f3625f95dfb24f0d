"""Builds random programs with and without policies, runs them, and compares what they do.

    python -m tools.differential --programs=1000 --compiler=gcc

It needs the packages that `.ci/run` installs. It exits with 1 if a program behaves otherwise.
"""

import argparse
import itertools
import sys

from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool
from tools.differential.trial import examine


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--compiler", default="gcc", help="gcc, or the name of a clang")
    parser.add_argument("--routes", type=int, default=5, help="one in so many takes every route")
    flags = parser.parse_args()

    done = []
    with LocalWorkerPool(BuildWorker, 1) as pool:
        seeds = itertools.count(flags.first_seed)
        outcomes = (examine(seed, flags.compiler, pool, seed % flags.routes == 0) for seed in seeds)
        for outcome in itertools.islice((each for each in outcomes if each.ran), flags.programs):
            done.append(outcome)
            for fault in outcome.faults:
                print(f"seed {outcome.seed}: {fault}", flush=True)
            if len(done) % 100 == 0:
                print(f"{len(done):,} programs", file=sys.stderr, flush=True)

    print("\n| programs | machine | build | number | faults |\n| --- | --- | --- | --: | --: |")
    for key in sorted({(each.family, each.machine, each.kind) for each in done}):
        own = [each for each in done if (each.family, each.machine, each.kind) == key]
        print(f"| {' | '.join(key)} | {len(own)} | {sum(bool(each.faults) for each in own)} |")
    routed = [each for each in done if each.every_route]
    print(
        f"\n{done[-1].seed + 1 - flags.first_seed - len(done)} more crashed or ran on without a "
        f"policy. The guards dropped random choices for {sum(each.was_repaired for each in done)} "
        f"programs, and {sum(bool(each.choices) for each in done)} kept some. {len(routed)} took "
        f"every route, and {sum(each.was_wrong_unguarded for each in routed)} of those behaved "
        "otherwise without the guards."
    )
    return any(each.faults for each in done)


if __name__ == "__main__":
    sys.exit(main())
