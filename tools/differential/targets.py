"""The compilers and machines that programs are built for, each with its makefile."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.toolchains.configuration import Kind
from tools.differential.programs import Program

_PROGRAMS, _RUNTIME = Path(__file__).parents[1] / "programs", Path(__file__).parent / "runtime"
_LTO = {Kind.NO_LTO: "", Kind.THIN: "-flto=thin", Kind.FULL: "-flto"}
_CLANG = "-Oz -fuse-ld=lld -Wl,--icf=safe,--threads=1,-z,nostart-stop-gc"
_M4F = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
_QEMU = "-display none -nic none -monitor none"
_MAKEFILE = """\
CC = {compiler}
CFLAGS = -w -ffunction-sections -fdata-sections -Wl,--gc-sections {flags}
app: {inputs}
\t$(CC) $(CFLAGS) $^ {link_flags} -o $@
libhooked.so: hooked.c
\t$(CC) $(CFLAGS) -fPIC -shared $^ -o $@
%.o: %.cpp
\t$(CC) $(CFLAGS) -c $< -o $@
clean:
\trm -f *.o *.so app
"""


@dataclass(frozen=True)
class Board:
    emulator: str
    startup: str
    script: str
    """These two are below tools/programs/."""


_CORTEX = Board(
    f"qemu-system-arm -M mps2-an386 {_QEMU} -semihosting -kernel",
    "firmware/startup.c",
    "firmware/board.ld",
)
_RV32 = Board(
    f"qemu-system-riscv32 -M virt -m 16M {_QEMU} -serial stdio -bios",
    "gateway/rv32.c",
    "gateway/rv32.ld",
)


@dataclass(frozen=True)
class Target:
    machine: str
    compiler: str
    flags: str
    board: Board | None = None

    @property
    def is_gcc(self) -> bool:
        return "clang" not in self.compiler

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in Kind if not (self.is_gcc and kind is Kind.THIN)]

    def command(self) -> list[str]:
        return [*self.board.emulator.split(), "app"] if self.board else ["./app"]

    def write(self, program: Program, kind: Kind, folder: Path) -> None:
        """Writes the sources and a makefile whose first goal is `app`."""
        files = {program.name: program.source, "other.c": (_RUNTIME / "other.c").read_text()}
        if self.board:
            files["board.c"] = (_RUNTIME / "board.c").read_text()
            startup = (_PROGRAMS / self.board.startup).read_text()
            # Only the compiler's limits then keep the program out of the reset handler.
            files["startup.c"] = startup.replace("__attribute__((noinline)) ", "")
        inputs = [f"{Path(name).stem}.o" for name in files]
        link_flags = "-Wl,-rpath,'$$ORIGIN'"
        if self.board:
            files["board.ld"] = _with_placed_parts((_PROGRAMS / self.board.script).read_text())
            link_flags = f"-nostdlib -Tboard.ld {'-lgcc' if self.is_gcc else _libgcc()}"
        if program.library:
            files["hooked.c"], inputs = program.library, [*inputs, "libhooked.so"]
        files["Makefile"] = _MAKEFILE.format(
            compiler=self.compiler,
            flags=" ".join([self.flags, _LTO[kind], *program.flags]),
            inputs=" ".join(inputs),
            link_flags=link_flags,
        )
        for name, text in files.items():
            (folder / name).write_text(text)


def targets_for(compiler: str) -> list[Target]:
    """`compiler` is `gcc`, or the name of a clang."""
    fma = "-mfma" if re.search(r"\bfma\b", Path("/proc/cpuinfo").read_text()) else ""
    if compiler != "gcc":
        libc = Path(_from_gcc("-print-file-name=libc.a")).resolve()
        root = next(each for each in libc.parents if (each / "include/math.h").exists())
        thumb = f"--target=thumbv7em-none-eabihf {_M4F} -ffreestanding -isystem{root / 'include'}"
        return [
            Target("x86-64", compiler, f"{_CLANG} {fma}"),
            Target("Cortex-M4F", compiler, f"{_CLANG} {thumb}", _CORTEX),
        ]
    rv32 = "-march=rv32imac -mabi=ilp32 --specs=picolibc.specs"
    return [
        Target("x86-64", "gcc", f"-Os {fma}"),
        Target("Cortex-M4F", "arm-none-eabi-gcc", f"-Os {_M4F} -fno-builtin-printf", _CORTEX),
        Target("RV32", "riscv64-unknown-elf-gcc", f"-Os {rv32} -fno-builtin-printf", _RV32),
    ]


def _with_placed_parts(script: str) -> str:
    placed = "scripted_code = .; *(.text.scripted*) scripted_code_end = .; "
    placed += ". = ALIGN(4); __start_steps = .; KEEP(*(steps)) __stop_steps = .; "
    return script.replace("*(.text .text.*)", f"{placed}*(.text .text.*)")


def _libgcc() -> str:
    return _from_gcc("-print-libgcc-file-name")


def _from_gcc(flag: str) -> str:
    return subprocess.check_output(["arm-none-eabi-gcc", *_M4F.split(), flag], text=True).strip()
