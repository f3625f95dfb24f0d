"""Measures the builtin policies on programs that had no part in making them, and prints Markdown.

Each program is built without a policy and through the launcher, and then run. The thresholds are
measured on its corpus. Never use these programs to choose anything. Needs what programs.py
does.
"""

import argparse
import statistics
import sys
from pathlib import Path

from mlcompopt import api
from tools.benchmarks.programs import built, size
from tools.programs.recipes import KINDS, PROGRAMS, TOOLS, build, run

UNSEEN = ["yaml-cpp", "cpptoml", "lzip", "gperf", "mujs", "bzip2", "endpoint"]


def best_threshold(plain: Path, thresholds: list[int]) -> str:
    corpus = api.extract(plain.parent, plain.parent / "corpus", program=plain)
    reports = [api.evaluate(corpus, "builtin", inline_threshold=each) for each in thresholds]
    best = max(reports, key=lambda report: report.sizes.threshold_linked_reduction)
    return f"{best.sizes.threshold_linked_reduction:.2%} at {best.threshold}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=UNSEEN)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--clang", default="clang-22")
    parser.add_argument("--thresholds", type=int, nargs="*", default=[15, 25])
    parser.add_argument("--lean", action="store_true", help="build with every free rung")
    flags = parser.parse_args()
    work, how = flags.work_dir, "lean" if flags.lean else "usual"

    for kind in flags.kinds:
        print(f"\n| {kind} | language | bytes | builtin | its best threshold |")
        print("| --- | --- | --: | --: | --- |", flush=True)
        saved = {}
        for name in flags.programs:
            before = size(plain := built(flags, name, kind, how))
            folder = work / "build" / f"{name}-{kind}-builtin"
            rebuilt = build(name, kind, work, flags.clang, folder, Path("builtin"), flags.lean)
            run([sys.executable, TOOLS / "exercise.py", name, rebuilt])
            saved[name] = 1 - size(rebuilt) / before
            tuned = best_threshold(plain, flags.thresholds) if flags.thresholds else ""
            print(
                f"| {name} | {PROGRAMS[name].language} | {before:,} | {saved[name]:.2%} "
                f"| {tuned} |",
                flush=True,
            )
        print(f"\nThe mean is {statistics.mean(saved.values()):.2%}.")
        if in_cxx := [gain for name, gain in saved.items() if PROGRAMS[name].language == "C++"]:
            print(f"That of C++ is {statistics.mean(in_cxx):.2%}.")


if __name__ == "__main__":
    main()
