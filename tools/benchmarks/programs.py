"""Measures what `shrink` or `train` takes off real programs, by real rebuilds, and prints Markdown.

Each program is built without a policy, given to the command, rebuilt through the launcher, and then
run. Needs clang and lld, cmake, ninja and dpkg-dev; the firmware needs gcc-arm-none-eabi,
libstdc++-arm-none-eabi-newlib and qemu-system-arm, and vim libncurses-dev.
"""

import argparse
import contextlib
import json
import random
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from mlcompopt import api
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, Solution
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.settings import LEVERS
from mlcompopt.toolchains.elf import program_size
from tools.programs.debian import source_of
from tools.programs.recipes import KINDS, PROGRAMS, TOOLS, build, program_path, run

# A renamed function, two new members, and a new branch with a call in it.
NINJA_EDITS = {
    "CanonicalizePath": "NormalizePath",
    "  bool dirty_;": "  bool dirty_;\n  std::vector<std::string> tags_;",
    "  Pool* pool_;": "  Pool* pool_;\n  std::string owner_;",
    "  if (edge->is_phony())\n    return true;": "  if (edge->is_phony())\n    return true;\n"
    '  if (edge->GetBindingBool("announce"))\n    Warning("%s", edge->EvaluateCommand().c_str());',
}


class RandomSearch(Lever):
    """Makes one change at random in each proposal, and knows nothing but the binary's size."""

    def __init__(self, request: Any, *_: object) -> None:
        catalogue = request.toolchain.catalogue(request.corpus.kind, request.corpus.triple)
        self._moves, self._rng = moves_of(catalogue, {}), random.Random(request.seed)

    def expected_gain_per_second(self, best: Solution) -> float:
        return 1.0

    def propose(self, best: Solution) -> list[Proposal]:
        survey, choose = best.build.survey, self._rng.choice
        callees = {callee for _, callee in (*survey.refused, *survey.inlined)} - survey.bound
        changes = [
            choose(self._moves).change,
            {("answer", choose(sorted(callees))): choose([True, False])},
            {("level", choose(sorted(best.build.weights))): "Os"},
        ]
        return [Proposal(choose(changes))]

    def judge(
        self, proposal: Proposal, before: Solution, after: Any, seconds: float
    ) -> list[Candidate]:
        gain = before.build.size - after.size if after else 0
        return [Candidate(proposal.change, gain)] if gain > 0 else []

    def state(self) -> None:
        return None

    def restore(self, state: None) -> None:
        return None


def size(binary: Path) -> int:
    return program_size(binary.read_bytes())


