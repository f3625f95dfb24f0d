"""Compares real training runs with validation, on one machine and on Ray, and prints Markdown.

Runs `mlcompopt train` with and without --ray_address=local, on the same CPUs and in turns. Needs
the `ray` extra and a quiet machine. The defaults take about a quarter of an hour.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.toolchains.llvm.clang import find_toolchain

BACK_ENDS = {"local": [], "Ray": ["--ray_address=local"]}


class Figures(NamedTuple):
    """All but the first cover the rounds after the warm start that both runs of a turn reached."""

    start_seconds: float
    compiles_per_second: float
    validations: float
    driver_seconds_each: float
    ray_seconds_each: float


def lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def own_cpu_seconds(driver):
    """Of the driver, and of Ray's processes with our agents. Workers and compilers are left out."""
    ray = 0.0
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if command.startswith("ray::") or "/ray/" in command:
                ray += sum(process.cpu_times()[:2])
    return sum(driver.cpu_times()[:2]), ray


def train(flags):
    """The rounds, each with the CPU seconds used by its end, and the validated steps."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        root, rounds = Path(folder, "run"), []
        command = [sys.executable, "-m", "mlcompopt", "train", f"--root_dir={root}", *flags]
        with psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as driver:
            while driver.poll() is None:
                for line in lines(root / "training.jsonl")[len(rounds) :]:
                    rounds.append({**line, "cpu": own_cpu_seconds(driver)})
                time.sleep(0.2)
        if driver.returncode:
            log.seek(0)
            raise SystemExit(f"The run failed:\n{log.read()}")
        reports = lines(root / "validation.jsonl")
        return rounds, [line["step"] for line in reports if line["snapshot"]]


def figures(rounds, validated, count):
    first, last = rounds[0], rounds[count - 1]
    compiles = last["compiles"] - first["compiles"]
    return Figures(
        first["elapsed_seconds"],
        compiles / (last["elapsed_seconds"] - first["elapsed_seconds"]),
        sum(step < last["step"] for step in validated),
        *(np.subtract(last["cpu"], first["cpu"]) / compiles),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("--data_path", type=Path, help="a corpus; by default the demo's")
    parser.add_argument("--validation_data_path", type=Path, help="needed with --data_path")
    parser.add_argument("--clang_path", default="wheel")
    parser.add_argument("--time_budget", type=float, default=120, help="seconds for each run")
    parser.add_argument("--turns", type=int, default=3, help="runs on each back end")
    options, flags = parser.parse_known_args()
    if bool(options.data_path) != bool(options.validation_data_path) or options.turns < 1:
        parser.error("give both corpora or neither, and at least one turn")
    data, held_out = options.data_path, options.validation_data_path
    if data is None:
        data, held_out = demo_corpora(find_toolchain(options.clang_path))
    flags += [f"--data_path={data}", f"--validation_data_path={held_out}"]
    flags += [f"--clang_path={options.clang_path}", f"--time_budget={options.time_budget}"]

    results = {name: [] for name in BACK_ENDS}
    for turn in range(options.turns):
        # The same seed gives the same compiles. Who goes first alternates, to cancel out drift.
        names = list(BACK_ENDS)[:: -1 if turn % 2 else 1]
        runs = {name: train([*flags, f"--seed={turn}", *BACK_ENDS[name]]) for name in names}
        count = min(len(rounds) for rounds, _ in runs.values())
        if count < 2:
            raise SystemExit("A run finished no round. Give a larger --time_budget.")
        for name, run in runs.items():
            results[name].append(figures(*run, count))

    print("| back end | until round 1 | compiles per second | of local (range) ", end="")
    print("| validations | driver's CPU per compile | Ray's CPU per compile |")
    print("| --- |" + " --: |" * 6)
    rates = {name: np.array([row.compiles_per_second for row in results[name]]) for name in results}
    for name, rows in results.items():
        start, rate, validations, driver, ray = np.median(rows, axis=0)
        shares = rates[name] / rates["local"]
        share = f"{np.median(shares):.2f} ({shares.min():.2f} to {shares.max():.2f})"
        cells = [name, f"{start:.0f} s", f"{rate:.2f}", share, f"{validations:g}"]
        print(f"| {' | '.join(cells)} | {driver * 1e3:.1f} ms | {ray * 1e3:.1f} ms |")


if __name__ == "__main__":
    main()
