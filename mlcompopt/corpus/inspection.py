"""Reads and compiles one module, to find what would spoil training on it."""

import dataclasses
import enum
import errno
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.command import SIZE_LEVELS
from mlcompopt.corpus.modules import Module
from mlcompopt.corpus.replay import Job, Replay
from mlcompopt.corpus.steps import Step
from mlcompopt.corpus.tools import Tools
from mlcompopt.pool import CancellationManager, SharedFile
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.faults import Fault, blame
from mlcompopt.toolchains.llvm.bitcode import is_bitcode, producer_version
from mlcompopt.toolchains.llvm.inliner import Inliner
from mlcompopt.toolchains.process import ToolError, run_tool
from mlcompopt.toolchains.scripts import NetworkUse
from mlcompopt.toolchains.survey import SURVEY_PASSES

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

    def __init__(self, tools: Tools, own: Configuration) -> None:
        """`own` makes no choice."""
        self._tools, self._own = tools, own

    def inspect(self, module: Module) -> Inspection:
        def only(flaw: Flaw, detail: object) -> Inspection:
            return Inspection((Finding(flaw, module.name, str(detail)),))

        for path in module.files:
            if not os.path.isfile(path):
                return only(Flaw.MISSING, _why_missing(path))
        try:
            module = dataclasses.replace(
                module, storage=dataclasses.replace(module.storage, is_linked=False)
            )
            step, digest = module.step(), module.digest()
        except UserError as error:
            if blame(error) is Fault.MACHINE and not isinstance(error.__cause__, PermissionError):
                raise
            return only(Flaw.CORRUPT, error)
        for path in filter(None, (module.bitcode, module.thinlto_index)):
            if not is_bitcode(path):
                return only(Flaw.CORRUPT, f"{path.name} is not LLVM bitcode")

        try:
            with scratch_folder() as folder:
                decisions, made = self._compile(module, step, folder)
                level = self._wrong_level(module, folder)
        except ToolError as error:
            producer = module.bitcode and producer_version(module.bitcode)
            if producer and producer > (self._tools.found_clang.major_version or producer):
                return only(Flaw.TOO_NEW, f"written by LLVM {producer}")
            return only(Flaw.CORRUPT if _UNREADABLE.search(str(error)) else Flaw.FAILS, error)
        target = _elf_target(made[:20])
        if target is None:
            return only(Flaw.NOT_ELF, "it compiles to another format, such as Mach-O or Wasm")
        findings = [Finding(Flaw.LEVEL, module.name, level)] if level else []
        if not decisions:
            findings.append(Finding(Flaw.SILENT, module.name))
        return Inspection(tuple(findings), digest, decisions, target)

    def _compile(self, module: Module, step: Step, folder: Path) -> tuple[int, bytes]:
        """The number of decisions, and the object. GCC asks nothing, so there its calls count."""
        asked = itertools.count()

        def refuse(_: bytes) -> bool:
            next(asked)
            return False

        step = msgspec.structs.replace(step, outputs=dict.fromkeys(step.outputs, ""))
        own = self._own._replace(build=Kind.THIN if module.thinlto_index else Kind.NO_LTO)
        files = {e.digest: SharedFile(module.storage.file(e.digest)) for e in step.inputs}
        wanted = frozenset((0, path) for path in step.outputs)
        job = Job(self._tools, {0: step}, {0: own.surveying()}, files, wanted=wanted)
        job = dataclasses.replace(job, remarks=SURVEY_PASSES if own.gcc else "")
        hosted = [Inliner(lambda _: refuse)]
        spawner = CancellationManager.current().popen
        done = Replay(
            job, folder, spawner, NetworkUse(), lambda a: hosted if a.inlines else ()
        ).run()
        calls = sum(sum(each.calls.values()) for each in done.survey.callees.values())
        return next(asked) + calls, next(iter(done.outputs.values()))

    def _wrong_level(self, module: Module, folder: Path) -> str | None:
        """The level is in two places: the command, and attributes set by the front end."""
        if module.level() not in SIZE_LEVELS:
            return f"its command has {module.level()}"
        if not module.bitcode:
            return None
        argv = [*self._tools.found_clang.clang, "-cc1", "-emit-llvm", "-disable-llvm-passes", "-w"]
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
