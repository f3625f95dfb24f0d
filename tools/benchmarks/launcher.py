"""What `mlcompopt-cc` adds to a compile. Prints a Markdown table.

Usage: python -m tools.benchmarks.launcher [--clang=clang-22] [--repeats=9]

The yardstick is the same clang reading the same answers from a file, so both make the same object
and the difference is the launcher's alone. Plain clang is shown too; it inlines other calls.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

from mlcompopt.toolchains.llvm.channel import Header, advised_compile
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.llvm.inliner import REPLIES, Decide, Inliner
from mlcompopt.toolchains.policy import Policy

LAUNCHER = str(Path(sysconfig.get_path("scripts")) / "mlcompopt-cc")
CALLS = (0, 30, 300, 1000, 3000)


def source(calls: int) -> str:
    lines = ["void sink(int);"]
    for number in range(calls // 10):
        lines.append(f"static void g{number}(int x) {{ if (x > {number}) sink(x); sink(x * 3); }}")
        body = "".join(f"g{number}(x + {step});" for step in range(10))
        lines.append(f"void f{number}(int x) {{ {body} }}")
    return "\n".join(lines)


def usual_policy(features: tuple[str, ...]) -> Policy:
    """Dense layers of the usual shape. It never inlines, so each call is asked about once."""
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(0, inputs**-0.5, (inputs, outputs)), rng.normal(0, 0.1, outputs))
        for inputs, outputs in itertools.pairwise([len(features), 64, 32, 1])
    ]
    layers[-1][1][0] = -1000.0
    return Policy(features, tuple(layers))


def record(toolchain: Clang, arguments: list[str], folder: Path) -> int:
    """Writes the policy's answers to `replay.in`, and returns their number."""
    policy = Policy.load(folder / "policy")
    answers: list[bool] = []

    def advisor(header: Header) -> Decide:
        logit = policy.bind(header.offsets)

        def decide(raw: bytes) -> bool:
            answers.append(logit(raw) > 0)
            return answers[-1]

        return decide

    advised_compile([*toolchain.driver, *arguments], [Inliner(advisor)], folder)
    (folder / "replay.in").write_bytes(b"".join(REPLIES[answer] for answer in answers))
    return len(answers)


def medians(commands: list[list[str]], folder: Path, repeats: int) -> list[float]:
    """Milliseconds for each command. They take turns, so a busy moment falls on all of them."""
    env = {**os.environ, "MLCOMPOPT_POLICY": str(folder / "policy")}
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(repeats):
        for command, taken in zip(commands, times, strict=True):
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=env, check=True)
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", default=None)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    toolchain = find_toolchain(options.clang)
    print(f"{toolchain.version}, Python {sys.version.split()[0]}, median of {options.repeats}\n")
    print("| command | questions | plain clang, ms | replayed, ms | launcher, ms | added, ms |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        usual_policy(toolchain.features).save(folder / "policy")
        (folder / "unit.c").write_text(source(0))
        clang = [*toolchain.driver, "-E", "unit.c", "-o", "unit.i"]
        plain, ours = medians([clang, [LAUNCHER, *clang]], folder, options.repeats)
        print(f"| preprocess | | {plain:.0f} | | {ours:.0f} | {ours - plain:.0f} |")
        for calls in CALLS:
            (folder / "unit.c").write_text(source(calls))
            arguments = ["-Oz", "-c", "unit.c"]
            questions = record(toolchain, arguments, folder)
            clang = [*toolchain.driver, *arguments]
            commands = [clang, [*clang, *Inliner.flags(folder / "replay")], [LAUNCHER, *clang]]
            plain, replayed, ours = medians(commands, folder, options.repeats)
            cells = " | ".join(f"{ms:.0f}" for ms in (plain, replayed, ours, ours - replayed))
            print(f"| compile | {questions} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
