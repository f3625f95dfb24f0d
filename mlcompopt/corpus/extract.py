"""Makes a corpus from a build's compile commands, and writes nothing into the build."""

import dataclasses
import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus.command import FlagEdits, optimization_level
from mlcompopt.corpus.database import Entry, invocation_of
from mlcompopt.corpus.freshness import record_sources
from mlcompopt.corpus.frontend import Extracted, FrontEnd
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.link_command import LinkCommand
from mlcompopt.corpus.link_inputs import LinkInputs, collect
from mlcompopt.corpus.program import INPUTS
from mlcompopt.corpus.reader import DESCRIPTION, Layout, Module
from mlcompopt.corpus.rebuild import Rebuilt, kind_of_program, rebuild
from mlcompopt.corpus.writer import claim_folder, replace_corpus, write_description
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.lld import program_linker
from mlcompopt.toolchains.process import Spawner
from mlcompopt.toolchains.tuning import Kind, kind_of

RECORD = "extraction.json"
_STAGE = ".extracting"


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


@dataclass(frozen=True)
class Extraction:
    """What became of a build's entries. `levels` and `dropped_flags` count modules."""

    compiler: str
    modules: int
    levels: Mapping[str, int]
    dropped_flags: Mapping[str, int]
    skipped: Sequence[Skipped]
    translated_flags: Mapping[str, str]
    program: Rebuilt | None = None
    obstacle: str = ""
    """Why trials of a watched build must run the build itself, if they must."""


def extract(
    entries: Sequence[Entry],
    output_dir: Path,
    toolchain: Clang,
    *,
    level: str | None = None,
    edits: FlagEdits | None = None,
    link: LinkCommand | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """Writes a module per entry, or per entry that goes into `link`, at `level` if given.

    An earlier corpus in the folder stays until this one is whole. With no module, it stays.
    """
    folder = output_dir.absolute()
    claim_folder(folder, RECORD)
    layout = Layout(folder / _STAGE)
    shutil.rmtree(layout.path, ignore_errors=True)
    layout.path.mkdir()
    try:
        inputs = _link_inputs(link, entries, toolchain, layout.path) if link else None
        entries = list(inputs.slots) if inputs else entries
        front_end = FrontEnd(toolchain, level, edits or FlagEdits())
        distinct = list(dict.fromkeys(entries))
        modules = {
            e: Module(n, layout) for e, n in zip(distinct, _module_names(distinct), strict=True)
        }
        results = run_all(
            lambda entry, spawn: _extract_one(front_end, entry, modules[entry], spawn),
            distinct,
            workers,
            progress,
        )
        made = {e: r for e, r in zip(distinct, results, strict=True) if isinstance(r, Extracted)}
        extraction = _summary(toolchain, entries, results)
        if made:
            sources = {source for result in made.values() for source in result.sources}
            if link and inputs:
                kept = {entry: modules[entry] for entry in made}
                rebuilt = rebuild(kept, link, inputs, toolchain, workers, progress)
                extraction = dataclasses.replace(extraction, program=rebuilt)
                own = {name for name, _ in inputs.slots.values()}
                sources.update(f"/{name}" for name in inputs.names if name not in own)
            record_sources(layout.path, sources)
            write_description(layout, [modules[entry].name for entry in made])
            replace_corpus(folder, layout.path)
        if made or not (folder / DESCRIPTION).exists():
            write_json(folder / RECORD, {"version": 1, **asdict(extraction)})
        return extraction
    finally:
        shutil.rmtree(layout.path, ignore_errors=True)


def _link_inputs(
    link: LinkCommand, entries: Sequence[Entry], toolchain: Clang, folder: Path
) -> LinkInputs:
    inputs = collect(link, program_linker(toolchain, Kind.NO_LTO), entries, folder / INPUTS)
    if not inputs.slots:
        raise UserError(
            f"No entry of the compilation database makes an object of {link.output}. Give the "
            "database of the same build, and build the program first."
        )
    program_linker(toolchain, kind_of_program(list(inputs.slots)))  # Fails before the compiles.
    return inputs


def _extract_one(
    front_end: FrontEnd, entry: Entry, module: Module, spawn: Spawner
) -> Extracted | Skipped:
    module.bitcode.parent.mkdir(parents=True, exist_ok=True)
    try:
        extracted = front_end.compile(entry, module.bitcode, spawn)
    except MachineError:
        raise
    except UserError as error:
        module.bitcode.unlink(missing_ok=True)
        return Skipped(entry.file, str(error))
    kind = kind_of(invocation_of(entry).flags)
    words = [*extracted.command, *[f"-flto={kind}"] * (kind.has_lto)]
    module.bitcode.with_suffix(".cmd").write_bytes(b"".join(os.fsencode(w) + b"\0" for w in words))
    return extracted


def _summary(
    toolchain: Clang, entries: Sequence[Entry], results: Sequence[Extracted | Skipped]
) -> Extraction:
    made = [result for result in results if isinstance(result, Extracted)]
    repeats = Counter(entries) - Counter(set(entries))
    return Extraction(
        compiler=toolchain.version,
        modules=len(made),
        levels=dict(Counter(optimization_level(result.command) for result in made)),
        dropped_flags=dict(
            Counter(f for result in made for f in sorted(set(result.dropped_flags)))
        ),
        skipped=[result for result in results if isinstance(result, Skipped)]
        + [Skipped(entry.file, "it repeats an earlier entry") for entry in repeats.elements()],
        translated_flags=dict(pair for result in made for pair in result.translated_flags),
    )


def _module_names(entries: Sequence[Entry]) -> list[str]:
    """Each source's path below the folder that has them all; `a.c~2` for its second compile."""
    root = os.path.commonpath([os.path.dirname(entry.file) for entry in entries] or ["/"])
    paths = [entry.file[len(root) :].lstrip("/") or "root" for entry in entries]
    taken, seen, names = set(paths), Counter[str](), []
    for path in paths:
        seen[path] += 1
        while seen[path] > 1 and f"{path}~{seen[path]}" in taken:
            seen[path] += 1
        names.append(path if seen[path] == 1 else f"{path}~{seen[path]}")
    return names
