"""Measures the builtin policies on programs that had no part in making them, and prints Markdown.

Each program is built without a policy and through the launcher, and then run. The thresholds are
measured on its corpus. Never use these programs to choose anything. Needs what programs.py
does.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from mlcompopt import api
from mlcompopt.toolchains.tuning import Kind
from tools.benchmarks.programs import size
from tools.programs.recipes import KINDS, PROGRAMS, TOOLS, build, run

UNSEEN = ["yaml-cpp", "cpptoml", "lzip", "gperf", "mujs", "bzip2", "endpoint"]
THRESHOLDS = [15, 25]


def baseline(name: str, kind: Kind, work: Path, clang: str) -> tuple[int, dict[int, int]]:
    """The program's bytes without a policy, and with each threshold. They are measured once."""
    folder = work / "build" / f"{name}-{kind}-{Path(clang).name}"
    stored = folder / "sizes.json"
    if not stored.exists():
        plain = build(name, kind, work, clang, folder)
        corpus = api.extract(folder, folder / "corpus", program=plain)
        reports = (api.evaluate(corpus, "builtin", inline_threshold=each) for each in THRESHOLDS)
        sizes = [report.sizes.threshold_linked_size for report in reports]
        stored.write_text(json.dumps([size(plain), sizes]))
    before, sizes = json.loads(stored.read_text())
    return before, dict(zip(THRESHOLDS, sizes, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=UNSEEN)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--clang", default="clang-22")
    flags = parser.parse_args()
    work = flags.work_dir

    for kind in flags.kinds:
        print(f"\n| {kind} | language | bytes | builtin | its best threshold |")
        print("| --- | --- | --: | --: | --- |", flush=True)
        saved = {}
        for name in flags.programs:
            before, tuned = baseline(name, kind, work, flags.clang)
            folder = work / "build" / f"{name}-{kind}-builtin-{Path(flags.clang).name}"
            rebuilt = build(name, kind, work, flags.clang, folder, Path("builtin"))
            run([sys.executable, TOOLS / "exercise.py", name, rebuilt])
            saved[name] = 1 - size(rebuilt) / before
            best = min(tuned, key=tuned.__getitem__)
            print(
                f"| {name} | {PROGRAMS[name].language} | {before:,} | {saved[name]:.2%} "
                f"| {1 - tuned[best] / before:.2%} at {best} |",
                flush=True,
            )
        print(f"\nThe mean is {statistics.mean(saved.values()):.2%}.")
        if in_cxx := [gain for name, gain in saved.items() if PROGRAMS[name].language == "C++"]:
            print(f"That of C++ is {statistics.mean(in_cxx):.2%}.")


if __name__ == "__main__":
    main()
