"""Looks for what would spoil training on a corpus, by reading and compiling each module."""

import enum
import functools
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.corpus.command import SIZE_LEVELS, Command
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.reader import Corpus, Module
from mlcompopt.corpus.writer import files_of
from mlcompopt.errors import UserError
from mlcompopt.llvm import Toolchain, ToolError
from mlcompopt.llvm.bitcode import is_bitcode, producer_version
from mlcompopt.llvm.inliner import advised_compile
from mlcompopt.llvm.process import run_tool
from mlcompopt.pool import CallTimeoutError, CancellationManager, LocalWorkerPool, WorkerCrashError

_UNREADABLE = re.compile(r"Producer: |bitcode|Invalid (record|abbrev)|Malformed|can't skip to bit")


class Problem(enum.Enum):
    """Each value says what is wrong, and what to do about it."""

    MISSING = "missing files", "Extract the corpus again, or take them out of its description."
    CORRUPT = "corrupt files", "Extract the corpus again."
    TOO_NEW = "too new for this compiler", "Give --clang_path the clang that made the corpus."
    FAILS = "failed compiles", "Use the clang that made the corpus, or edit its flags with gin."
    LEVEL = "not optimised for size", "Build at -Oz or -Os, or extract with --opt_level=Oz."
    DUPLICATE = "duplicates", "They weigh twice in training; `mlcompopt split` keeps them together."
    SILENT = "no inlining decisions", "Such modules do no harm, but teach nothing."

    @property
    def is_fatal(self) -> bool:
        return self not in (Problem.LEVEL, Problem.DUPLICATE, Problem.SILENT)


@dataclass(frozen=True)
class Finding:
    problem: Problem
    module: str
    detail: str = ""


@dataclass(frozen=True)
class Inspection:
    """One module's findings. `decisions` counts the questions when every answer is no."""

    findings: tuple[Finding, ...]
    digest: str | None = None
    decisions: int = 0


@dataclass(frozen=True)
class Verdict:
    """`usable` counts the modules that compile and ask at least one question."""

    findings: Sequence[Finding]
    usable: int
    decisions: int


def check(
    corpus: Corpus,
    toolchain: Toolchain,
    *,
    workers: int,
    timeout: float,
    progress: Progress | None = None,
) -> Verdict:
    """Inspects every module. The findings come in the corpus's order."""
    inspections = {}
    for module, inspection in _inspect_all(corpus.modules, toolchain, workers, timeout):
        inspections[module.name] = inspection
        if progress:
            progress(len(inspections), len(corpus.modules))

    findings: list[Finding] = []
    first_with: dict[str, str] = {}
    for module in corpus.modules:
        inspection = inspections[module.name]
        findings += inspection.findings
        if inspection.digest:
            first = first_with.setdefault(inspection.digest, module.name)
            if first != module.name:
                findings.append(Finding(Problem.DUPLICATE, module.name, f"the same as {first}"))
    for name in corpus.ignored:
        why = "listed again" if name in inspections else "another module's ThinLTO index"
        findings.append(Finding(Problem.DUPLICATE, name, f"{why}, so ignored"))
    counts = [inspection.decisions for inspection in inspections.values()]
    return Verdict(findings, sum(map(bool, counts)), sum(counts))


def _inspect_all(
    modules: Sequence[Module], toolchain: Toolchain, workers: int, timeout: float
) -> Iterator[tuple[Module, Inspection]]:
    waiting = iter(modules)
    running: dict[Future[Inspection], Module] = {}
    factory = functools.partial(Inspector, toolchain)
    with LocalWorkerPool(factory, count=min(workers, len(modules)), timeout=timeout) as pool:
        while True:
            for module in itertools.islice(waiting, 4 * workers - len(running)):
                running[pool.submit(Inspector.inspect, module)] = module
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                module = running.pop(future)
                try:
                    inspection = future.result()
                except (CallTimeoutError, WorkerCrashError) as error:
                    inspection = Inspection((Finding(Problem.FAILS, module.name, str(error)),))
                yield module, inspection


class Inspector:
    """A pool's worker, because a clang on the inliner's channel must never outlive its host."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        version = re.search(r"clang version (\d+)", toolchain.version)
        self._major = int(version[1]) if version else None

    def inspect(self, module: Module) -> Inspection:
        def only(problem: Problem, detail: object) -> Inspection:
            return Inspection((Finding(problem, module.name, str(detail)),))

        for path in files_of(module):
            if not path.is_file():
                return only(Problem.MISSING, f"there is no file {path.name}")
        try:
            command, digest = module.command(), module.digest()
        except UserError as error:
            return only(Problem.CORRUPT, error)
        for path in filter(None, (module.bitcode, module.thinlto_index)):
            if not is_bitcode(path):
                return only(Problem.CORRUPT, f"{path.name} is not LLVM bitcode")

        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
            try:
                decisions = self._count_questions(module, command, Path(scratch))
                level = self._wrong_level(module, command, Path(scratch))
            except ToolError as error:
                producer = producer_version(module.bitcode)
                if producer and self._major and producer > self._major:
                    return only(Problem.TOO_NEW, f"written by LLVM {producer}")
                unreadable = _UNREADABLE.search(str(error).replace(str(module.bitcode), ""))
                return only(Problem.CORRUPT if unreadable else Problem.FAILS, error)
        findings = [Finding(Problem.LEVEL, module.name, level)] if level else []
        if not decisions:
            findings.append(Finding(Problem.SILENT, module.name))
        return Inspection(tuple(findings), digest, decisions)

    def _count_questions(self, module: Module, command: Command, folder: Path) -> int:
        asked = itertools.count()

        def refuse(_: bytes) -> bool:
            next(asked)
            return False

        start = self._toolchain.clang if command.is_cc1 else self._toolchain.driver
        argv = [*start, *command.argv(module.bitcode, module.thinlto_index, folder / "module.o")]
        advised_compile(argv, lambda _: refuse, folder, CancellationManager.current().popen)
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
