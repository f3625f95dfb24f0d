"""Writes corpora. The description comes last, so a folder that has one is complete."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import PRIVATE, write_json
from mlcompopt.corpus import freshness, migration, steps
from mlcompopt.corpus.description import DESCRIPTION
from mlcompopt.corpus.modules import Module, Storage
from mlcompopt.corpus.reader import PROGRAMS, Corpus, open_programs

_INDEXES = (DESCRIPTION, steps.FILE_NAME, PROGRAMS)


def claim_folder(folder: Path, record: str) -> None:
    """Makes sure that `folder` is ours to write: new, empty, or marked with the file `record`."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a new or empty folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / record).exists():
        if any(not name.startswith(f".{record}.") for name in os.listdir(folder)):
            raise UserError(f"{folder} holds other files. Give a new or empty folder.")
        write_json(folder / record, {"version": 1})


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder in which to write the corpus that is to replace the one in `folder`."""
    shutil.rmtree(stage := folder / ".extracting", ignore_errors=True)
    stage.mkdir(0o700)
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def remove_corpus(folder: Path) -> None:
    """Removes the files that an earlier corpus in `folder` lists, and no others."""
    try:
        corpora = open_programs(folder)
    except UserError:
        corpora = []
    for place in {folder, *(corpus.path for corpus in corpora)}:
        for name in (*_INDEXES, migration.PROGRAM, freshness.FILE_NAME):
            (place / name).unlink(missing_ok=True)
        for name in (migration.LINK_INPUTS, steps.CONTENTS):
            shutil.rmtree(place / name, ignore_errors=True)
    for path in (path for corpus in corpora for module in corpus.modules for path in module.files):
        path.unlink(missing_ok=True)


def replace_corpus(folder: Path, successor: Path) -> None:
    """Moves the whole corpus `successor`, on the same file system, in place of any in `folder`."""
    remove_corpus(folder)
    files = [path for path in successor.rglob("*") if path.is_file()]
    # A program's description alone would open as modules without a link.
    for path in sorted(
        files, key=lambda path: (path.name in _INDEXES, path.name != steps.FILE_NAME)
    ):
        target = folder / path.relative_to(successor)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def write_description(storage: Storage, names: Iterable[str]) -> None:
    # No keys of our own: mlgo-utils combines only corpora whose other keys are equal.
    description: dict[str, object] = {"has_thinlto": storage.has_thinlto, "modules": list(names)}
    if storage.override is not None:
        description = {"global_command_override": storage.override, **description}
    write_json(storage.path / DESCRIPTION, description)


def write_subset(corpus: Corpus, modules: Sequence[Module], folder: Path) -> None:
    """Makes a corpus of some modules of another. It takes no space where hard links work."""
    remove_corpus(folder)
    source = corpus.storage
    folder.mkdir(parents=True, exist_ok=True)
    contents = [path for module in modules for path in module.files]
    recorded = [msgspec.structs.replace(m.recorded, survey="") for m in modules if m.recorded]
    # Bitcode says all that a clang needs. A source needs its step, and so does the compiler's name.
    has_steps = corpus.graph is not None and bool(corpus.graph.banner)
    for step in recorded if has_steps else ():
        digests = [*(each.digest for each in step.inputs), *step.outputs.values()]
        contents += map(source.file, filter(None, digests))
    contents += filter(Path.exists, [source.path / freshness.FILE_NAME])
    for path in contents:
        copy = folder / path.relative_to(source.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(path, copy)
    if corpus.graph and has_steps:
        unlinked = {"steps": recorded, "image": None, "linked": None, "obstacle": ""}
        msgspec.structs.replace(corpus.graph, **unlinked).save(folder)
    if names := [module.name for module in modules if module.bitcode]:
        write_description(Storage(folder, source.has_thinlto, source.override), names)


def link_or_copy(old: Path, new: Path) -> None:
    """The copy has the original's mode."""
    new.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        return os.link(old.resolve() if old.is_symlink() else old, new)
    new.touch(PRIVATE)
    shutil.copy(old, new)
