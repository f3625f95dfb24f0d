"""Measures the outliner's time and memory on one file of assembly with much code in it.

    python -m tools.outlining.scale [--megabytes 2] [--boards thumb2 thumb1 rv32]

The file is made of many random programs, all in one section, as a large LTO partition would be.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlcompopt.toolchains import outlining
from tools.outlining import boards, programs
from tools.outlining.boards import BOARDS, Board

_DEFINED = re.compile(r"^(?:([\w.]+):|\t\.(?:thumb_)?set\s([\w.]+),)", re.MULTILINE)


def _renamed(text: str, number: int) -> str:
    """Gives a file's symbols names that no other file's have."""
    defined = {label or alias for label, alias in _DEFINED.findall(text)}
    suffix = f"{number:05}"
    return re.sub(r"[\w.]+", lambda name: name[0] + suffix if name[0] in defined else name[0], text)


def _code_bytes(board: Board, path: Path) -> int:
    """Each of RISC-V's calls counts as the four bytes that the linker leaves of its eight."""
    flags = board.processors[0].split()
    boards.call([board.gcc, *flags, "-c", path, "-o", "code.o"], path.parent)
    table = boards.call([f"{board.prefix}size", "-A", "code.o"], path.parent)
    size = sum(int(line.split()[1]) for line in table.splitlines() if line.startswith(".text"))
    return size - 4 * len(re.findall(r"^\t(?:call|tail)\s", path.read_text(), re.MULTILINE))


def write_large_file(board: Board, size: float, path: Path) -> None:
    texts: list[str] = []
    total = 0
    while total < size:
        sources = programs.generated(len(texts), "c", interrupts=False, count=60)
        flags = [*board.processors[0].split(), "-Os"]
        main, *_ = boards.assembly_of(board, {"main.c": sources["main.c"]}, flags, path.parent)
        total += _code_bytes(board, path.parent / "main.s")
        if texts:  # RISC-V's attributes may only come first.
            main = re.sub(r"\t\.(attribute|option) .*\n", "", main)
        texts.append(_renamed(main, len(texts)))
    path.write_text("".join(texts))


def measure(board: Board, path: Path) -> str:
    settings = path.with_suffix(".json")
    settings.write_text(outlining.Settings().to_json())
    before = _code_bytes(board, path)
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-I", "-S", *outlining.__path__, settings, path])
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    if status:
        sys.exit("The outliner failed.")
    return (
        f"{before:,} bytes of code to {_code_bytes(board, path):,} in {seconds:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU) and {usage.ru_maxrss / 1024:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=float, default=2)
    parser.add_argument("--boards", nargs="+", choices=BOARDS, default=list(BOARDS))
    arguments = parser.parse_args()
    for name in arguments.boards:
        with tempfile.TemporaryDirectory(prefix="outlining-") as folder:
            path = Path(folder) / "large.s"
            write_large_file(BOARDS[name], arguments.megabytes * 2**20, path)
            print(f"{name}: {measure(BOARDS[name], path)}", flush=True)


if __name__ == "__main__":
    main()