def lines(path: Path) -> list[dict[str, Any]]:
    """A search in which no lever had time for a trial leaves no log."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def search(flags: argparse.Namespace, name: str, plain: Path, root: Path) -> None:
    check = shlex.join([sys.executable, str(TOOLS / "exercise.py"), name, "{program}"])
    start = f"WarmStart.builtin = {not flags.cold}"
    if flags.command == "shrink" and not flags.only:
        whole = [f"--compile_commands={plain.parent}", f"--program={plain}", f"--root_dir={root}"]
        more = [f"--time_budget={flags.time_budget}", f"--check_command={check}", "--verbosity=1"]
        said = run([program_path("mlcompopt"), "shrink", *whole, *more, f"--gin_bindings={start}"])
        (root / "output.txt").write_text(said)
        return
    corpus = api.extract(plain.parent, plain.parent / "corpus", program=plain)
    if flags.command == "train":
        more = [f"--data_path={corpus}", f"--root_dir={root}", f"--time_budget={flags.time_budget}"]
        run([program_path("mlcompopt"), "train", *more, f"--gin_bindings={start}"])
        return
    gin = ["Search.switches = False", start]
    with contextlib.ExitStack() as stack:
        if flags.only == ["random"]:
            lever = lambda *arguments: {"random": RandomSearch(*arguments)}  # noqa: E731
            stack.enter_context(mock.patch("mlcompopt.api.shrinking._levers", lever))
        else:
            gin.append(f"Search.levers = {flags.only}")
        api.shrink(corpus, root, check_command=check, time_budget=flags.time_budget, gin=gin)


def measure(flags: argparse.Namespace, name: str, kind: str) -> list[str]:
    work = flags.work_dir
    plain = work / "build" / f"{name}-{kind}" / "program"
    if not plain.exists():
        build(name, kind, work, flags.clang, plain.parent)
    root = work / "runs" / "-".join([flags.command, *flags.only, name, kind])
    shutil.rmtree(root, ignore_errors=True)
    started = time.monotonic()
    search(flags, name, plain, root)
    seconds = time.monotonic() - started

    rebuilt = build(name, kind, work, flags.clang, root / "build", root / "best_policy")
    run([sys.executable, TOOLS / "exercise.py", name, rebuilt])
    before, after = size(plain), size(rebuilt)
    best = [line for line in lines(root / "validation.jsonl") if line["best"]][-1]
    if best["policy_linked_size"] != after:
        print(f"{name}: {best['policy_linked_size']:,} bytes were foretold", file=sys.stderr)
    early = [
        r for r in lines(root / "training.jsonl") if r["elapsed_seconds"] <= 120 and "size" in r
    ]
    levers = json.loads((root / "run.json").read_text()).get("levers", [])
    phases = json.loads((root / "stats.json").read_text())["phases"].values()
    row = [name, kind, f"{before:,}", f"{after:,}", f"{1 - after / before:.2%}"]
    row += [f"{1 - early[-1]['size'] / before:.2%}" if early else ""]
    row += [", ".join(f"{lever} {gain / before:.1%}" for lever, gain, _ in levers)]
    row += [f"{seconds:.0f}", f"{max(phase['peak_memory_bytes'] for phase in phases) / 1e6:.0f}"]
    if flags.edit and name == "ninja":
        with edited(source_of("ninja-build", work) / "src"):
            old = size(build(name, kind, work, flags.clang, root / "build"))
            new = size(build(name, kind, work, flags.clang, root / "build", root / "best_policy"))
        print(f"After the edit, {old:,} bytes become {new:,}: {1 - new / old:.2%}", file=sys.stderr)
    return row


@contextlib.contextmanager
def edited(folder: Path) -> Iterator[None]:
    texts = {path: path.read_text() for path in [*folder.glob("*.cc"), *folder.glob("*.h")]}
    try:
        for old, new in NINJA_EDITS.items():
            if not (holders := [path for path in texts if old in texts[path]]):
                sys.exit(f"Ninja's sources have no {old!r} to edit.")
            for path in holders:
                path.write_text(path.read_text().replace(old, new))
        yield
    finally:
        for path, text in texts.items():
            if path.read_text() != text:
                path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["shrink", "train"])
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    usual = ["ninja", "yaml-cpp", "lua", "bzip2", "firmware", "jsoncpp", "mujs"]
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=usual)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--clang", default="clang-22")
    parser.add_argument(
        "--only", nargs="+", choices=[*LEVERS, "random"], default=[], help="shrink's levers"
    )
    parser.add_argument("--cold", action="store_true", help="don't start from the builtin policy")
    parser.add_argument("--edit", action="store_true", help="rebuild Ninja after a source edit too")
    flags = parser.parse_args()

    print("| program | build | bytes | rebuilt | saved | by 120 s | levers | seconds | peak MB |")
    print("| --- | --- | --: | --: | --: | --: | --- | --: | --: |", flush=True)
    for name in flags.programs:
        for kind in flags.kinds:
            print("|", " | ".join(measure(flags, name, kind)), "|", flush=True)
    if "firmware" in flags.programs:
        folder = flags.work_dir / "build" / "firmware-gcc"
        image = build("firmware", "full", flags.work_dir, "arm-none-eabi-gcc", folder)
        run([sys.executable, TOOLS / "exercise.py", "firmware", image])
        print(f"\narm-none-eabi-gcc -Os -flto makes the firmware {size(image):,} bytes.")


if __name__ == "__main__":
    main()
