"""Makes a corpus from a build's compile commands, and writes nothing into the build."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mlcompopt.corpus.command import optimization_level
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.frontend import FrontEnd
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.reader import Layout, Module
from mlcompopt.corpus.writer import claim_folder, remove_corpus, write_description
from mlcompopt.errors import UserError
from mlcompopt.files import write_json
from mlcompopt.llvm import Toolchain
from mlcompopt.llvm.process import Spawner

RECORD = "extraction.json"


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


@dataclass(frozen=True)
class _Written:
    level: str
    dropped_flags: tuple[str, ...]


def extract(
    entries: Sequence[Entry],
    output_dir: Path,
    toolchain: Toolchain,
    *,
    level: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """Writes a module per entry, at `level` if given. With no module at all, there is no corpus."""
    layout = Layout(output_dir.absolute())
    claim_folder(layout.path, RECORD)
    remove_corpus(layout.path)
    front_end = FrontEnd(toolchain, level)

    def extract_one(item: tuple[Entry, str], spawn: Spawner) -> _Written | Skipped:
        entry, module = item[0], Module(item[1], layout)
        module.bitcode.parent.mkdir(parents=True, exist_ok=True)
        try:
            extracted = front_end.compile(entry, module.bitcode, spawn)
        except UserError as error:
            return Skipped(entry.file, str(error))
        command_file = module.bitcode.with_suffix(".cmd")
        command_file.unlink(missing_ok=True)  # A split may share the old one.
        command_file.write_bytes(b"".join(os.fsencode(w) + b"\0" for w in extracted.command))
        return _Written(optimization_level(extracted.command), extracted.dropped_flags)

    distinct = list(dict.fromkeys(entries))
    names = _module_names(distinct)
    results = run_all(extract_one, list(zip(distinct, names, strict=True)), workers, progress)
    made = {n: r for n, r in zip(names, results, strict=True) if isinstance(r, _Written)}
    repeats = Counter(entries) - Counter(distinct)
    extraction = Extraction(
        compiler=toolchain.version,
        modules=len(made),
        levels=dict(Counter(result.level for result in made.values())),
        dropped_flags=dict(Counter(f for r in made.values() for f in sorted(set(r.dropped_flags)))),
        skipped=[result for result in results if isinstance(result, Skipped)]
        + [Skipped(entry.file, "it repeats an earlier entry") for entry in repeats.elements()],
    )
    write_json(layout.path / RECORD, {"version": 1, **asdict(extraction)})
    if made:
        write_description(layout, made)
    return extraction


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
