"""What `api.Validation` costs a CPU-bound loop of someone else's. Run it on a quiet machine.

The loop is pure Python, so it also feels every moment that validation's thread holds the
interpreter. Each step runs inside `paused()`, submits a function and asks for reports, and all of
that is timed. A gap between the steps stands for a loop's own waiting, and is not timed. Turns with
and without validation alternate. It validates on the demo's held-out modules.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Mapping

from mlcompopt import api
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.toolchains.llvm.clang import find_toolchain


def train_a_little(iterations: int) -> int:
    return sum(number * number % 7 for number in range(iterations))


def under(limit: float, features: Mapping[str, float]) -> bool:
    return features["cost_estimate"] < limit


def loop(validation: api.Validation | None, flags: argparse.Namespace, gap: float) -> float:
    """The seconds that its steps take."""
    seconds = 0.0
    for step in range(flags.steps):
        started = time.perf_counter()
        with validation.paused() if validation else contextlib.nullcontext():
            train_a_little(flags.iterations)
        if validation:
            validation.submit(functools.partial(under, 5 + step % 40), step)
            validation.reports()
        seconds += time.perf_counter() - started
        time.sleep(gap)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", help="a held-out corpus; by default the demo's")
    parser.add_argument("--gaps", type=float, nargs="+", default=[0, 0.5], help="seconds")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--steps", type=int, default=20, help="in a turn")
    parser.add_argument("--iterations", type=int, default=8_000_000, help="in a step")
    flags = parser.parse_args()
    held_out = flags.data_path or demo_corpora(find_toolchain("wheel"))[1]

    print("| gap | seconds a step | rate kept (range) | snapshots scored meanwhile |")
    print("| --: | --: | --- | --: |")
    with tempfile.TemporaryDirectory() as root:
        validating = functools.partial(api.Validation, held_out, root, clang_path="wheel")
        with validating() as validation:
            validation.finish()  # The baselines and the rivals are scored once in a run's life.
        for gap in flags.gaps:
            alone, beside, scored = list[float](), list[float](), 0
            for turn in range(2 * flags.turns):
                if turn % 4 in (0, 3):  # Who goes first alternates.
                    alone.append(loop(None, flags, gap))
                    continue
                before = _snapshots(root)
                with validating() as validation:
                    beside.append(loop(validation, flags, gap))
                scored += _snapshots(root) - before
            kept = [a / b for a, b in zip(alone, beside, strict=True)]
            rate = f"{statistics.median(kept):.1%} ({min(kept):.1%} to {max(kept):.1%})"
            step = statistics.median(alone) / flags.steps
            print(f"| {gap:g} s | {step:.2f} | {rate} | {scored} |", flush=True)


def _snapshots(root: str) -> int:
    with open(f"{root}/validation.jsonl") as log:
        return sum(1 for _ in log)


if __name__ == "__main__":
    main()
