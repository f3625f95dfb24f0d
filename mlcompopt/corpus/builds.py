"""From a build as its owner names it to a corpus."""

import dataclasses
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.command import SIZE_LEVELS, FlagEdits
from mlcompopt.corpus.database import Entry, Invocation, invocation_of, read_database
from mlcompopt.corpus.extract import RECORD, Extraction, Rebuilt, extract
from mlcompopt.corpus.frontend import FrontEnd
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.link_command import given_link, link_of, output_of
from mlcompopt.corpus.modules import NO_EDITS
from mlcompopt.corpus.steps import Commands
from mlcompopt.corpus.watching.listed import Selection, watch_listed
from mlcompopt.corpus.watching.storing import programs_in, store_programs
from mlcompopt.corpus.writer import claim_folder
from mlcompopt.pool import usable_cpu_count
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.elf import program_size
from mlcompopt.toolchains.invocation import Tool, program_of, tool_of
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.llvm.wheel import with_wheel
from mlcompopt.toolchains.process import ToolError, spawn
from mlcompopt.tracing.commands import Listed

_log = logging.getLogger(__name__)


class Capture(Protocol):
    """Knows which steps make a program, and from what."""

    def extract(
        self, output_dir: Path, workers: int | None = None, progress: Progress | None = None
    ) -> Extraction:
        """Writes them as a corpus, with so many compiles at a time."""
        ...


@dataclass(frozen=True)
class DatabaseCapture:
    """A `Capture` of a compile_commands.json, and of the links of `programs` or `link_command`."""

    database: Path
    programs: Sequence[Path] = ()
    link_command: str | None = None
    link_directory: Path | None = None
    opt_level: str | None = None
    edits: FlagEdits = NO_EDITS
    clang_path: str | None = None
    """By default, a program is extracted with the build's own compiler."""

    def extract(
        self, output_dir: Path, workers: int | None = None, progress: Progress | None = None
    ) -> Extraction:
        level = self._level()
        if self.link_directory and self.link_command is None:
            raise UserError(
                "--link_directory goes with --link_command. Give both, or --program alone."
            )
        entries = read_database(self.database)
        folder = self.database if self.database.is_dir() else self.database.absolute().parent
        if self.link_command is not None:
            links = [given_link(self.link_command, self.link_directory or folder)]
        elif not (links := [link_of(program, folder) for program in self.programs]):
            toolchain = find_toolchain(self.clang_path)
            _log.info("Compiler: %s", toolchain)
            _warn_of_gcc(entries)
            options = {"level": level, "edits": self.edits, "workers": workers}
            return extract(entries, output_dir, toolchain, **options, progress=progress)  # type: ignore[arg-type]
        return self._extract_programs(entries, links, output_dir.absolute(), workers, progress)

    def _extract_programs(
        self,
        entries: Sequence[Entry],
        links: Sequence[Listed],
        folder: Path,
        workers: int | None,
        progress: Progress | None,
    ) -> Extraction:
        claim_folder(folder, RECORD)
        clang = None if self.clang_path is None else find_toolchain(self.clang_path)
        listed = {each.output: (entry, each) for entry, each in self._compiles(entries, clang)}
        links = [_with_clang(each, clang) for each in links]
        selection = Selection([each for _, each in listed.values()], links)
        if not selection.compiles:
            raise UserError(
                f"No entry of the compilation database makes an object of {links[0].output}. Give "
                "the database of the same build, and build the program first."
            )
        translated, dropped, renamed = {}, Counter[str](), dict[str, str]()
        front_end = clang and FrontEnd(clang, self._level(), self.edits)
        for number, each in enumerate(selection.compiles):
            if front_end and tool_of(each.argv) is not Tool.CLANG:
                entry = listed[each.output][0]
                argv, changes = front_end.translated(entry, each.output, spawn)
                selection.compiles[number] = Listed((*argv,), each.directory, each.output, {}, True)
                translated[each.output] = front_end, entry
                dropped.update({*changes.dropped_flags})
                renamed.update(changes.translated_flags)
        _warn_of_gcc([entry for _, entry in translated.values()])
        newest = max(os.stat(listed[each.output][0].file).st_mtime for each in selection.compiles)
        epoch = os.environ.get("SOURCE_DATE_EPOCH") or str(int(min(newest, time.time())))
        environment = {"SOURCE_DATE_EPOCH": epoch, "PATH": os.pathsep.join(os.get_exec_path())}
        commands = Commands((), (), links[0].directory, environment)
        with scratch_folder() as scratch:
            (store := scratch / "store").mkdir()
            graph = watch_listed(selection, commands, scratch, store, workers or usable_cpu_count())
            graphs = programs_in(graph, commands, [each.output for each in links], store)
            result = store_programs(graphs, store, folder, workers, progress, translated)
        causes = (
            ["yours was compiled by GCC, and this one by clang without LTO"] if translated else []
        )
        programs = [
            _beside_own(each, graph.program, newest, causes)
            for each, graph in zip(result.programs, graphs, strict=True)
        ]
        flags = {"dropped_flags": dict(dropped), "translated_flags": renamed}
        return dataclasses.replace(result, programs=programs, **flags)  # type: ignore[arg-type]

    def _compiles(
        self, entries: Sequence[Entry], clang: Clang | None
    ) -> Iterator[tuple[Entry, Listed]]:
        """The entries that compile C or C++. The objects of all others are taken as they are."""
        level = self._level()
        for entry, found in _invocations(entries):
            argv = self.edits.applied_to(with_wheel([found.compiler, *found.flags]))
            if invocation.read(argv, found.directory).sources and os.path.isfile(entry.file):
                output = output_of(found, f"{Path(entry.file).stem}.o")
                words, environment = (*argv, *filter(None, [level])), dict(found.environment)
                yield (
                    entry,
                    _with_clang(Listed(words, found.directory, output, environment, True), clang),
                )

    def _level(self) -> str | None:
        if self.opt_level is None:
            return None
        if (level := "-O" + self.opt_level.removeprefix("-").removeprefix("O")) not in SIZE_LEVELS:
            raise UserError(f"--opt_level={self.opt_level} is no level for size. Give Oz or Os.")
        return level


