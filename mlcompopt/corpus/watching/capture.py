"""The `Capture` that runs the user's build and watches it."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus.command import optimization_level
from mlcompopt.corpus.extract import RECORD, Extraction
from mlcompopt.corpus.freshness import record_sources
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.rebuild import Rebuilt
from mlcompopt.corpus.watching import building, steps
from mlcompopt.corpus.watching.graph import Graph
from mlcompopt.corpus.watching.selection import select
from mlcompopt.corpus.watching.steps import Commands, WatchedBuild, describe
from mlcompopt.corpus.watching.trying import FirstReplay
from mlcompopt.corpus.writer import claim_folder, remove_corpus
from mlcompopt.pool import usable_cpu_count
from mlcompopt.toolchains import linker_script
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.gcc.driver import names_in
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.memory import footprint
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.toolchains.tracing.recorder import Process

_STORE = "store"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WatchingCapture:
    """A `Capture`. It cleans and builds in the current folder, and leaves the tree built."""

    build_command: str
    clean_command: str | None
    program: Path

    def extract(
        self, output_dir: Path, workers: int | None = None, progress: Progress | None = None
    ) -> Extraction:
        folder = output_dir.absolute()
        commands = _as_before(building.commands_of(self.build_command, self.clean_command), folder)
        claim_folder(folder, RECORD)
        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as name:
            scratch = Path(name).resolve()
            graph, build = _watch(commands, os.path.realpath(self.program), scratch)
            if not (folder / RECORD).exists():
                raise UserError(f"The clean command deletes {folder}. Put that outside the tree.")
            _log.info("Compiler: %s", toolchain_of(build))
            FirstReplay(build, scratch / _STORE, scratch).run(
                workers or usable_cpu_count(), progress
            )
            remove_corpus(folder)
            (folder / steps.CONTENTS).mkdir()
            inputs = {each.path: each.digest for step in build.steps for each in step.inputs}
            digests = {each.digest for step in build.steps for each in step.inputs}
            digests.update(digest for step in build.steps for digest in step.outputs.values())
            for digest in filter(None, digests):
                shutil.move(scratch / _STORE / digest, folder / steps.CONTENTS / digest)
        record_sources(folder, (path for path in inputs if not graph.is_written(path)))
        build.save(folder)
        extraction = _summary(build, folder)
        write_json(folder / RECORD, {"version": 1, **asdict(extraction)})
        return extraction


def toolchain_of(build: WatchedBuild) -> Toolchain:
    if build.tool is not Tool.GCC:
        return find_toolchain("wheel" if "clang" in build.compiler[1:2] else build.compiler[0])
    callees = {
        name: tuple(
            sorted(n for n, each in build.callees.get(name, {}).items() if each.takes_answer)
        )
        for name in map(build.name_of, (*build.other_sources, *build.sources))
    }
    taken = names_in(step.argv for step in build.steps if step.tool is Tool.GCC)
    return Gcc(tuple(build.compiler), taken, callees)


def unrepeatable_step(build: WatchedBuild) -> str | None:
    """Watches the build again, and says which of its inputs are not what they were."""
    before = {(each.path, each.digest) for step in build.steps for each in step.inputs}
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as name:
        graph, again = _watch(build.commands, build.program, Path(name).resolve())
    for each in (each for step in again.steps for each in step.inputs if each.producer is None):
        if (each.path, each.digest) not in before:
            unit = graph.producer(each.path, each.digest)
            writer = describe(unit.process.argv) if unit else "it"
            return f"The build isn't repeatable: {writer} leaves another {each.path} each time."
    commands = {tuple(step.argv) for step in build.steps}
    odd = next((step for step in again.steps if tuple(step.argv) not in commands), None)
    return f"The build isn't repeatable: the command {odd} differs each time." if odd else None


def _as_before(commands: Commands, folder: Path) -> Commands:
    """A build that is watched again keeps its time and its products, so that a run can resume."""
    with contextlib.suppress(UserError):
        old = (build := steps.load(folder)) and build.commands
        if old and (old.build, old.directory) == (commands.build, commands.directory):
            epoch = os.environ.get(building.EPOCH) or old.environment.get(building.EPOCH, "0")
            environment = commands.environment | {building.EPOCH: epoch}
            return msgspec.structs.replace(commands, environment=environment, products=old.products)
    return commands


def _watch(commands: Commands, program: str, scratch: Path) -> tuple[Graph, WatchedBuild]:
    (store := scratch / _STORE).mkdir()
    building.clean(commands, scratch / "log")
    _log.info("Watching %s.", describe([*commands.build]))
    made: list[str] = []
    try:
        processes, relaxation = _build(commands, store, scratch / "log", made)
        build = select(graph := Graph(processes), commands, program, store)
    finally:
        for path in made:
            Path(path).unlink(missing_ok=True)
    build.relaxation = relaxation
    return graph, build


def _summary(build: WatchedBuild, folder: Path) -> Extraction:
    number, path = build.linked
    binary = (folder / steps.CONTENTS / build.steps[number].outputs[path]).read_bytes()
    size, usage = footprint(binary, build.layout, build.relaxation)
    overflow = {each.name: each.overflow for each in usage if each.overflow}
    program = Rebuilt(os.path.basename(build.program), build.kind, size, size, overflow, [])
    levels = Counter(optimization_level(s.argv) for s in build.steps for _ in s.sources)
    count = levels.total()
    return Extraction(
        build.compiler_version, count, dict(levels), {}, [], {}, program, build.obstacle
    )


def _build(
    commands: Commands, store: Path, log: Path, made: list[str]
) -> tuple[list[Process], Relaxation]:
    """If a link overflows, the build goes on with relaxed scripts, to show its later steps too.

    Adds to `made` what only such a build can make. That must not stay where it could be flashed.
    """
    processes: list[Process] = []
    relaxation, scripts = Relaxation(), dict[str, str]()
    for _ in range(linker_script.MAX_LINKS):
        copies = building.write_relaxed(scripts, relaxation, log.parent)
        clock = max((max(each.start, each.end) for each in processes), default=0)
        try:
            trace = building.watch(commands, store, copies, clock, log)
        except KeyboardInterrupt:
            if relaxation:
                building.clean(commands, log)
            raise
        graph = Graph(trace.processes)
        if relaxation:
            made += graph.made_from(scripts)
        first = len(processes)
        processes += (
            msgspec.structs.replace(p, parent=None if p.parent is None else p.parent + first)
            for p in trace.processes
        )
        for unit in (each for each in graph.units if each.links and each.process.status):
            scripts |= building.scripts_among(unit.inputs, store)
        output = log.read_text(errors="replace")
        if (wider := linker_script.widened(relaxation, output, scripts.values())) is None:
            break
        relaxation = wider
    if trace.status:
        raise UserError(
            f"The build failed in {building.failed_step(trace.processes)}. Make "
            f"{describe([*commands.build])} pass by itself first.{building.ending_of(log)}"
        )
    return processes, relaxation
