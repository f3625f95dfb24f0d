"""Builds a program from its new corpus, and compares the result with the user's own binary."""

import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.database import Entry, invocation_of
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.link_command import LinkCommand
from mlcompopt.corpus.link_inputs import LinkInputs
from mlcompopt.corpus.program import INPUTS, Program, for_kind
from mlcompopt.corpus.reader import Module
from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.lld import OUTPUT, Recipe, lay_out, link_program, program_linker
from mlcompopt.toolchains.memory import footprint, layout_of
from mlcompopt.toolchains.process import Spawner, ToolError, run_tool
from mlcompopt.toolchains.tuning import Kind, kind_of, needing_own_passes


@dataclass(frozen=True)
class Rebuilt:
    """Sizes are text plus data."""

    name: str
    kind: Kind
    size: int
    own_size: int | None
    """Of the user's binary, if there is one."""
    overflow: Mapping[str, int]
    differences: Sequence[str]
    """How this build is known to differ from the user's."""


def kind_of_program(entries: Sequence[Entry]) -> Kind:
    """The kind of LTO that most of them have, if any has. Refuses what a policy would break."""
    kinds = Counter[Kind]()
    for entry in entries:
        flags = invocation_of(entry).flags
        if (kind := kind_of(flags)).has_lto:
            kinds[kind] += 1
            if flag := needing_own_passes(flags):
                raise UserError(
                    f"{entry.file} is built with {flag}, which needs passes that a link under a "
                    "policy doesn't run. Build without it, or extract without the link."
                )
    return kinds.most_common(1)[0][0] if kinds else Kind.NO_LTO


def rebuild(
    modules: Mapping[Entry, Module],
    command: LinkCommand,
    inputs: LinkInputs,
    toolchain: Clang,
    workers: int | None,
    progress: Progress | None,
) -> Rebuilt:
    """Puts this clang's objects among the stored inputs, links them, and writes the program."""
    folder, kind = next(iter(modules.values())).layout.path, kind_of_program(list(modules))
    slots = {module.name: inputs.slots[entry] for entry, module in modules.items()}
    recipe = Recipe(inputs.arguments, kind, slots, {})
    program = Program(folder, command.output.name, recipe, inputs.names, toolchain.request)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch, tree = Path(name), Path(name, "tree")

        def compile_one(item: tuple[int, Module], spawn: Spawner) -> Path:
            module, output = item[1], scratch / f"{item[0]}.o"
            argv = for_kind(
                module.command().argv(module.bitcode, None, output), module.build_kind()
            )
            run_tool([*toolchain.clang, *argv], scratch, spawn)
            return output

        try:
            objects = run_all(compile_one, list(enumerate(modules.values())), workers, progress)
            lay_out(recipe, program.files, dict(zip(slots, objects, strict=True)), tree)
            for changed in {name for name, _ in slots.values()}:
                shutil.copyfile(tree / changed, folder / INPUTS / changed)
            linker = program_linker(toolchain, kind)
            regions, relaxed = link_program(recipe, linker, tree, lambda argv: run_tool(argv, tree))
        except ToolError as error:
            raise UserError(
                f"The link can't be replayed with {toolchain} and lld: {error}\nGive "
                "--build_command, which uses the build's own compiler and linker, or extract "
                "without the link for estimates."
            ) from error
        binary = (tree / OUTPUT).read_bytes()
    layout = layout_of(binary, regions, relaxed)
    size, usage = footprint(binary, layout, relaxed)
    overflow = {each.name: each.overflow for each in usage if each.overflow}
    dataclasses.replace(program, recipe=dataclasses.replace(recipe, overflow=overflow)).save()

    own_size, differences = None, []
    with contextlib.suppress(OSError, ToolError):
        own = command.output.read_bytes()
        own_size = footprint(own, layout, Relaxation()).size
        differences = list(_differences(own, list(modules), command, inputs, toolchain))
    return Rebuilt(program.name, kind, size, own_size, overflow, differences)


def _differences(
    own: bytes,
    entries: Sequence[Entry],
    command: LinkCommand,
    inputs: LinkInputs,
    toolchain: Clang,
) -> Iterator[str]:
    makers = Elf(own).content(".comment").decode(errors="replace")
    versions = set(re.findall(r"clang version [\d.]+", makers))
    if not versions and any(invocation_of(entry).is_gcc for entry in entries):
        yield f"yours was compiled by GCC, and this one by {toolchain.version}"
        yield "for a policy that GCC takes, give --build_command"
    elif versions and not any(version in toolchain.version for version in versions):
        yield f"yours was compiled by {min(versions)}, and this one by {toolchain.version}"
    if not command.uses_lld:
        yield "yours was linked by GNU ld or another linker, and this one by lld"
    if inputs.dropped:
        yield f"lld lacks {' '.join(inputs.dropped)}"
    built = command.output.stat().st_mtime
    if newer := [entry.file for entry in entries if os.stat(entry.file).st_mtime > built]:
        yield f"{newer[0]} has changed since yours was built"
