"""Reads and compiles one module, to find what would spoil training on it."""

import enum
import errno
import itertools
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.command import SIZE_LEVELS, Command
from mlcompopt.corpus.reader import Module
from mlcompopt.corpus.writer import files_of
from mlcompopt.pool import CancellationManager
from mlcompopt.toolchains.faults import Fault, blame
from mlcompopt.toolchains.llvm.bitcode import is_bitcode, producer_version
from mlcompopt.toolchains.llvm.channel import advised_compile
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.inliner import Inliner
from mlcompopt.toolchains.process import ToolError, run_tool

_UNREADABLE = re.compile(r"Producer: |bitcode|Invalid (record|abbrev)|Malformed|can't skip to bit")
_MACHINES = {3: "x86", 8: "MIPS", 40: "Arm", 62: "x86-64", 183: "AArch64", 243: "RISC-V"}


class Flaw(enum.Enum):
    """Each value says what is wrong, and what to do about it."""

    MISSING = "missing files", "Extract the corpus again, or take them out of its description."
    CORRUPT = "corrupt files", "Extract the corpus again."
    TOO_NEW = "too new for this compiler", "Give --clang_path the clang that made the corpus."
    FAILS = "failed compiles", "Use the clang that made the corpus, or edit its flags with gin."
    NOT_ELF = "not for an ELF target", "Only ELF can be measured. Build for Linux or bare metal."
    TARGET = "mixed targets", "They can't be linked together. Make one corpus for each target."
    LEVEL = "not optimised for size", "Build at -Oz or -Os, or extract with --opt_level=Oz."
    DUPLICATE = "duplicates", "They weigh twice in training; `mlcompopt split` keeps them together."
    SILENT = "no inlining decisions", "Such modules do no harm, but teach nothing."

    @property
    def is_fatal(self) -> bool:
        return self not in (Flaw.TARGET, Flaw.LEVEL, Flaw.DUPLICATE, Flaw.SILENT)


@dataclass(frozen=True)
class Finding:
    flaw: Flaw
    module: str
    detail: str = ""


@dataclass(frozen=True)
class Inspection:
    """One module's findings. `decisions` counts the questions when every answer is no."""

    findings: tuple[Finding, ...]
    digest: str | None = None
    decisions: int = 0
    target: str | None = None


class Inspector:
    """A pool's worker, because a clang on the inliner's channel must never outlive its host."""

    def __init__(self, toolchain: Clang) -> None:
        self._toolchain = toolchain
        self._major = toolchain.major_version

    def inspect(self, module: Module) -> Inspection:
        def only(flaw: Flaw, detail: object) -> Inspection:
            return Inspection((Finding(flaw, module.name, str(detail)),))

        for path in files_of(module):
            if not os.path.isfile(path):
                return only(Flaw.MISSING, _why_missing(path))
        try:
            command, digest = module.command(), module.digest()
        except UserError as error:
            if blame(error) is Fault.MACHINE and not isinstance(error.__cause__, PermissionError):
                raise
            return only(Flaw.CORRUPT, error)
        for path in filter(None, (module.bitcode, module.thinlto_index)):
            if not is_bitcode(path):
                return only(Flaw.CORRUPT, f"{path.name} is not LLVM bitcode")

        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
            try:
                decisions = self._count_questions(module, command, Path(scratch))
                level = self._wrong_level(module, command, Path(scratch))
            except ToolError as error:
                producer = producer_version(module.bitcode)
                if producer and self._major and producer > self._major:
                    return only(Flaw.TOO_NEW, f"written by LLVM {producer}")
                unreadable = _UNREADABLE.search(str(error).replace(str(module.bitcode), ""))
                return only(Flaw.CORRUPT if unreadable else Flaw.FAILS, error)
            with Path(scratch, "module.o").open("rb") as file:
                target = _elf_target(file.read(20))
        if target is None:
            return only(Flaw.NOT_ELF, "it compiles to another format, such as Mach-O or Wasm")
        findings = [Finding(Flaw.LEVEL, module.name, level)] if level else []
        if not decisions:
            findings.append(Finding(Flaw.SILENT, module.name))
        return Inspection(tuple(findings), digest, decisions, target)

    def _count_questions(self, module: Module, command: Command, folder: Path) -> int:
        asked = itertools.count()

        def refuse(_: bytes) -> bool:
            next(asked)
            return False

        start = self._toolchain.clang if command.is_cc1 else self._toolchain.driver
        argv = [*start, *command.argv(module.bitcode, module.thinlto_index, folder / "module.o")]
        advised_compile(
            argv, [Inliner(lambda _: refuse)], folder, CancellationManager.current().popen
        )
        return next(asked)

    def _wrong_level(self, module: Module, command: Command, folder: Path) -> str | None:
        """The level is in two places: the command, and attributes set by the front end."""
        if command.optimization_level not in SIZE_LEVELS:
            return f"its command has {command.optimization_level}"
        argv = [*self._toolchain.clang, "-cc1", "-emit-llvm", "-disable-llvm-passes", "-w"]
        argv += ["-x", "ir", str(module.bitcode), "-o", "module.ll"]
        run_tool(argv, folder, CancellationManager.current().popen)
        has_code = False
        with (folder / "module.ll").open("rb") as text:
            for line in text:
                has_code |= line.startswith(b"define ")
                if line.startswith(b"attributes ") and re.search(rb" (opt|min)size ", line):
                    return None
        return "its bitcode was made at another level" if has_code else None


def _why_missing(path: Path) -> str:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return "its path is past the system's limit of 4,095 bytes, or 255 for one part"
    return f"there is no file {path.name}"


def _elf_target(header: bytes) -> str | None:
    """What objects must agree on to be linked together."""
    if len(header) < 20 or not header.startswith(b"\x7fELF"):
        return None
    is_big = header[5] == 2
    machine = int.from_bytes(header[18:20], "big" if is_big else "little")
    name = _MACHINES.get(machine, f"ELF machine {machine}")
    return f"{32 * header[4]}-bit {'big-endian ' if is_big else ''}{name}"
