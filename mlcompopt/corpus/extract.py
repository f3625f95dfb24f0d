"""Makes a corpus of bitcode from a build's compile commands, and writes nothing into the build."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus import naming
from mlcompopt.corpus.command import FlagEdits, optimization_level
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.description import DESCRIPTION
from mlcompopt.corpus.freshness import record_sources
from mlcompopt.corpus.frontend import Extracted, FrontEnd
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.modules import Storage
from mlcompopt.corpus.writer import claim_folder, replace_corpus, staging, write_description
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.process import Spawner

RECORD = "extraction.json"


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


@dataclass(frozen=True)
class Rebuilt:
    """A program as its corpus gives it."""

    name: str
    kind: Kind
    size: int
    own_size: int | None
    """Of the user's binary, if there is one."""
    overflow: Mapping[str, int]
    differences: Sequence[str]
    """How this build is known to differ from the user's."""
    obstacle: str = ""
    """Why trials must run the build itself, if they must."""
    late_failure: str = ""


@dataclass(frozen=True)
class Extraction:
    """What became of a build's entries. `levels` and `dropped_flags` count modules."""

    compiler: str
    modules: int
    levels: Mapping[str, int]
    dropped_flags: Mapping[str, int]
    skipped: Sequence[Skipped]
    translated_flags: Mapping[str, str]
    programs: Sequence[Rebuilt] = ()


def extract(
    entries: Sequence[Entry],
    output_dir: Path,
    toolchain: Clang,
    *,
    level: str | None = None,
    edits: FlagEdits | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """Writes a module per entry, at `level` if given.

    An earlier corpus in the folder stays until this one is whole. With no module, it stays.
    """
    folder = output_dir.absolute()
    claim_folder(folder, RECORD)
    front_end, distinct = (
        FrontEnd(toolchain, level, edits or FlagEdits()),
        [*dict.fromkeys(entries)],
    )
    names = dict(zip(distinct, _module_names(distinct), strict=True))
    with staging(folder) as stage:
        results = run_all(
            lambda entry, spawn: _extract_one(front_end, entry, stage / names[entry], spawn),
            distinct,
            workers,
            progress,
        )
        made = {e: r for e, r in zip(distinct, results, strict=True) if isinstance(r, Extracted)}
        if made:
            record_sources(stage, {path: "" for each in made.values() for path in each.sources})
            write_description(Storage(stage), [names[entry] for entry in made])
            replace_corpus(folder, stage)
    extraction = _summary(toolchain, entries, results)
    if made or not (folder / DESCRIPTION).exists():
        write_json(folder / RECORD, {"version": 1, **asdict(extraction)})
    return extraction


def _extract_one(
    front_end: FrontEnd, entry: Entry, stem: Path, spawn: Spawner
) -> Extracted | Skipped:
    stem.parent.mkdir(parents=True, exist_ok=True)
    try:
        return front_end.write(entry, stem, spawn)
    except MachineError:
        raise
    except UserError as error:
        return Skipped(entry.file, str(error))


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
    return naming.numbered([entry.file[len(root) :].lstrip("/") or "root" for entry in entries])
