"""From a build as its owner names it to a corpus: the database, the link and the compiler."""

import contextlib
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.command import SIZE_LEVELS, FlagEdits
from mlcompopt.corpus.database import Entry, invocation_of, read_database
from mlcompopt.corpus.extract import Extraction, extract
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.link_command import LinkCommand
from mlcompopt.corpus.reader import Corpus
from mlcompopt.corpus.watching.capture import toolchain_of
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.protocols import Toolchain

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
    """A `Capture` of a compile_commands.json, and of the link of `program` or `link_command`."""

    database: Path
    program: Path | None = None
    link_command: str | None = None
    link_directory: Path | None = None
    opt_level: str | None = None
    edits: FlagEdits | None = None
    clang_path: str | None = None
    """By default, a program is extracted with the build's own clang."""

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
        link = None
        if self.link_command is not None:
            link = LinkCommand.parse(self.link_command, self.link_directory or folder)
        elif self.program:
            link = LinkCommand.find(self.program, folder)
        toolchain = _first_working(self.clang_path, _clangs_of(entries) if link else [])
        _log.info("Compiler: %s", toolchain)
        return extract(
            entries,
            output_dir,
            toolchain,
            level=level,
            edits=self.edits,
            link=link,
            workers=workers,
            progress=progress,
        )

    def _level(self) -> str | None:
        if self.opt_level is None:
            return None
        if (level := "-O" + self.opt_level.removeprefix("-").removeprefix("O")) not in SIZE_LEVELS:
            raise UserError(f"--opt_level={self.opt_level} is no level for size. Give Oz or Os.")
        return level


def toolchain_for(corpora: Sequence[Corpus], clang_path: str | None) -> Toolchain:
    """A watched build's own compiler, or else `clang_for` them."""
    if not (watched := [corpus for corpus in corpora if corpus.watched]):
        return clang_for(corpora, clang_path)
    if corpora[1:] or clang_path:
        raise UserError(
            f"{watched[0].path} is a watched build, which has its own compiler. Give it alone, "
            "and without --clang_path."
        )
    assert watched[0].watched is not None
    return toolchain_of(watched[0].watched)


def clang_for(corpora: Sequence[Corpus], clang_path: str | None) -> Clang:
    """The clang at `clang_path`, else the one that a program was extracted with, else the usual."""
    return _first_working(clang_path, [c.program.clang for c in corpora if c.program][:1])


def _first_working(clang_path: str | None, preferred: Sequence[str]) -> Clang:
    for request in preferred if clang_path is None else ():
        with contextlib.suppress(UserError):
            return find_toolchain(request)
    return find_toolchain(clang_path)


def _clangs_of(entries: Sequence[Entry]) -> list[str]:
    for entry in entries:
        with contextlib.suppress(UserError):
            compiler = invocation_of(entry).compiler
            if compiler in ("wheel", "wheel++"):
                return ["wheel"]
            if (found := shutil.which(compiler)) and "clang" in os.path.realpath(found):
                return [compiler.replace("clang++", "clang"), compiler]
    return []
