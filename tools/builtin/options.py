"""Chooses options that help most programs, for clang and for GCC."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.gcc import catalogue
from mlcompopt.toolchains.gcc.compiler import Gcc
from tools.builtin.data import gcc_commands
from tools.programs.recipes import run

_LEAST_MEAN, _HARM, _MOST_HARMED, _WORST = 0.0005, 0.001, 0.2, -0.005
_LEAST_PRIOR_GAIN_WITH_GCC = 0.12
_FOR_GCC = {
    "Cortex-M": ("mbedtls", "nanopb", "libsquish"),
    "RV32": ("libtommath", "nanopb", "mbedtls"),
    "x86-64": ("hiredis", "tree", "meshoptimizer"),
}
_HELD_OUT_FOR_GCC = {"Cortex-M": ("libdeflate",), "RV32": ("libdeflate",), "x86-64": ("picosat",)}


def chosen(
    candidates: Iterable[str],
    start: Sequence[str],
    sizes: Callable[[Sequence[str]], np.ndarray],
    name_of: Callable[[str], str],
) -> list[str]:
    """Adds them one by one, if they help the programs on average and harm few."""
    kept, best = list(start), sizes(start)
    for option in candidates:
        if name_of(option) in map(name_of, kept):
            continue
        gains = 1 - (tried := sizes([*kept, option])) / best
        harmed = np.mean(gains < -_HARM)
        if pays := harmed <= _MOST_HARMED and gains.min() >= _WORST and gains.mean() >= _LEAST_MEAN:
            kept, best = [*kept, option], tried
        print(
            f"{'Kept' if pays else 'Left'} {option}: {gains.mean():.2%} on average, "
            f"{gains.min():.2%} at worst, and harms {harmed:.0%} of {len(gains)}",
            flush=True,
        )
    return sorted(kept)


def for_gcc(work: Path) -> list[str]:
    """Only switches that turn a pass off, which every GCC that has them reads alike."""
    offered = Gcc(("arm-none-eabi-gcc", "-Os")).catalogue(Kind.NO_LTO, "").options
    likely = sorted(offered, key=lambda each: -offered[each])
    likely = [each for each in likely if offered[each] >= _LEAST_PRIOR_GAIN_WITH_GCC]
    # A build may rely on inlining, as code that runs from RAM does.
    switches = [o for (o,) in likely if o.startswith("-fno-") and "inlin" not in o]
    options = chosen(switches, (), functools.partial(_sizes, work, _FOR_GCC), catalogue.name_of)
    before, after = (_sizes(work, _HELD_OUT_FOR_GCC, each) for each in ((), options))
    print("GCC, held out:", *(f"{gain:.2%}" for gain in 1 - after / before))
    return options


def _sizes(work: Path, programs: dict[str, tuple[str, ...]], options: Sequence[str]) -> np.ndarray:
    def size(name: str, target: str, output: Path) -> int:
        total = 0
        for folder, argv in gcc_commands(name, target, work):
            run([*argv, *options, "-o", output], folder=folder)
            total += object_size(output.read_bytes())
        return total

    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "a.o")
        return np.array([size(n, target, output) for target, own in programs.items() for n in own])
