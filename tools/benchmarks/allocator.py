"""What one set of weights for the register allocator takes off unseen C. Prints Markdown.

`size` trains `priority` and then `eviction` beside builtin's options, on lean C without LTO, and
scores other programs. `speed` trains them on bzip2 at -O2, and counts its instructions on another
input. `time` builds lzip under all three advisors. Needs what tools/builtin/data.py does, and
valgrind.
"""

import argparse
import dataclasses
import os
import shlex
import shutil
import statistics
from pathlib import Path
from typing import Any

from mlcompopt import api
from mlcompopt.corpus import Corpus
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import ANY_FUNCTION, Kind
from mlcompopt.toolchains.llvm.allocator import SIZES
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.policy import Policy
from tools.builtin.data import program_of
from tools.programs.debian import source_of
from tools.programs.recipes import build

TARGETS = ("x86-64", "Cortex-M", "RV32")
TRAINING, VALIDATION, TEST = (
    ("libtommath", "nanopb", "zlib"),
    ("libyaml",),
    ("libdeflate", "mbedtls"),
)


def trained(flags: argparse.Namespace, label: str, start: Path | None, **settings: Any) -> Path:
    """The best snapshot once each advisor has had its turn, even if `builtin` beats that."""
    for advisor in ("priority", "eviction"):
        shutil.rmtree(root := flags.work_dir / "runs" / f"{advisor}-{label}", ignore_errors=True)
        budget = flags.time_budget
        api.train(root_dir=root, advisor=advisor, policy_path=start, time_budget=budget, **settings)
        snapshots = (r for r in RunRecord.read(root).reports if r.snapshot and not r.failed)
        start = root / max(snapshots, key=lambda report: report.score).snapshot
    assert start is not None
    return start


def for_size(flags: argparse.Namespace) -> None:
    toolchain = find_toolchain(flags.clang)
    print(f"| target | advisors kept | {' | '.join(TEST)} |\n| --- | --- |{' --: |' * len(TEST)}")
    for target in flags.targets:
        training, validation, test = (
            [program_of(name, Kind.NO_LTO, flags.work_dir, toolchain, target) for name in names]
            for names in (TRAINING, VALIDATION, TEST)
        )
        start = flags.work_dir / "runs" / f"options-{target}"
        start.parent.mkdir(exist_ok=True)
        toolchain.builtin(Kind.NO_LTO, test[0].triple).without_network().save(start)
        data = {"data_path": _paths(training), "validation_data_path": _paths(validation)}
        best = trained(flags, target, start, **data)
        before, after = (api.evaluate(_paths(test), each).corpora for each in (start, best))
        gains = (1 - after[n].policy_linked_size / before[n].policy_linked_size for n in before)
        kept = [name for name in SIZES if getattr(Policy.load(best).config, name)]
        print(f"| {target} | {', '.join(kept)} |", *(f"{g:.2%} |" for g in gains), flush=True)


def for_speed(flags: argparse.Namespace) -> None:
    folder, source = flags.work_dir / "build" / "bzip2-fast", source_of("bzip2", flags.work_dir)
    program = build("bzip2", "plain", flags.work_dir, flags.clang, folder, level="-O2")
    corpus = api.extract(folder, folder / "corpus", program=program)
    # A round trip of C for training, and of a manual for the test.
    script = '"$0" -c "$1" | "$0" -d | cmp - "$1"'
    seen, unseen = (
        shlex.join(["sh", "-c", script, "{program}", str(source / name)])
        for name in ("bzip2.c", "manual.xml")
    )
    best = trained(flags, "speed", None, data_path=corpus, objective="speed", workload_command=seen)
    for what, workload in (("its own", seen), ("another", unseen)):
        report = api.evaluate(corpus, best, objective="speed", workload_command=workload)
        print(f"On {what} input, bzip2 executes {report.gain:.2%} fewer instructions.", flush=True)


def for_time(flags: argparse.Namespace) -> None:
    def cpu_seconds(policy: Path | None) -> float:
        folder = flags.work_dir / "build" / f"lzip-timed-{'advised' if policy else 'alone'}"
        before = sum(os.times()[2:4])
        build("lzip", "plain", flags.work_dir, flags.clang, folder, policy, lean=True)
        return sum(os.times()[2:4]) - before

    # A weight of 0 would save the host some work.
    weights: dict[str, Any] = {name: {ANY_FUNCTION: (0.1,) * n} for name, n in SIZES.items()}
    policy = Policy.load("builtin:no_lto:x86-64")
    three = flags.work_dir / "three-advisors"
    dataclasses.replace(policy, config=policy.config._replace(**weights)).save(three)
    # The first turn also configures the folders.
    ratios = [cpu_seconds(three) / cpu_seconds(None) for _ in range(1 + flags.turns)][1:]
    print(
        f"Under three advisors, a build takes {statistics.median(ratios):.2f} times the CPU time "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


def _paths(corpora: list[Corpus]) -> list[Path]:
    return [corpus.path for corpus in corpora]


def main() -> None:
    parts = {"size": for_size, "speed": for_speed, "time": for_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--time_budget", type=float, default=150, help="for each advisor")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--clang", default="clang-22")
    flags = parser.parse_args()
    for part in flags.parts:
        parts[part](flags)


if __name__ == "__main__":
    main()
