"""Measures what `shrink` takes off programs that GCC builds, each through its own build system.

    python -m tools.benchmarks.own_builds --work_dir=DIR [NAME...]

Each is watched and shrunk, rebuilt under `mlcompopt run`, and then run. It prints Markdown. Needs
dpkg-dev, gcc-arm-none-eabi, libnewlib-arm-none-eabi, gcc-riscv64-unknown-elf,
picolibc-riscv64-unknown-elf, qemu-system-arm and qemu-system-misc; xz needs autoconf, automake,
autopoint and libtool, and U-Boot bc, bison, flex and libssl-dev.
"""

import argparse
import shlex
import shutil
import sys
import time
from pathlib import Path

from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.elf import program_size
from tools.programs import own_builds
from tools.programs.recipes import program_path, run


def measure(name: str, flags: argparse.Namespace) -> list[str]:
    own, root = own_builds.prepare(name, flags.work_dir), flags.work_dir / "runs" / name
    shutil.rmtree(root, ignore_errors=True)
    root.parent.mkdir(exist_ok=True)
    check = [sys.executable, own_builds.__file__, name]
    settings = {
        "root_dir": root,
        "build_command": shlex.join(own.build),
        "clean_command": shlex.join(own.clean),
        "program": own.program,
        "check_command": shlex.join([*check, "{program}"]),
        "time_budget": flags.time_budget,
        "seed": flags.seed,
    }
    more = [] if flags.rounds is None else [f"--gin_bindings=Search.rounds={flags.rounds}"]
    more += [f"--num_workers={flags.num_workers}"] if flags.num_workers else []
    mlcompopt, started = program_path("mlcompopt"), time.monotonic()
    shrink = [mlcompopt, "shrink", *(f"--{key}={value}" for key, value in settings.items()), *more]
    root.with_suffix(".log").write_text(run([*shrink, "-v=1"], folder=own.folder))
    seconds, before = time.monotonic() - started, program_size((own.folder / own.elf).read_bytes())

    run(own.clean, folder=own.folder)
    policy = f"--policy_path={root / 'best_policy'}"
    run([mlcompopt, "run", policy, "--", *own.build], folder=own.folder)
    run([*check, own.program], folder=own.folder)
    after = program_size((own.folder / own.elf).read_bytes())
    levers = (
        f"{lever} {n / before:.2%}" for lever, n, _ in RunRecord.read(root).facts.levers or ()
    )
    saved = f"{1 - after / before:.2%}"
    return [name, f"{before:,}", f"{after:,}", saved, ", ".join(levers), f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"Default: {' '.join(own_builds.NAMES)}")
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--rounds", type=int, help="Stop after so many rounds.")
    parser.add_argument("--num_workers", type=int)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(own_builds.NAMES):
        parser.error(f"There is no program {min(unknown)}.")
    print("| program | default | policy | saved | by lever | seconds in all |")
    print("| --- | --: | --: | --: | --- | --: |", flush=True)
    for name in flags.names or own_builds.NAMES:
        print(f"| {' | '.join(measure(name, flags))} |", flush=True)


if __name__ == "__main__":
    main()
