"""Writes corpora. The description comes last, so a folder that has one is complete."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus import freshness, program
from mlcompopt.corpus.reader import DESCRIPTION, Layout, Module, open_corpus
from mlcompopt.corpus.watching import steps


def claim_folder(folder: Path, record: str) -> None:
    """Makes sure that `folder` is ours to write: new, empty, or marked with the file `record`."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a new or empty folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / record).exists():
        if any(not name.startswith(f".{record}.") for name in os.listdir(folder)):
            raise UserError(f"{folder} holds other files. Give a new or empty folder.")
        write_json(folder / record, {"version": 1})


def remove_corpus(folder: Path) -> None:
    """Removes the files that an earlier corpus in `folder` lists, and no others."""
    try:
        modules = open_corpus(folder).modules
    except UserError:
        modules = ()
    for name in (DESCRIPTION, steps.FILE_NAME, program.FILE_NAME, freshness.FILE_NAME):
        (folder / name).unlink(missing_ok=True)
    for name in (program.INPUTS, steps.CONTENTS):
        shutil.rmtree(folder / name, ignore_errors=True)
    for module in modules:
        for path in files_of(module):
            path.unlink(missing_ok=True)


def replace_corpus(folder: Path, successor: Path) -> None:
    """Moves the whole corpus `successor`, on the same file system, in place of any in `folder`."""
    remove_corpus(folder)
    files = [path for path in successor.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path == successor / DESCRIPTION):
        target = folder / path.relative_to(successor)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def files_of(module: Module) -> list[Path]:
    return [path for path in (module.bitcode, module.thinlto_index, module.command_file) if path]


def write_description(layout: Layout, names: Iterable[str]) -> None:
    # No keys of our own: mlgo-utils combines only corpora whose other keys are equal.
    description: dict[str, object] = {"has_thinlto": layout.has_thinlto, "modules": list(names)}
    if layout.override is not None:
        description = {"global_command_override": layout.override, **description}
    write_json(layout.path / DESCRIPTION, description)


def write_subset(modules: Sequence[Module], folder: Path) -> None:
    """Makes a corpus of some modules of another. It takes no space where hard links work."""
    remove_corpus(folder)
    source = modules[0].layout
    layout = Layout(folder, source.has_thinlto, source.override)
    for module in modules:
        copy = Module(module.name, layout)
        copy.bitcode.parent.mkdir(parents=True, exist_ok=True)
        for old, new in zip(files_of(module), files_of(copy), strict=True):
            _link_or_copy(old, new)
    if (sources := source.path / freshness.FILE_NAME).exists():
        _link_or_copy(sources, folder / sources.name)
    write_description(layout, (module.name for module in modules))


def _link_or_copy(old: Path, new: Path) -> None:
    new.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        return os.link(old.resolve() if old.is_symlink() else old, new)
    shutil.copyfile(old, new)
