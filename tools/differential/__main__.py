"""Builds random programs with and without policies, runs them, and compares what they do.

    python -m tools.differential --programs=1000

Needs csmith, libcsmith-dev, qemu-system-arm, gcc-arm-none-eabi with newlib, and clang with its lld.
Exits with 1 if a program behaves otherwise, or if `builtin` breaks a guard.
"""

import argparse
import itertools
import sys
from collections import Counter

from tools.differential.trial import examine


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--clang", default="clang-22")
    flags = parser.parse_args()

    outcomes = (examine(seed, flags.clang) for seed in itertools.count(flags.first_seed))
    done = []
    for outcome in itertools.islice((each for each in outcomes if each.ran), flags.programs):
        done.append(outcome)
        for fault in outcome.faults:
            print(f"seed {outcome.seed}: {fault}", flush=True)
        if len(done) % 100 == 0:
            print(f"{len(done):,} programs", file=sys.stderr, flush=True)

    print("\n| programs | target | build | number | faults |\n| --- | --- | --- | --: | --: |")
    for key in sorted({(each.family, each.target, each.kind) for each in done}):
        own = [each for each in done if (each.family, each.target, each.kind) == key]
        print(f"| {' | '.join(key)} | {len(own)} | {sum(bool(each.faults) for each in own)} |")
    guards = Counter(guard for each in done for guard in each.refusals)
    print(
        f"\n{done[-1].seed + 1 - flags.first_seed - len(done)} more crashed or ran on without a "
        f"policy. A guard refused random choices for {sum(bool(each.refusals) for each in done)} "
        f"programs, of which {sum(each.refused_and_wrong for each in done)} would have behaved "
        f"otherwise: {', '.join(f'{name} {count}' for name, count in guards.most_common())}."
    )
    return any(each.faults for each in done)


if __name__ == "__main__":
    sys.exit(main())
