"""Held-out size against training time, from cold, for each seed. Prints Markdown.

Runs that are finished in --work_dir are not repeated, so seeds can be trained side by side first.
"""

import argparse
from pathlib import Path

from mlcompopt.measure.report import Report
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import Kind
from tools.builtin.make import Maker, described


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--kind", type=Kind, default=Kind.NO_LTO)
    parser.add_argument("--optimizer", choices=["imitation", "gradient"], default="imitation")
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--minutes", type=int, default=60)
    flags = parser.parse_args()
    maker = Maker(flags.work_dir, flags.num_workers, 60 * flags.minutes)
    for seed in flags.seeds:
        name = f"-{flags.optimizer}-{flags.minutes}-{seed}"
        root = maker.train(flags.kind, name, f"--optimizer={flags.optimizer}", f"--seed={seed}")
        print(f"\nSeed {seed}:\n")
        print_curve(RunRecord.read(root))


def print_curve(run: RunRecord) -> None:
    minutes = {each.step: each.elapsed_seconds / 60 for each in run.rounds}
    print("| minutes | round | saved | breaks a guard in |\n| --: | --: | --- | --- |")
    for report in (each for each in run.reports if each.is_snapshot):
        cells = f"{minutes[report.step]:.1f}", report.step, described(report), breaking(report)
        print("|", " | ".join(map(str, cells)), "|")


def breaking(report: Report) -> str:
    return ", ".join(name for name, program in report.programs.items() if program.violations)


if __name__ == "__main__":
    main()
