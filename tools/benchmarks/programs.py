"""Measures what `shrink` or `train` takes off lean builds of real programs, and prints Markdown.

Each program is built in the usual way, lean, and lean with GCC. The lean clang build goes to the
command, is rebuilt through the launcher, and then run. Needs clang and lld, g++, cmake, ninja and
dpkg-dev; firmware needs gcc-arm-none-eabi, libstdc++-arm-none-eabi-newlib and qemu-system-arm, and
vim libncurses-dev.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlcompopt import api
from mlcompopt.toolchains.elf import program_size
from tools.programs.debian import source_of
from tools.programs.recipes import KINDS, PROGRAMS, TOOLS, build, compiler_of, program_path, run

UNSEEN = ["mujs", "lzip", "endpoint"]
"""These have no part in the search."""
# A renamed function, two new members, and a new branch with a call in it.
NINJA_EDITS = {
    "CanonicalizePath": "NormalizePath",
    "  bool dirty_;": "  bool dirty_;\n  std::vector<std::string> tags_;",
    "  Pool* pool_;": "  Pool* pool_;\n  std::string owner_;",
    "  if (edge->is_phony())\n    return true;": "  if (edge->is_phony())\n    return true;\n"
    '  if (edge->GetBindingBool("announce"))\n    Warning("%s", edge->EvaluateCommand().c_str());',
}


def size(binary: Path) -> int:
    return program_size(binary.read_bytes())


def lines(path: Path) -> list[dict[str, Any]]:
    """A search in which no lever had time for a trial leaves no log."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def built(flags: argparse.Namespace, name: str, kind: str, how: str = "lean") -> Path:
    """The program without a policy: `usual`, `lean`, or `gcc`, which is lean too."""
    program = flags.work_dir / "build" / f"{name}-{kind}-{how}" / "program"
    if not program.exists():
        compiler = compiler_of(name, how == "gcc", flags.clang)
        build(name, kind, flags.work_dir, compiler, program.parent, lean=how != "usual")
        run([sys.executable, TOOLS / "exercise.py", name, program])
    return program


def search(flags: argparse.Namespace, name: str, lean: Path, root: Path) -> None:
    check = shlex.join([sys.executable, str(TOOLS / "exercise.py"), name, "{program}"])
    more = [f"--root_dir={root}", f"--time_budget={flags.time_budget}", *flags.more]
    if flags.max_slowdown is not None:
        more += [f"--workload_command={check}", f"--max_slowdown={flags.max_slowdown}"]
    if flags.command == "shrink":
        cmake = shlex.join(["cmake", "--build", str(lean.parent)])
        more += [f"--build_command={cmake}", f"--clean_command={cmake} --target clean"]
        more += [f"--program={lean}", f"--check_command={check}", "--verbosity=1"]
    else:
        more.append(f"--data_path={api.extract(lean.parent, lean.parent / 'corpus', program=lean)}")
    said = run([program_path("mlcompopt"), flags.command, *more], folder=lean.parent)
    (root / "output.txt").write_text(said)


def measure(flags: argparse.Namespace, name: str, kind: str) -> list[str]:
    work, lean = flags.work_dir, built(flags, name, kind)
    others = {"usual": "", "gcc": ""}
    if not flags.alone and kind != "thin":
        others = {how: f"{size(built(flags, name, kind, how)):,}" for how in others}
    root = work / "runs" / "-".join([flags.command, name, kind, *flags.tag])
    shutil.rmtree(root, ignore_errors=True)
    started = time.monotonic()
    search(flags, name, lean, root)
    seconds = time.monotonic() - started

    def rebuilt(policy: Path | None) -> Path:
        return build(name, kind, work, flags.clang, root / "build", policy, lean=True)

    run([sys.executable, TOOLS / "exercise.py", name, program := rebuilt(root / "best_policy")])
    before, after = size(lean), size(program)
    best = [line for line in lines(root / "validation.jsonl") if line["best"]][-1]
    if best["policy_linked_size"] != after:
        print(f"{name}: {best['policy_linked_size']:,} bytes were foretold", file=sys.stderr)
    early = [
        r for r in lines(root / "training.jsonl") if r["elapsed_seconds"] <= 120 and "size" in r
    ]
    levers = json.loads((root / "run.json").read_text()).get("levers", [])
    phases = json.loads((root / "stats.json").read_text())["phases"].values()
    row = [name, kind, *others.values(), f"{before:,}", f"{after:,}", f"{1 - after / before:.2%}"]
    row += [f"{1 - early[-1]['size'] / before:.2%}" if early else ""]
    row += [", ".join(f"{lever} {gain / before:.1%}" for lever, gain, _ in levers)]
    row += [f"{seconds:.0f}", f"{max(phase['peak_memory_bytes'] for phase in phases) / 1e6:.0f}"]
    if flags.edit and name == "ninja":
        with edited(source_of("ninja-build", work) / "src"):
            old, new = size(rebuilt(None)), size(rebuilt(root / "best_policy"))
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
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=UNSEEN)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["full"])
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--max_slowdown", type=float, help="with the check as the workload")
    parser.add_argument("--clang", default="clang-22")
    parser.add_argument("--alone", action="store_true", help="make no usual build, and no GCC's")
    parser.add_argument("--tag", nargs=1, default=[], help="a suffix for the runs' folders")
    parser.add_argument("--edit", action="store_true", help="rebuild Ninja after a source edit too")
    flags, more = parser.parse_known_args()  # The others go to the command.
    flags.more = more

    print("| program | build | usual | GCC | lean | rebuilt | saved | by 120 s | levers | s | MB |")
    print("| --- | --- | --: | --: | --: | --: | --: | --: | --- | --: | --: |", flush=True)
    for name in flags.programs:
        for kind in flags.kinds:
            print("|", " | ".join(measure(flags, name, kind)), "|", flush=True)


if __name__ == "__main__":
    main()
