"""Measures what `shrink` takes off programs that GCC builds, each through its own build system.

    python -m tools.benchmarks.own_builds --work_dir=DIR [NAME...]

Each is watched and shrunk, rebuilt under `mlcompopt run`, and then run. It prints Markdown. Needs
dpkg-dev, gcc-arm-none-eabi, libnewlib-arm-none-eabi, gcc-riscv64-unknown-elf,
picolibc-riscv64-unknown-elf, qemu-system-arm and qemu-system-misc; xz needs autoconf, automake,
autopoint and libtool, and U-Boot bc, bison, flex and libssl-dev. Other flags go to `shrink`.
"""

import argparse
import shlex
import shutil
import sys
import time
from pathlib import Path

from mlcompopt.base.folders import scratch_folder
from mlcompopt.measure.worker.checking import Check
from mlcompopt.measure.worker.counting import count_instructions
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.elf import program_size
from mlcompopt.toolchains.gcc import newlib
from mlcompopt.toolchains.libraries import linked_members
from mlcompopt.toolchains.link_map import read_map
from tools.programs import own_builds
from tools.programs.recipes import program_path, run


def measure(name: str, flags: argparse.Namespace) -> list[str]:
    own = own_builds.prepare(name, flags.work_dir)
    root = flags.work_dir / "runs" / "-".join([name, *flags.tag])
    if name.startswith("logger"):
        _choose_library(own, flags.library_for_size)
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
    mlcompopt, started = program_path("mlcompopt"), time.monotonic()
    shrink = [mlcompopt, "shrink", *(f"--{key}={value}" for key, value in settings.items())]
    root.with_suffix(".log").write_text(run([*shrink, *flags.more, "-v=1"], folder=own.folder))
    seconds, before = time.monotonic() - started, program_size((own.folder / own.elf).read_bytes())
    executed = _executed(name, own)

    run(own.clean, folder=own.folder)
    policy = f"--policy_path={root / 'best_policy'}"
    run([mlcompopt, "run", policy, "--", *own.build], folder=own.folder)
    run([*check, own.program], folder=own.folder)
    after = program_size((own.folder / own.elf).read_bytes())
    levers = (
        f"{lever} {n / before:.2%}" for lever, n, _ in RunRecord.read(root).facts.levers or ()
    )
    saved = f"{1 - after / before:.2%}"
    slowdown = f"{_executed(name, own) / executed - 1:+.2%}" if executed else ""
    return [name, f"{before:,}", f"{after:,}", saved, slowdown, ", ".join(levers), f"{seconds:.0f}"]


def _executed(name: str, own: own_builds.OwnBuild) -> int:
    """The instructions of a firmware's self-test. U-Boot's depend on a timer, so none count."""
    if own.program != "app.bin":
        return 0
    workload = Check.parse(shlex.join([*own_builds.emulator_of(name), "{program}"]), "workload")
    with scratch_folder() as scratch:
        image = own.folder / own.program
        return sum(count_instructions(workload, image, own.program, scratch, 600).values())


def _choose_library(own: own_builds.OwnBuild, source: Path | None) -> None:
    """With newlib's source, has the build link a copy of its C library that is built for size."""
    (copy := own.folder / "libc_nano.a").unlink(missing_ok=True)
    if source is None:
        return
    compiler = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb"]
    run(own.clean, folder=own.folder)
    run([*own.build, "LIBC=-Wl,-Map=app.map"], folder=own.folder)
    members = linked_members(read_map((own.folder / "app.map").read_bytes()), {})
    shutil.copy(run([*compiler, "-print-file-name=libc_nano.a"]).strip(), copy)
    rebuilder = newlib.Rebuilder(newlib.require_source(source), compiler, False, own.folder)
    for member in filter(newlib.is_rebuilt, members):
        path, flags = rebuilder.recipe(member)
        for_size = "-Os", "-ffunction-sections", "-fdata-sections"
        flags = [flag for flag in flags if not flag.startswith("-O")]
        run([compiler[0], *flags, *for_size, "-c", path, "-o", member.name], folder=own.folder)
        run(["arm-none-eabi-ar", "r", copy, member.name], folder=own.folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"Default: {' '.join(own_builds.NAMES)}")
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--tag", nargs=1, default=[], help="A suffix for the runs' folders.")
    parser.add_argument(
        "--library_for_size",
        type=lambda text: Path(text).absolute(),
        help="Newlib's source. The logger then starts from a C library that is built for size.",
    )
    parser.add_argument("--seed", type=int, default=0)
    flags, more = parser.parse_known_args()
    flags.more = more
    if unknown := set(flags.names) - set(own_builds.NAMES):
        parser.error(f"There is no program {min(unknown)}.")
    print("| program | default | policy | saved | instructions | by lever | seconds in all |")
    print("| --- | --: | --: | --: | --: | --- | --: |", flush=True)
    for name in flags.names or own_builds.NAMES:
        print(f"| {' | '.join(measure(name, flags))} |", flush=True)


if __name__ == "__main__":
    main()
