"""Held-out size against training time, by seed and by optimizer. Prints Markdown.

The first run is the hour of training that makes the builtin policy, and gives the curve. The others
stop at the last round that it had validated by --seconds.
"""

import argparse
from pathlib import Path

from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import Kind
from tools.builtin.make import Maker, described


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--kind", type=Kind, default=Kind.NO_LTO)
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--optimizers", nargs="*", default=["gradient"])
    parser.add_argument("--seconds", type=float, default=900)
    flags = parser.parse_args()
    maker = Maker(flags.work_dir, flags.num_workers)

    run = RunRecord.read(maker.train(flags.kind))
    seconds = {each.step: each.elapsed_seconds for each in run.rounds}
    print("| minutes | round | saved | by the worst program |\n| --: | --: | --: | --: |")
    for report in run.reports:
        worst = min(sizes.linked_reduction for sizes in report.corpora.values())
        minutes = seconds[report.step] / 60
        print(f"| {minutes:.0f} | {report.step} | {report.linked_reduction:.2%} | {worst:.2%} |")

    first = [report for report in run.reports if seconds[report.step] <= flags.seconds][-1]
    print(f"\nAt round {first.step}, that run saves {described(first)}.", flush=True)
    others = [("seed", seed) for seed in flags.seeds] + [("optimizer", o) for o in flags.optimizers]
    for flag, value in others:
        more = [f"--{flag}={value}", f"--gin_bindings=Collection.rounds = {first.step}"]
        more.append("--gin_bindings=ValidationRunner.cpu_share = 0")
        other = RunRecord.read(maker.train(flags.kind, f"-{flag}-{value}", *more))
        print(
            f"With --{flag}={value}, after {other.rounds[-1].compiles:,} compiles: "
            f"{described(other.reports[-1])}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
