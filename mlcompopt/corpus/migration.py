"""Reads the programs that earlier releases stored as graphs of steps. It writes nothing."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES, file_digest, read_json
from mlcompopt.corpus import naming, steps
from mlcompopt.corpus.steps import LLD, REARCHIVE, BuildGraph, Commands, Input, Places, Step
from mlcompopt.corpus.watching.splitting import one_source_each
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.invocation import Tool

PROGRAM, LINK_INPUTS = "program.json", ".link"
_OUTPUT = "/.program"
_ADVICE = "Extract the program again."


@dataclass(frozen=True)
class Recipe:
    """Lld's arguments in `program.json`. They name inputs by paths that lead from one folder."""

    arguments: tuple[str, ...]
    kind: Kind
    slots: Mapping[str, tuple[str, int | None]]
    """For each module, the input that is its object, or the library and the member's number."""
    overflow: Mapping[str, int]


@dataclass(frozen=True)
class _ProgramFile:
    name: str
    clang: str
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class _FirstBuild:
    """What version 1 of `build.json` has in place of the modules' names."""

    version: int
    other_sources: Sequence[str] = ()


def graph_in(folder: Path, modules: Sequence[str]) -> BuildGraph | None:
    """That of the corpus in `folder`, whose description lists these modules, if it has one."""
    if os.path.lexists(folder / PROGRAM):
        return _of_program(folder, modules)
    if not os.path.lexists(path := folder / steps.FILE_NAME):
        return None
    graph = steps.load(folder)
    if not any(step.module for step in graph.steps):
        first = records.load(_FirstBuild, path, steps.FORMAT_VERSION, steps.ADVICE, MAX_TEXT_BYTES)
        one_source_each(graph)
        naming.name_modules([graph], [(source, "") for source in first.other_sources])
    return graph


def link_digest(folder: Path) -> str:
    """What a checkpoint knows the link in `program.json` by. Empty if there is none."""
    if not os.path.lexists(folder / PROGRAM):
        return ""
    recipe, program = _read(folder)
    state = hashlib.sha256(ascii(recipe).encode())
    for name in program.inputs:
        state.update(file_digest(folder / LINK_INPUTS / name))
    return state.hexdigest()


def _read(folder: Path) -> tuple[Recipe, _ProgramFile]:
    stored = read_json(path := folder / PROGRAM)
    records.version_of(stored, 1, path, _ADVICE)
    recipe = records.parse(Recipe, stored, path, _ADVICE)
    program = records.parse(_ProgramFile, stored, path, _ADVICE)
    if strays := {name for name, _ in recipe.slots.values()} - {*program.inputs}:
        raise UserError(
            f'{path} is damaged: "slots" has {min(strays)!r}, and "inputs" lacks it. {_ADVICE}'
        )
    for name in program.inputs:
        if posixpath.normpath(name).startswith(("/", "../")) or "\0" in name:
            raise UserError(f"{path}: the input {name[:80]!r} leads outside the corpus. {_ADVICE}")
    return recipe, program


def _of_program(folder: Path, modules: Sequence[str]) -> BuildGraph:
    """A step for each module, one for each library that holds some, and the link."""
    recipe, program = _read(folder)
    if strays := {*modules} - recipe.slots.keys():
        raise UserError(
            f"{folder} lists {min(strays)!r}, which is not in the program's link. Extract the "
            f"program again, or delete {PROGRAM} to use the modules without it."
        )
    inputs = {name: Input(f"/{name}", f"{LINK_INPUTS}/{name}") for name in program.inputs}
    members: defaultdict[str, dict[int, Input]] = defaultdict(dict)
    found: list[Step] = []
    for module in modules:
        name, member = recipe.slots[module]
        if member is None:
            inputs[name] = output = Input(f"/{name}", inputs[name].digest, len(found))
        else:
            members[name][member] = output = Input(f"/{name}.{member}.o", "", len(found))
        step = Step([steps.CLANG], "/", {}, [], {output.path: output.digest}, tool=Tool.CLANG)
        step.sources, step.module, step.is_split = [f"/{module}"], module, True
        found.append(step)
    for name, own in members.items():
        argv = [REARCHIVE, f"/{name}", *(f"{number}={each.path}" for number, each in own.items())]
        library = inputs[name]
        inputs[name] = Input(library.path, library.digest, len(found))
        found.append(Step(argv, "/", {}, [library, *own.values()], {library.path: library.digest}))
    argv = [LLD, "--error-limit=0", "--strip-debug", *recipe.arguments, "-o", f".{_OUTPUT}"]
    found.append(
        Step(argv, "/", {}, [*inputs.values()], {_OUTPUT: ""}, tool=Tool.LINKER, links=True)
    )
    linked = len(found) - 1, _OUTPUT
    about = Places(), recipe.kind, [program.clang], "", "", ""
    commands, path = Commands((), (), "/", {}), f"/{program.name}"
    return BuildGraph(commands, path, found, linked, linked, *about, links=[program.name])
