"""Measures the builtin policies on programs that had no part in making them, and prints Markdown.

Each program is built lean, without a policy and through the launcher, and then run. Never use these
programs to choose anything. Needs what programs.py does.
"""

import argparse
import statistics
import sys
from pathlib import Path

from tools.benchmarks.programs import built, size
from tools.programs.recipes import KINDS, PROGRAMS, TOOLS, build, compiler_of, run

UNSEEN = [
    *("yaml-cpp", "cpptoml", "jsoncpp", "lzip", "gperf", "mujs", "bzip2"),
    *("endpoint", "camera", "panel"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=UNSEEN)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["plain", "full"])
    parser.add_argument("--clang", default="clang-22")
    parser.add_argument("--how", choices=["lean", "usual", "gcc"], default="lean")
    flags = parser.parse_args()
    work, how = flags.work_dir, flags.how

    for kind in flags.kinds:
        print(f"\n| {kind} | language | bytes | saved |\n| --- | --- | --: | --: |", flush=True)
        saved = []
        for name in flags.programs:
            before = size(built(flags, name, kind, how))
            folder = work / "build" / f"{name}-{kind}-{how}-builtin"
            compiler = compiler_of(name, how == "gcc", flags.clang)
            rebuilt = build(name, kind, work, compiler, folder, Path("builtin"), how != "usual")
            run([sys.executable, TOOLS / "exercise.py", name, rebuilt])
            saved.append(gain := 1 - size(rebuilt) / before)
            print(f"| {name} | {PROGRAMS[name].language} | {before:,} | {gain:.2%} |", flush=True)
        print(f"| mean | | | {statistics.mean(saved):.2%} |")


if __name__ == "__main__":
    main()
