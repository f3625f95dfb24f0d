"""Watches the trainer's own process through a run: its first report, its memory and its CPU time.

    python -m tools.benchmarks.driver --root_dir=DIR [--modules=30000] [TRAIN FLAGS...]

It trains on the demo's corpus, whose modules are linked under as many names as --modules asks for.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.toolchains.llvm.clang import find_toolchain

_PARTS = 6


def repeat_corpus(source: Path, folder: Path, count: int) -> None:
    modules = open_corpus(source).modules
    for number in range(count):
        module = modules[number % len(modules)]
        (folder / f"{number}.bc").symlink_to(module.bitcode)
        (folder / f"{number}.cmd").symlink_to(module.bitcode.with_suffix(".cmd"))
    description = {"modules": [str(number) for number in range(count)], "has_thinlto": False}
    (folder / "corpus_description.json").write_text(json.dumps(description))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root_dir", type=Path, required=True)
    parser.add_argument("--modules", type=int, default=30_000)
    parser.add_argument("--time_budget", type=float, default=3600)
    args, flags = parser.parse_known_args()
    if args.root_dir.exists():
        sys.exit(f"{args.root_dir} exists. Give a new folder.")
    source, held_out = demo_corpora(find_toolchain("wheel"))
    flags += [f"--root_dir={args.root_dir}", f"--time_budget={args.time_budget}"]
    flags += [f"--validation_data_path={held_out}", "--clang_path=wheel"]

    first_report = None
    memory: list[list[tuple[int, int]]] = [[] for _ in range(_PARTS)]
    with tempfile.TemporaryDirectory() as corpus:
        repeat_corpus(source, Path(corpus), args.modules)
        command = [sys.executable, "-m", "mlcompopt", "train", f"--data_path={corpus}", *flags]
        started = time.monotonic()
        with psutil.Popen(command, stdout=sys.stderr) as trainer:
            while (elapsed := time.monotonic() - started) < args.time_budget:
                if trainer.poll() is not None:
                    break
                if first_report is None and (args.root_dir / "snapshots").exists():
                    first_report = elapsed
                keepers = trainer.children()
                workers = [worker for keeper in keepers for worker in keeper.children()]
                pools = sum(process.memory_info().rss for process in keepers + workers)
                part = int(elapsed / args.time_budget * _PARTS)
                memory[part].append((trainer.memory_info().rss, pools))
                time.sleep(2)
            if status := trainer.wait():
                raise subprocess.CalledProcessError(status, command)

    last = json.loads((args.root_dir / "training.jsonl").read_text().splitlines()[-1])
    print(f"{args.modules:,} modules, {last['step']} rounds, {last['compiles']:,} compiles.")
    print(f"First report after {first_report or float('nan'):.0f} s.\n")
    print("| by minute | trainer, median MB | pools without compilers, median MB |")
    print("| --: | --: | --: |")
    for part, samples in enumerate(filter(None, memory), 1):
        own, pools = (statistics.median(column) / 1e6 for column in zip(*samples, strict=True))
        print(f"| {part * args.time_budget / _PARTS / 60:.0f} | {own:.0f} | {pools:.0f} |")
    phase = json.loads((args.root_dir / "stats.json").read_text())["phases"]["collect"]
    share = phase["own_cpu_seconds"] / phase["cpu_seconds"]
    print(
        f"\nWhile collecting, the trainer took {share:.2%} of the run's CPU time, so by estimate "
        f"it would fill one CPU at {(1 - share) / share:.0f} workers."
    )


if __name__ == "__main__":
    main()
