"""The `Capture` that runs the user's build and watches it."""

import contextlib
import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import locked_tree, scratch_folder
from mlcompopt.corpus import open_programs
from mlcompopt.corpus.extract import RECORD, Extraction
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.steps import BuildGraph, Commands, describe
from mlcompopt.corpus.watching import building
from mlcompopt.corpus.watching.graph import Graph
from mlcompopt.corpus.watching.storing import programs_in, store_programs
from mlcompopt.corpus.writer import claim_folder
from mlcompopt.toolchains import relaxation
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.tracing.journal import guarded
from mlcompopt.tracing.recorder import Order, Trace

_MAX_BUILDS = 10
_BUILT = (b"\x7fELF", b"!<ar", b"!<th", b"BC\xc0\xde")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WatchingCapture:
    """A `Capture`. It leaves the current folder as the user's own clean and build do."""

    build_command: str
    clean_command: str | None
    programs: Sequence[Path]

    def extract(
        self, output_dir: Path, workers: int | None = None, progress: Progress | None = None
    ) -> Extraction:
        folder = output_dir.absolute()
        commands = _as_before(building.commands_of(self.build_command, self.clean_command), folder)
        claim_folder(folder, RECORD)
        with scratch_folder() as scratch, locked_tree(commands.directory, _log.info) as locks:
            graphs = _watch(commands, [*map(os.path.realpath, self.programs)], scratch, locks)
            if not (folder / RECORD).exists():
                raise UserError(f"The clean command deletes {folder}. Put that outside the tree.")
            extraction = store_programs(graphs, scratch / "store", folder, workers, progress)
        if graphs[0].policies:  # The lock is released, since the build may be a `run` itself.
            _build_as_it_is(commands)
        return extraction


def _build_as_it_is(commands: Commands) -> None:
    _log.info("Building again with the policy that the build has, to leave the tree as that does.")
    for words in filter(None, (commands.clean, commands.build)):
        argv = building.with_secrets(words)
        subprocess.run(argv, cwd=commands.directory, stdin=subprocess.DEVNULL, capture_output=True)


def unrepeatable_step(build: BuildGraph) -> str | None:
    """Watches the build again, and says which of its inputs are not what they were."""
    before = {(each.path, each.digest) for step in build.steps for each in step.inputs}
    with scratch_folder() as scratch, locked_tree(build.commands.directory, _log.info) as locks:
        (again,) = _watch(build.commands, [build.program], scratch, locks)
    for each in (each for step in again.steps for each in step.inputs if each.producer is None):
        if (each.path, each.digest) not in before:
            return f"The build isn't repeatable: it leaves another {each.path} each time."
    commands = {tuple(step.argv) for step in build.steps}
    odd = next((step for step in again.steps if tuple(step.argv) not in commands), None)
    return f"The build isn't repeatable: the command {odd} differs each time." if odd else None


def _as_before(commands: Commands, folder: Path) -> Commands:
    """A build that is watched again keeps its time, so that a run can resume."""
    with contextlib.suppress(UserError):
        old = (graph := open_programs(folder)[0].graph) and graph.commands
        if old and old.directory == commands.directory and building.EPOCH not in os.environ:
            epoch = {building.EPOCH: old.environment.get(building.EPOCH, "0")}
            return msgspec.structs.replace(commands, environment=commands.environment | epoch)
    return commands


def _watch(
    commands: Commands, programs: Sequence[str], scratch: Path, locks: Sequence[int]
) -> list[BuildGraph]:
    """The user's own build comes first. If that doesn't show all steps, it is run again.

    It is then made to compile what was up to date, and to link an image that is too large. Those
    runs aren't the user's own, so all that they do to the tree is undone.
    """
    (store := scratch / "store").mkdir()
    log, argv = scratch / "log", building.with_secrets(commands.build)
    if commands.clean:
        order = Order(building.with_secrets(commands.clean), "")
        building.check_cleaned(commands, building.watch(commands, order, log).status, log)
    _log.info("Watching %s.", describe(argv))
    trace = building.watch(commands, Order(argv, str(store)), log)
    processes, policies = trace.processes, trace.policies
    room, scripts, tried = Relaxation(), dict[str, str](), set[str]()
    with guarded(str(scratch.parent), locks) as (journal, guardian):
        # These look as if they had been made under the build's own policy.
        for path in (p for each in processes if policies and each.tool for p in each.outputs):
            journal.backdate_at_the_end(path)
        for _ in range(_MAX_BUILDS):
            graph = Graph(processes)
            links = [unit for unit in graph.units if unit.links]
            for unit in (each for each in links if room or each.process.status):
                inputs = {path: store / digest for path, digest in unit.inputs.items() if digest}
                scripts |= building.scripts_among(inputs)
            said = log.read_text(errors="surrogateescape")
            is_failed = any(unit.process.status for unit in links)
            wider = relaxation.widened(room, said, scripts.values()) if is_failed else None
            stale = {*_unbuilt(graph, programs, commands.directory, store)} - tried
            if not (wider or (stale and not _fails_early(trace, graph, programs))):
                break
            tried |= stale
            relinked = (path for unit in links for path in unit.outputs) if wider and room else ()
            for path in (*stale, *relinked):
                journal.backdate(path)
            room, clock = wider or room, building.clock_of(processes)
            copies = building.write_relaxed(scripts, room, scratch)
            order = Order(argv, str(store), clock, room.flags, copies, journal.folder)
            trace = building.watch(commands, order, log, [guardian])
            processes, policies = (
                building.appended(processes, trace.processes),
                policies + trace.policies,
            )
        graph = Graph(processes)
        if _fails_early(trace, graph, programs):
            raise UserError(
                f"The build failed in {describe(building.failed_step(trace.processes).argv)}. "
                f"Make {describe(argv)} pass "
                f"by itself first.{building.ending_of(log)}"
            )
        graphs = programs_in(graph, commands, programs, store)
    for each in graphs:
        each.policies = [*dict.fromkeys(policies)]
        each.late_failure = (
            describe(building.failed_step(trace.processes).argv) if trace.status else ""
        )
    for path in sorted(_unbuilt(graph, programs, commands.directory, store)):
        if os.path.isfile(f"{os.path.splitext(path)[0]}.c"):
            _log.warning("The build didn't compile %s. Have --clean_command delete it.", path)
    return graphs


def _fails_early(trace: Trace, graph: Graph, programs: Sequence[str]) -> bool:
    """A failure once the programs are made is let pass. Many builds check their size like that."""
    if not trace.status:
        return False
    makers = [graph.last_writer(path) for path in programs]
    is_of_a_tool = any(each.tool and each.status for each in trace.processes)
    return is_of_a_tool or not all(
        m and m.process.end < building.failed_step(trace.processes).end for m in makers
    )


def _unbuilt(graph: Graph, programs: Sequence[str], tree: str, store: Path) -> Iterator[str]:
    """The programs, objects and libraries in the tree that the build took as they were."""
    for program in programs:
        if (last := graph.last_writer(program)) is None:
            if os.path.isfile(program) and not graph.is_written(program):
                yield program
            continue
        within = os.path.join(tree, ""), os.path.join(os.path.dirname(program), "")
        for unit in graph.ancestors(last):
            run = {path for member in unit.members for path in member.executed}
            for path, digest in unit.inputs.items():
                is_old = digest and path.startswith(within) and not graph.is_written(path)
                if is_old and path not in run and ".so" not in os.path.basename(path):
                    with (store / digest).open("rb") as file:
                        if file.read(4) in _BUILT:
                            yield path
