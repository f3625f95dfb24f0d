"""Builds programs for the three instruction sets, and runs them under qemu."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

RUNTIME = Path(__file__).absolute().parent / "runtime"
_QEMU = ("-display", "none", "-nic", "none", "-monitor", "none", "-icount", "shift=0,sleep=off")


class BuildError(Exception):
    """A compiler, an assembler or a linker failed."""


@dataclass(frozen=True)
class Board:
    prefix: str
    """That of the toolchain's programs."""
    processors: tuple[str, ...]
    """The flags for each processor that is tried. The first is the most common."""
    options: tuple[str, ...]
    """Other flags that change the shape of this target's code."""
    link_flags: str
    emulator: str

    @property
    def gcc(self) -> str:
        return f"{self.prefix}gcc"

    def command(self, image: Path) -> list[str]:
        return [*self.emulator.split(), str(image), *_QEMU]


_ARM_LINK = "-Wl,--defsym=flash_start=0,--defsym=ram_start=0x20000000 --specs=nosys.specs -lstdc++"
_ARM_QEMU = "qemu-system-arm -M mps2-an386 -serial none -chardev stdio,id=out"
_ARM_QEMU += " -semihosting-config enable=on,chardev=out -kernel"
_PICOLIBC = "--specs=picolibc.specs"
BOARDS = {
    "thumb2": Board(
        "arm-none-eabi-",
        (
            "-mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16",
            "-mthumb -mcpu=cortex-m4",
            "-mthumb -mcpu=cortex-m3",
        ),
        ("-funwind-tables", "-mslow-flash-data", "-mno-unaligned-access", "-ffixed-r9"),
        _ARM_LINK,
        _ARM_QEMU,
    ),
    "thumb1": Board(
        "arm-none-eabi-", ("-mthumb -mcpu=cortex-m0",), ("-funwind-tables",), _ARM_LINK, _ARM_QEMU
    ),
    "rv32": Board(
        "riscv64-unknown-elf-",
        (
            f"-march=rv32imac -mabi=ilp32 {_PICOLIBC}",
            f"-march=rv32imafc -mabi=ilp32f {_PICOLIBC}",
            f"-march=rv32imafdc -mabi=ilp32d {_PICOLIBC}",
            f"-march=rv32im -mabi=ilp32 {_PICOLIBC}",
            f"-march=rv32emac -mabi=ilp32e {_PICOLIBC}",
        ),
        (
            *("-msave-restore", "-msave-restore", "-mcmodel=medany", "-ffixed-t0", "-mno-relax"),
            *("-mcmodel=medany -mexplicit-relocs", "-Wl,--no-relax"),
        ),
        "-Wl,--defsym=flash_start=0x80000000,--defsym=ram_start=0x80400000",
        "qemu-system-riscv32 -M virt -m 16M -serial stdio -bios",
    ),
}


def call(command: Sequence[object], folder: Path) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode or "Warning:" in done.stderr:
        messages = [line[:300] for line in done.stderr.splitlines() if line[:1] != " "]
        raise BuildError("\n".join([" ".join(words), *messages[-8:]]))
    return done.stdout


def link_flags(board: Board) -> list[str]:
    return ["-nostartfiles", f"-T{RUNTIME / 'board.ld'}", *board.link_flags.split()]


def assembly_of(
    board: Board, sources: Mapping[str, str], flags: Sequence[str], folder: Path
) -> list[str]:
    """Compiles the sources and the board's own. With `-flto`, gives the partitions' assembly."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (folder / name).write_text(text)
    files = [*sources, str(RUNTIME / "board.c")]
    command = [board.gcc, *flags, "-w", f"-I{RUNTIME}", *files]
    if "-flto" in flags:
        call([*command, *link_flags(board), "-save-temps", "-o", "lto.elf"], folder)
        paths = sorted(folder.glob("lto.elf.ltrans*.s"))
    else:
        call([*command, "-S"], folder)
        paths = [folder / Path(file).with_suffix(".s").name for file in files]
    return [path.read_text() for path in paths]


def link(board: Board, texts: Sequence[str], flags: Sequence[str], image: Path) -> Path:
    """Assembles and links. Of `flags`, only those for the target and for the linker are used."""
    paths = [image.with_suffix(f".{number}.s") for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    wanted = [flag for flag in flags if flag.startswith(("-m", "--specs", "-Wl"))]
    # LTO's debug information refers to the part that the compiles wrote, which is left out here.
    for anchor in sorted(set(re.findall(r"\w+\.c(?:pp)?\.[0-9a-f]{8}\b", "".join(texts)))):
        wanted.append(f"-Wl,--defsym={anchor}=0")
    call([board.gcc, *wanted, *paths, *link_flags(board), "-o", image], image.parent)
    return image


def run(board: Board, image: Path, seconds: float = 120) -> tuple[int, list[str]] | None:
    """The exit status and the lines printed, or None if it doesn't end in time."""
    try:
        done = subprocess.run(
            board.command(image),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return None
    return done.returncode, done.stdout.split()
