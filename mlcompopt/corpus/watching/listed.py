"""Watches compiles and links that are listed somewhere, without writing to the user's tree.

A compilation database lists them, and so does `run` once it has followed a build. The list lacks
the commands that make static libraries, so those are made again from their members.
"""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES, PRIVATE, file_digest
from mlcompopt.corpus.steps import Commands, describe
from mlcompopt.corpus.watching import building
from mlcompopt.corpus.watching.graph import Graph
from mlcompopt.toolchains import invocation, relaxation
from mlcompopt.toolchains.archive import EMPTY, is_archive, read_archive
from mlcompopt.toolchains.driver import planned_jobs
from mlcompopt.toolchains.gcc.driver import ask
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.llvm.wheel import wheel_linker
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.tracing.commands import Listed
from mlcompopt.tracing.recorder import Order, Process, Trace


class Selection:
    """Those of the commands that lead to the links, which come last, in an order that works."""

    def __init__(self, commands: Sequence[Listed], links: Sequence[Listed]) -> None:
        self._makers: defaultdict[str, list[Listed]] = defaultdict(list)
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for each in commands:
            self._makers[each.output].append(each)
            self._by_name[os.path.basename(each.output)].append(each.output)
        self.compiles: list[Listed] = []
        self.rest: list[Listed] = []
        self.members: dict[str, bytes] = {}
        """What the commands for the libraries need besides: an empty one, and others' members."""
        self._seen: set[str] = set()
        self._archiver: Sequence[str] = ()
        for link in links:
            self._archiver = _archiver(link, commands)
            self._add(link)

    def _add(self, command: Listed) -> None:
        if command.compiles:
            self.compiles.append(command)
            return
        for path in map(os.path.realpath, _inputs_of(command)):
            self._need(path)
        self.rest.append(command)

    def _need(self, path: str) -> None:
        if path not in self._seen:
            self._seen.add(path)
            for command in self._makers.get(path, ()):
                self._add(command)
            if path not in self._makers and os.path.isfile(path) and is_archive(Path(path)):
                self._rearchive(path)

    def _rearchive(self, library: str) -> None:
        """A member goes by its name and its content."""
        paths, others = [], {library: EMPTY}
        for number, member in enumerate(read_archive(Path(library))):
            name = os.path.basename(member.name)
            made = [*dict.fromkeys(self._by_name.get(name, ()))]
            digest = hashlib.sha256(member.content).digest() if made else b""
            same = [path for path in made if os.path.isfile(path) and file_digest(path) == digest]
            # Make deletes an object that it took for a step on the way.
            same = same or [path for path in made if len(made) == 1 and not os.path.exists(path)]
            paths.append(same[0] if same else f"{library}.members/{number}/{name}")
            others |= {} if same else {paths[-1]: member.content}
        if len(others) <= len(paths):
            for path in (each for each in paths if each not in others):
                self._need(path)
            self.members |= others
            argv = (*self._archiver, library, *paths)
            self.rest.append(Listed(argv, os.path.dirname(library), library))


def watch_listed(
    selection: Selection, commands: Commands, scratch: Path, store: Path, workers: int
) -> Graph:
    """A compile that `store` remembers, and whose inputs are unchanged, isn't run again."""
    overlay = str(scratch / "overlay")
    for path, content in selection.members.items():
        _write(Path(overlay + path), content)

    def watch(name: str, listed: Sequence[Listed], order: Order) -> tuple[Trace, Path]:
        (script := scratch / f"{name}.sh").write_bytes(os.fsencode(" &&\n".join(map(str, listed))))
        order.argv, order.store, order.overlay = ["/bin/sh", str(script)], str(store), overlay
        log = scratch / f"{name}.log"
        return building.watch(commands, order, log), log

    def compile_some(number: int) -> list[Process]:
        trace, log = watch(
            f"compiles-{number}", due[number::workers], Order([], "", only_compiles=True)
        )
        _require_success(trace, log)
        return trace.processes

    processes, due = [], []
    for each in selection.compiles:
        if remembered := _remembered(each, store, overlay):
            processes.append(remembered)
        else:
            due.append(each)
    with ThreadPoolExecutor(workers) as threads:
        for found in threads.map(compile_some, range(min(workers, len(due)))):
            processes = building.appended(processes, found)
            _remember(found, due, store)
    room, scripts, clock = Relaxation(), dict[str, str](), building.clock_of(processes)
    for _ in range(relaxation.MAX_LINKS):
        copies = building.write_relaxed(scripts, room, scratch)
        trace, log = watch("rest", selection.rest, Order([], "", clock, room.flags, copies))
        for unit in (each for each in Graph(trace.processes).units if each.links):
            inputs = {path: store / digest for path, digest in unit.inputs.items() if digest}
            scripts |= building.scripts_among(inputs)
        said = log.read_text(errors="surrogateescape")
        wider = relaxation.widened(room, said, scripts.values()) if room or trace.status else None
        if wider is None:
            break
        room = wider
        for path, content in selection.members.items():
            _write(Path(overlay + path), content)
    _require_success(trace, log)
    return Graph(building.appended(processes, trace.processes))