def _invocations(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Invocation]]:
    for entry in entries:
        try:
            yield entry, invocation_of(entry)
        except UserError as error:
            _log.debug("Passing over %s: %s", entry.file, error)


def _warn_of_gcc(entries: Sequence[Entry]) -> None:
    if any(tool_of([found.compiler]) is Tool.GCC for _, found in _invocations(entries[:20])):
        _log.warning(
            "This build uses GCC, and its modules are compiled by clang here. GCC can't use a "
            "policy that is trained on them. For one that it can, give --program and no "
            "--clang_path."
        )


def _with_clang(command: Listed, clang: Clang | None) -> Listed:
    """Puts the clang that the user has named in place of the build's."""
    if clang is None or tool_of(command.argv) is not Tool.CLANG:
        return command
    mode = ["--driver-mode=g++"] if "++" in os.path.basename(command.argv[0]) else []
    argv = (*clang.driver, *mode, *command.argv[len(program_of(command.argv)) :])
    return Listed(argv, command.directory, command.output, command.environment, command.compiles)


def _beside_own(rebuilt: Rebuilt, path: str, newest_source: float, causes: list[str]) -> Rebuilt:
    """Adds the size of the user's own binary, and why that may differ."""
    try:
        own, is_stale = (
            program_size(Path(path).read_bytes()),
            os.stat(path).st_mtime < newest_source,
        )
    except (OSError, ToolError):
        return dataclasses.replace(rebuilt, own_size=None)
    differences = [*causes, "a source has changed since yours was built"] if is_stale else causes
    own += rebuilt.size - (rebuilt.own_size or 0)  # Its padding counts alike.
    return dataclasses.replace(rebuilt, own_size=own, differences=differences)
