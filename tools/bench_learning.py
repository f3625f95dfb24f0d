#!/usr/bin/env python3
"""How much smaller the shipped defaults make real projects, beside the best single threshold.

    tools/bench_learning.py --work_dir=DIR [--seeds 0 1 2] [--time_budget=600]

Each seed is a full training run. Two more train on one project's own modules, and on C alone.
Finished runs in DIR are not repeated. The test projects must never be used to choose a setting.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from debian_projects import corpus_of

from mlcompopt.compilation import Compiler, InliningCompiler, Job
from mlcompopt.corpus import open_corpus
from mlcompopt.llvm import find_toolchain
from mlcompopt.pool import LocalWorkerPool, SharedFile, WorkerPool

TRAIN_CPP = ["googletest", "libjsoncpp", "leveldb", "double-conversion"]
TRAIN_C = ["libyaml", "json-c", "c-ares"]
TRAIN = TRAIN_CPP + TRAIN_C
VALIDATION = ["benchmark", "re2"]
TEST_CPP = ["ninja-build", "yaml-cpp"]
TEST_C = ["zlib"]
TEST = TEST_CPP + TEST_C
ROLES = dict.fromkeys(TRAIN_CPP, "training") | dict.fromkeys(VALIDATION, "validation")
ROLES |= dict.fromkeys(TEST, "unseen")
OWN = "ninja-build"
THRESHOLDS = [0, 15, 25, 40]

Sizes = tuple[int, int]  # Linked, and as objects.


def sizes(pool: WorkerPool, corpus: Path, how: SharedFile | int | None) -> Sizes:
    """Under a policy, a threshold or the default."""
    jobs = [Job.of(module) for module in open_corpus(corpus).modules]
    if isinstance(how, SharedFile):
        calls = [pool.submit(Compiler.compile, job, how) for job in jobs]
    else:
        calls = [pool.submit(Compiler.compile_plain, job, how) for job in jobs]
    with tempfile.TemporaryDirectory() as folder:
        files = [SharedFile(Path(folder, f"{number}.o")) for number in range(len(calls))]
        for file, call in zip(files, calls, strict=True):
            file.path.write_bytes(call.result().object_file)
        return pool.submit(Compiler.link, files).result(), sum(c.result().size for c in calls)


def train(root: Path, flags: list[str]) -> SharedFile:
    description = root / "run.json"
    if not description.exists():
        command = [sys.executable, "-m", "mlcompopt", "train", f"--root_dir={root}", *flags]
        subprocess.run(command, stdout=sys.stderr, check=True)
    if json.loads(description.read_text())["stop_reason"] in (None, "interrupted"):
        sys.exit(f"{root} was cut short, and resuming would give it extra time. Remove it.")
    return SharedFile(root / "best_policy" / "policy.json")


def gains(default: Sizes, other: Sizes) -> tuple[float, float]:
    return 100 * (1 - other[0] / default[0]), 100 * (1 - other[1] / default[1])


def spread(runs: list[tuple[float, float]]) -> str:
    linked, objects = zip(*runs, strict=True)
    each = ", ".join(f"{gain:.2f}" for gain in linked)
    return f"**{statistics.mean(linked):.2f}** ({statistics.mean(objects):.1f}) | {each}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--cache_dir", type=Path, help="for the corpora; default: in --work_dir")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--clang_path", default="wheel")
    args = parser.parse_args()
    work = args.work_dir.absolute()
    corpora = {
        name: corpus_of(name, args.cache_dir or work / "corpora", args.clang_path)
        for name in TRAIN + VALIDATION + TEST
    }

    common = [f"--time_budget={args.time_budget}", f"--clang_path={args.clang_path}"]
    data = [f"--data_path={corpora[name]}" for name in TRAIN]
    data += [f"--validation_data_path={corpora[name]}" for name in VALIDATION]
    policies = [train(work / f"seed-{n}", [*common, *data, f"--seed={n}"]) for n in args.seeds]
    own = train(work / "own", [*common, f"--data_path={corpora[OWN]}"])
    for_c = train(work / "c", [*common, *(f"--data_path={corpora[name]}" for name in TRAIN_C)])

    with LocalWorkerPool(InliningCompiler.factory(find_toolchain(args.clang_path))) as pool:
        default = {name: sizes(pool, corpora[name], None) for name in corpora}

        def measure(name: str, how: SharedFile | int) -> tuple[float, float]:
            return gains(default[name], sizes(pool, corpora[name], how))

        flagged = {name: {t: measure(name, t) for t in THRESHOLDS} for name in default}
        learnt = {name: [measure(name, policy) for policy in policies] for name in ROLES}
        own_gain = measure(OWN, own)
        c_gains = {name: measure(name, for_c) for name in TRAIN_C + TEST_C}

    def row(name: str, role: str, runs: list[tuple[float, float]]) -> None:
        threshold, (linked, objects) = max(flagged[name].items(), key=lambda item: item[1])
        flag = f"{linked:.2f} ({objects:.1f}) at {threshold}"
        print(f"| {name} | {role} | {default[name][0]:,} | {flag} | {spread(runs)} |")

    print("% smaller than -Oz once linked (as objects)\n")
    print("| project | role | bytes at `-Oz` | its best threshold | policy | by seed |")
    print("| --- | --- | --: | --- | --- | --- |")
    for name, role in ROLES.items():
        row(name, role, learnt[name])
    row(OWN, "trained on itself", [own_gain])
    for name, gain in c_gains.items():
        row(name, f"{'unseen by' if name in TEST else 'in'} the run on C", [gain])
    means = {t: statistics.mean(flagged[name][t][0] for name in TEST_CPP) for t in THRESHOLDS}
    best = max(means, key=means.__getitem__)
    mean = statistics.mean(gain for name in TEST_CPP for gain, _ in learnt[name])
    print(
        f"\nUnseen C++: the policy saves {mean:.2f}% on average, {mean / means[best]:.2f} times "
        f"the {means[best]:.2f}% of the best single threshold, {best}."
    )


if __name__ == "__main__":
    main()