def forget_all_but(selection: Selection, graph: Graph, store: Path) -> None:
    """Keeps a store that outlives its build from growing."""
    processes = [process for unit in graph.units for process in unit.members]
    kept = {_memo(command, store).name for command in selection.compiles}
    kept.update(digest for each in processes for digest, _ in each.reads.values())
    kept.update(digest for each in processes for digest in each.outputs.values())
    for path in store.iterdir():
        if path.name not in kept:
            path.unlink()


def _require_success(trace: Trace, log: Path) -> None:
    if trace.status:
        step = describe(building.failed_step(trace.processes).argv)
        raise UserError(
            f"The build can't be replayed: {step} fails. Build the program first, and check that "
            f"command and its folder.{building.ending_of(log)}"
        )


def _inputs_of(command: Listed) -> Iterator[str]:
    jobs: Sequence[Sequence[str]] = [command.argv]
    if invocation.tool_of(command.argv):
        with contextlib.suppress(UserError):  # The link itself will say what is wrong.
            jobs = planned_jobs(command.argv, command.directory, command.environment)[-1:] or jobs
    words = invocation.expanded(jobs[0], command.directory)
    return invocation.link_inputs(words, command.directory)


def _archiver(link: Listed, commands: Sequence[Listed]) -> Sequence[str]:
    """The start of a command that adds members to a library, and indexes them if the link needs."""
    compiler = next((each.argv for each in commands if each.compiles), link.argv)
    if invocation.tool_of(compiler) is not Tool.GCC:
        has_lto = invocation.read(compiler, link.directory).kind.has_lto
        return wheel_linker()[0], "ar", "qcS" if has_lto and "lld" in str(link) else "qcs"
    plugin = ask(compiler[0], "-print-file-name=liblto_plugin.so").strip()
    reading = ("--plugin", plugin) if os.path.isfile(plugin) else ()
    return ask(compiler[0], "-print-prog-name=ar").strip(), "qcsD", *reading


def _memo(command: Listed, store: Path) -> Path:
    return store / f"{hashlib.sha256(ascii(command).encode()).hexdigest()[:32]}.json"


def _remember(processes: Sequence[Process], commands: Sequence[Listed], store: Path) -> None:
    by_output: Mapping[str, Listed] = {each.output: each for each in commands}
    for process in (each for each in processes if each.tool):
        for path in process.outputs.keys() & by_output.keys():
            alone = msgspec.structs.replace(process, parent=None, environment={})
            records.save(alone, _memo(by_output[path], store), 1, PRIVATE)


def _remembered(command: Listed, store: Path, overlay: str) -> Process | None:
    with contextlib.suppress(UserError, OSError):
        process = records.load(Process, _memo(command, store), 1, "", MAX_TEXT_BYTES)
        reads = process.reads.items()
        if all(file_digest(p).hex()[:32] == d and (store / d).exists() for p, (d, _) in reads):
            for path, digest in process.outputs.items():
                _write(Path(overlay + path), (store / digest).read_bytes())
            return msgspec.structs.replace(process, environment=command.environment)
    return None


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
