"""Held-out size against training time, and how far seeds end apart. Prints Markdown.

Seed 0 is the hour of training that makes the builtin policy without LTO, and gives the curve. The
others stop at the round that it had validated by --seconds.
"""

import argparse
from pathlib import Path

from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.tuning import Kind
from tools.builtin.make import Maker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--gin_bindings", action="append", default=[])
    flags = parser.parse_args()
    gin = [f"--gin_bindings={binding}" for binding in flags.gin_bindings]
    maker = Maker(flags.work_dir, flags.num_workers)

    run = RunRecord.read(maker.train(Kind.NO_LTO, "hosted", "", *gin))
    seconds = {each.step: each.elapsed_seconds for each in run.rounds}
    print("| minutes | round | saved | by the worst program |\n| --: | --: | --: | --: |")
    for report in run.reports:
        worst = min(sizes.linked_reduction for sizes in report.corpora.values())
        minutes = seconds[report.step] / 60
        print(f"| {minutes:.0f} | {report.step} | {report.linked_reduction:.2%} | {worst:.2%} |")

    first = [report for report in run.reports if seconds[report.step] <= flags.seconds][-1]
    print(f"\nAt round {first.step}, seed 0 saves {first.linked_reduction:.2%}.", flush=True)
    for seed in flags.seeds:
        more = [f"--seed={seed}", f"--gin_bindings=Collection.rounds = {first.step}"]
        more.append("--gin_bindings=ValidationRunner.cpu_share = 0")
        root = maker.train(Kind.NO_LTO, "hosted", f"-seed-{seed}", *gin, *more)
        last = RunRecord.read(root).reports[-1]
        print(f"At round {last.step}, seed {seed} saves {last.linked_reduction:.2%}.", flush=True)


if __name__ == "__main__":
    main()
