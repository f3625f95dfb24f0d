"""What one set of weights for the register allocator takes off unseen C. Prints Markdown.

From the builtin policy, it trains `priority` and then `eviction` on Lua, with bzip2 for validation,
and scores MuJS. It then times lzip's build under all three advisors. The builds are lean, without
LTO. Needs what programs.py does.
"""

import argparse
import dataclasses
import os
import shutil
import statistics
from pathlib import Path

from mlcompopt import api
from mlcompopt.toolchains.policy import Policy
from tools.benchmarks.programs import built
from tools.programs.recipes import build

PARTS = {"training": "lua", "validation": "bzip2", "test": "mujs"}


def build_seconds(flags: argparse.Namespace, policy: Path | None) -> float:
    """CPU time. The folder is configured by the first call, which is left out of the ratios."""
    folder = flags.work_dir / "build" / f"lzip-timed-{'advised' if policy else 'alone'}"
    before = sum(os.times()[2:4])
    build("lzip", "plain", flags.work_dir, flags.clang, folder, policy, lean=True)
    return sum(os.times()[2:4]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--time_budget", type=float, default=180, help="for each advisor")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--clang", default="clang-22")
    flags = parser.parse_args()
    programs = [built(flags, name, "plain") for name in PARTS.values()]
    corpora = [api.extract(each.parent, each.parent / "corpus", program=each) for each in programs]

    def show(what: str, policy: Path) -> None:
        saved = (f"{api.evaluate(corpus, policy).linked_reduction:.2%}" for corpus in corpora)
        print(f"| {what} | {' | '.join(saved)} |", flush=True)

    print(f"| policy | {' | '.join(PARTS)} |\n| --- | --: | --: | --: |")
    show("builtin", policy := Path("builtin"))
    for advisor in ("priority", "eviction"):
        shutil.rmtree(root := flags.work_dir / "runs" / advisor, ignore_errors=True)
        api.train(
            corpora[0],
            root,
            validation_data_path=corpora[1],
            advisor=advisor,
            policy_path=policy,
            time_budget=flags.time_budget,
        )
        show(f"and {advisor}", policy := root / "best_policy")

    # Validation may have preferred a policy without one of them.
    priority, eviction = (
        Policy.load(flags.work_dir / "runs" / advisor / "latest_policy")
        for advisor in ("priority", "eviction")
    )
    tuning = eviction.tuning._replace(priority=priority.tuning.priority)
    dataclasses.replace(eviction, tuning=tuning).save(three := root / "three")
    turns = range(1 + flags.turns)
    ratios = [build_seconds(flags, three) / build_seconds(flags, None) for _ in turns][1:]
    print(
        f"\nUnder three advisors, a build takes {statistics.median(ratios):.2f} times the CPU time "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
