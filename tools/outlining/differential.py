"""Checks that outlining changes no program's behaviour, nor makes its stack deeper.

    python -m tools.outlining.differential [--programs 1000] [--boards thumb2 thumb1 rv32]

Each random program is compiled once, with random flags, and linked twice: from the compiler's
assembly and from the outliner's. `--work` keeps the first half, which makes a second run quick.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mlcompopt.toolchains.outlining import PASSES, Settings, outline, shared_sequences
from tools.outlining import boards, programs
from tools.outlining.boards import BOARDS, Board, BuildError

_OPTIONS = (
    *("-g", "-g", "-fverbose-asm", "-fno-omit-frame-pointer", "-fno-schedule-insns2"),
    *("-fno-ipa-icf", "-fno-ipa-icf", "-fno-inline", "-fno-crossjumping", "-fnon-call-exceptions"),
)
_SECTIONS = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]


@dataclass
class Original:
    """A program as the compiler made it, and what it does."""

    features: list[str]
    flags: list[str]
    texts: list[str]
    lines: list[str]
    """What it prints. The last line is the depth of its stack, in hexadecimal."""


def build_original(board: Board, seed: int, folder: Path, seconds: float) -> Original | None:
    """None if the program doesn't end in time, as some of csmith's never do."""
    rng = random.Random(seed)
    flags = rng.choice([board.processors[0], *board.processors]).split()
    flags.append(rng.choice(["-Os", "-Os", "-Os", "-Os", "-Os", "-O2", "-O1", "-O0"]))
    flags += _SECTIONS if rng.random() < 0.7 else []
    for option in (*_OPTIONS, *board.options):
        flags += option.split() if rng.random() < 0.17 else []
    features = [rng.choice(["lto", "separate"]), ("csmith", "c", "cpp", "c", "cpp")[seed % 5]]
    if "lto" in features:
        flags += ["-flto", f"-flto-partition={rng.choice(['one', 'one', '1to1'])}"]
    if "cpp" in features:
        flags += ["-DUNWINDS", "-fexceptions"]
    if any(re.fullmatch("-mfloat-abi=hard|-mabi=ilp32[fd]", flag) for flag in flags):
        features.append("hard floats")
    if "csmith" in features:
        sources = programs.from_csmith(seed, folder)
        flags += programs.CSMITH_FLAGS
        flags += ["-fno-inline"] if rng.random() < 0.6 else []  # Or little is left of most.
    else:
        features += ["interrupts"] if rng.random() < 0.5 else []
        sources = programs.generated(seed, features[1], "interrupts" in features)
    texts = boards.assembly_of(board, sources, flags, folder)
    result = boards.run(board, boards.link(board, texts, flags, folder / "original.elf"), seconds)
    if result is None:
        return None
    if result[0]:
        raise BuildError(f"the original ends with status {result[0]}: {' '.join(flags)}")
    return Original(features, flags, texts, result[1])


def random_settings(seed: int, texts: list[str]) -> Settings:
    """Half are the defaults. A program of several files mostly gets shared sequences too."""
    rng = random.Random(f"settings {seed}")
    settings = Settings()
    if rng.random() < 0.5:
        names = re.findall(r"\.type\t([^.,]+)\S*, .function", "".join(texts))
        settings = Settings(
            passes=tuple(name for name in PASSES if rng.random() < 0.8),
            kept=tuple(name for name in names if rng.random() < 0.05),
            hot=tuple(name for name in names if rng.random() < 0.1),
            loop_cost=rng.choice([0, 4, 100]),
            address_bytes=rng.choice([4, 12, 40]),
            window=rng.choice([0, 5, 12]),
            rounds=rng.randint(1, 4),
        )
    if len(texts) > 1 and rng.random() < 0.8:
        settings = replace(settings, shared=shared_sequences(texts, settings))
    return settings


def check(board: Board, seed: int, original: Original, folder: Path) -> tuple[str, list[str]]:
    """What is wrong with the outlined program if anything is, and what it has put to the test."""
    settings = random_settings(seed, original.texts)
    (folder / "settings.json").write_text(settings.to_json())
    texts = [outline(text, settings) for text in original.texts]
    features = list(original.features)
    features += ["shared sequences"] if settings.shared else []
    features += ["outlined"] if any("OUTLINED_FUNCTION_" in text for text in texts) else []
    try:
        image = boards.link(board, texts, original.flags, folder / "outlined.elf")
    except BuildError as error:
        return str(error), features
    result = boards.run(board, image)
    if result is None:
        return "it doesn't end", features
    status, lines = result
    if status or lines[:-1] != original.lines[:-1]:
        return f"it ends with status {status} and prints {lines}, not {original.lines}", features
    if int(lines[-1], 16) > int(original.lines[-1], 16):
        return f"its stack takes 0x{lines[-1]} bytes, not 0x{original.lines[-1]}", features
    return "", features


def depends_on_addresses(board: Board, original: Original, fault: str, folder: Path) -> bool:
    """Whether the compiler's own code breaks when it is merely moved, as GCC's at times does."""
    if "%pcrel_lo overflow with an addend" in fault:  # -mexplicit-relocs leaves this to luck.
        return True
    moved = ["\t.text\n\t.space 64\n", *original.texts]
    result = boards.run(board, boards.link(board, moved, original.flags, folder / "moved.elf"))
    return result != (0, original.lines)


def _cached_original(board: Board, seed: int, folder: Path) -> Original | None:
    cache = folder.with_suffix(".json")
    if not cache.exists():
        original = build_original(board, seed, folder, seconds=4)
        cache.write_text(json.dumps(original and asdict(original)))
    fields = json.loads(cache.read_text())
    return fields and Original(**fields)


def _run_board(name: str, first: int, count: int, work: Path) -> Counter[str]:
    counts, seed = Counter[str](), first
    while counts["programs"] < count:
        folder = work / f"{name}-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        fault, features = "", list[str]()
        try:
            original = _cached_original(BOARDS[name], seed, folder)
        except BuildError as error:
            print(f"{name} {seed} is skipped: {str(error).strip()[-300:]}", flush=True)
            original = None
        if original:
            fault, features = check(BOARDS[name], seed, original, folder)
            if fault and depends_on_addresses(BOARDS[name], original, fault, folder):
                print(f"{name} {seed} is skipped: the original depends on its addresses.")
                fault, original = "", None
        counts.update(["programs", *features] if original else ["skipped"])
        if fault:
            counts["faults"] += 1
            print(f"{name} {seed}: {fault}\nIts files are in {folder}.", flush=True)
        else:
            shutil.rmtree(folder)
        seed += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--programs", type=int, default=1000, help="for each instruction set")
    parser.add_argument("--boards", nargs="+", choices=BOARDS, default=list(BOARDS))
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--work", type=Path, help="a folder that keeps the compiled originals")
    arguments = parser.parse_args()
    work = (arguments.work or Path(tempfile.mkdtemp(prefix="outlining-"))).absolute()
    faults = 0
    for name in arguments.boards:
        counts = _run_board(name, arguments.first_seed, arguments.programs, work)
        faults += counts["faults"]
        print(f"{name}: {counts.pop('faults', 0)} faults in {dict(counts)}", flush=True)
    if not faults and not arguments.work:
        shutil.rmtree(work)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
