"""Picks out of a watched build its program, its compiler, and the steps between them."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.steps import BuildGraph, Commands, Places, Step, describe
from mlcompopt.corpus.watching.graph import Graph, ProcessGroup, steps_of, varying
from mlcompopt.toolchains.configuration import Kind, needing_own_passes
from mlcompopt.toolchains.gcc import driver
from mlcompopt.toolchains.invocation import Tool, program_of
from mlcompopt.tracing.recorder import PIPES, SYSTEM, store_content

_ELF = b"\x7fELF"


def select(
    graph: Graph, commands: Commands, program: str, store: Path
) -> tuple[BuildGraph, list[ProcessGroup]]:
    """The program's steps, and the units that count as the program's own."""
    links = [unit for unit in graph.units if unit.makes_program and not unit.process.status]
    last = _maker(graph, commands, program, store, links)
    obstacle = "" if last else f"the build's script writes {program} itself"
    order = graph.ancestors(last or links[-1])
    if last and not any(unit.makes_program for unit in order) and links:
        obstacle, last = f"the build's script hands the link's result to {_name(last)}", None
        order = graph.ancestors(links[-1])
    compiles = [unit for unit in order if unit.sources]
    main = max(counts := Counter(map(_compiler, compiles)), key=counts.__getitem__, default=None)
    tuned = [unit for unit in compiles if _compiler(unit) == main]
    kept = varying(order, tuned)
    if (link := next((unit for unit in reversed(kept) if unit.makes_program), None)) is None:
        raise UserError(
            f"{program} comes from {_name(order[-1])}, but the build ran no "
            f"{'link' if compiles else 'GCC or clang on a C or C++ source'} that leads there. "
            "Give a --clean_command after which the build makes everything again, and keep a "
            "compiler cache from serving it."
        )
    linked = kept.index(link), _linked_output(link, store)
    image = (kept.index(last), program) if last else linked
    installed = _installed(graph, kept, commands.directory)
    steps = steps_of(kept, set(tuned), [image, linked], installed)
    roots = _roots(steps, commands.directory)
    typical = Counter(map(_settings, tuned)).most_common(1)[0][0]
    compiler = [steps[kept.index(tuned[0])].argv[0], *typical]
    for step in steps:
        step.cost = 1 + sum((store / each).stat().st_size for each in step.outputs.values() if each)
    obstacle = obstacle or graph.hidden_flow(kept, kept[-1].process.end)
    # Where a script passes a link's result on, any earlier link may be a first pass.
    passes = [u for u in links if obstacle and u.process.end < link.process.start and u not in kept]
    own_links = [*passes, *(unit for unit in kept if unit.links and unit is not link), link]
    kind = next((u.request.kind for u in tuned if u.request.kind.has_lto), Kind.NO_LTO)
    if flag := kind.has_lto and needing_own_passes(w for unit in tuned for w in unit.process.argv):
        raise UserError(
            f"{program} is built with {flag}, which needs passes that a link under a policy "
            "doesn't run. Build without it, or extract its modules without the link."
        )
    fixed = {each.path for step in steps for each in step.inputs if each.producer is None}
    found = BuildGraph(
        commands=commands,
        program=program,
        steps=steps,
        image=image,
        linked=linked,
        places=Places(roots, tuple(p for p in installed if any(_is_within(p, r) for r in roots))),
        kind=kind,
        compiler=compiler,
        banner=(banner := driver.banner_of(*compiler)),
        compiler_version=driver.version_of(compiler[0])
        if main and main[1]
        else banner.partition(" (")[0],
        target=driver.ask(*compiler, "-dumpmachine").strip().rpartition("\n")[2],
        obstacle=obstacle,
        links=[_linked_output(unit, store) for unit in own_links],
        generated=sorted(filter(graph.is_written, fixed)),
    )
    return found, [*kept, *passes]


def _maker(
    graph: Graph, commands: Commands, program: str, store: Path, links: Sequence[ProcessGroup]
) -> ProcessGroup | None:
    """The unit that wrote the program as it is now. None if a script did, after a link."""
    build = describe([*commands.build]) if commands.build else "The link"
    if not any(unit.sources or unit.links for unit in graph.units):
        raise UserError(
            f"{build} built nothing: it ran no GCC, clang or linker. Give a --clean_command after "
            "which it builds everything, such as 'make clean'."
        )
    if not (commands.build and os.path.isfile(program)) and (unit := graph.last_writer(program)):
        return unit  # A failed check may have deleted it, or it was never written to the tree.
    if os.path.isfile(program):
        unit = graph.producer(program, store_content(Path(program).read_bytes(), store))
        if unit or (links and graph.is_written(program)):
            return unit
    made = ", ".join(os.path.relpath(_linked_output(unit, store)) for unit in links[-5:])
    failed = [unit for unit in graph.units if unit.process.status and (unit.links or unit.sources)]
    hint = f" The step {_name(failed[-1])} failed." if failed else ""
    raise UserError(
        f"{build} didn't make {program}.{hint} It linked {made or 'nothing'}. Give --program the "
        "ELF file that it links, or an image that it makes from that."
    )


def _name(unit: ProcessGroup) -> str:
    return describe(unit.process.argv)


def _linked_output(link: ProcessGroup, store: Path) -> str:
    """The largest ELF file that it wrote. Another may be an import library."""

    def weight(path: str) -> tuple[bool, bool, int]:
        with (store / link.process.outputs[path]).open("rb") as file:
            header = file.read(18)
            return header[:4] == _ELF, 1 not in header[16:], file.seek(0, os.SEEK_END)

    return max(link.process.outputs, key=weight, default=link.process.directory)


def _compiler(unit: ProcessGroup) -> tuple[Tool | None, str]:
    """GCC has a program for each target, where clang has a flag."""
    if unit.process.tool is Tool.GCC:
        return Tool.GCC, driver.version_and_target(unit.process.argv[0])[1]
    return unit.process.tool, ""


def _settings(unit: ProcessGroup) -> tuple[str, ...]:
    argv = unit.process.argv
    targets = [*program_of(argv)[1:]]
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        if word in ("-target", "-triple") or word.startswith("--target="):
            targets += ["-target", word.partition("=")[2] or following]
    return tuple(driver.settings_in(argv) if unit.process.tool is Tool.GCC else targets)


def _installed(graph: Graph, kept: Iterable[ProcessGroup], directory: str) -> tuple[str, ...]:
    """The prefixes of the programs that the steps run. A worker must have the same ones."""
    written = {os.path.dirname(path) for unit in graph.units for path in unit.outputs}
    members = [member for unit in kept for member in unit.members]
    programs = {path for member in members for path in member.executed}
    programs |= {os.path.normpath(os.path.join(m.directory, m.argv[0])) for m in members}
    prefixes = {sys.prefix}
    for folder, name in map(os.path.split, programs):
        if os.path.basename(folder) in ("bin", "sbin") or name == "zig":
            prefixes.add(folder if name == "zig" else os.path.dirname(folder))
    return _outermost(
        os.path.realpath(prefix)
        for prefix in prefixes
        if not any(_is_within(each, prefix) for each in (directory, *written))
    )


def _roots(steps: Iterable[Step], directory: str) -> tuple[str, ...]:
    """Folders near the top, so that they hold the search paths of the steps too."""
    folders = {directory}
    for step in steps:
        paths = [*step.outputs, *step.symlinks, *(each.path for each in step.inputs)]
        folders |= {step.directory, *(os.path.dirname(p) for p in paths if not p.startswith(PIPES))}
    return _outermost(
        folder if f"{folder}/".startswith(SYSTEM) else "/".join(folder.split("/")[:3])
        for folder in folders - {"/"}
    )


def _outermost(folders: Iterable[str]) -> tuple[str, ...]:
    found: list[str] = []
    for folder in sorted(set(folders)):
        if not any(_is_within(folder, each) for each in found):
            found.append(folder)
    return tuple(found)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))
