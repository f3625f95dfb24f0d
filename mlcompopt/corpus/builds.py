"""From a build as its owner names it to a corpus: the database, the link and the compiler."""

import contextlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.command import SIZE_LEVELS, FlagEdits
from mlcompopt.corpus.database import Entry, invocation_of, read_database
from mlcompopt.corpus.extract import Extraction, extract
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.link_command import LinkCommand
from mlcompopt.corpus.reader import Corpus
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain

_log = logging.getLogger(__name__)


def extract_build(
    database: Path,
    output_dir: Path,
    *,
    program: Path | None = None,
    link_command: str | None = None,
    link_directory: Path | None = None,
    opt_level: str | None = None,
    edits: FlagEdits | None = None,
    clang_path: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """A program is extracted with the build's own clang, unless `clang_path` names another."""
    level = None if opt_level is None else "-O" + opt_level.removeprefix("-").removeprefix("O")
    if level not in (None, *SIZE_LEVELS):
        raise UserError(f"--opt_level={opt_level} is no level for size. Give Oz or Os.")
    if link_directory and link_command is None:
        raise UserError("--link_directory goes with --link_command. Give both, or --program alone.")
    entries = read_database(database)
    folder = database if database.is_dir() else database.absolute().parent
    link = None
    if link_command is not None:
        link = LinkCommand.parse(link_command, link_directory or folder)
    elif program:
        link = LinkCommand.find(program, folder)
    toolchain = _first_working(clang_path, _clangs_of(entries) if link else [])
    _log.info("Compiler: %s", toolchain)
    return extract(
        entries,
        output_dir,
        toolchain,
        level=level,
        edits=edits,
        link=link,
        workers=workers,
        progress=progress,
    )


def toolchain_for(corpora: Sequence[Corpus], clang_path: str | None) -> Clang:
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
