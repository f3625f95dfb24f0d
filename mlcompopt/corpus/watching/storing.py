"""From the processes of a build to a corpus for each of its programs."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.files import write_json
from mlcompopt.corpus import naming, steps
from mlcompopt.corpus.command import optimization_level
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.extract import RECORD, Extraction, Rebuilt
from mlcompopt.corpus.freshness import record_sources
from mlcompopt.corpus.frontend import FrontEnd
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.modules import Storage
from mlcompopt.corpus.reader import PROGRAMS, ProgramList
from mlcompopt.corpus.steps import BuildGraph, Commands, Step
from mlcompopt.corpus.tools import toolchain_of
from mlcompopt.corpus.watching.graph import Graph
from mlcompopt.corpus.watching.selection import select
from mlcompopt.corpus.watching.splitting import one_source_each, split_at_bitcode
from mlcompopt.corpus.watching.trying import FirstReplay
from mlcompopt.corpus.writer import link_or_copy, replace_corpus, staging, write_description
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.fingerprint import fingerprint
from mlcompopt.toolchains.process import Spawner

_log = logging.getLogger(__name__)


def programs_in(
    graph: Graph, commands: Commands, programs: Sequence[str], store: Path
) -> list[BuildGraph]:
    """The steps of each program, with their modules named."""
    selected = [select(graph, commands, program, store) for program in dict.fromkeys(programs)]
    graphs, own = [each for each, _ in selected], {u for _, units in selected for u in units}
    own_outputs = {path for unit in own for path in unit.outputs}
    strangers = [u for u in graph.units if u not in own and own_outputs.isdisjoint(u.outputs)]
    others = [(source, path) for u in strangers for source in u.sources for path in u.outputs]
    others += [("", path) for unit in strangers if unit.links for path in unit.outputs]
    shared: dict[str, str] = {}
    for link in (unit for unit in strangers if unit.makes_program and not unit.process.status):
        objects = (path for unit in graph.ancestors(link) if unit.sources for path in unit.outputs)
        shared |= dict.fromkeys(objects, link.request.output or "a.out")
    for each in graphs:
        one_source_each(each)
    naming.name_modules(graphs, others)
    modules = [step for each in graphs for step in each.steps if step.module]
    sharers = Counter(shared[path] for step in modules for path in step.outputs if path in shared)
    for step in modules:
        step.is_shared = not shared.keys().isdisjoint(step.outputs)
    for name, count in sharers.items():
        _log.warning(
            "%d of the objects also go into %s, so `shrink` leaves them as they are. To have them "
            "changed, add that with another --program, or build it apart.",
            count,
            name,
        )
    return graphs


def store_programs(
    graphs: Sequence[BuildGraph],
    store: Path,
    folder: Path,
    workers: int | None,
    progress: Progress | None,
    translated: Mapping[str, tuple[FrontEnd, Entry]] | None = None,
) -> Extraction:
    """Writes the corpora, once a replay has shown what each gives.

    `translated` has, by their objects, the compiles that clang runs in place of the build's GCC.
    """
    _log.info("Compiler: %s", toolchain_of(graphs[0]))
    names = naming.numbered([os.path.basename(each.program) for each in graphs])
    rebuilt = []
    with staging(folder) as stage:
        for graph, name in zip(graphs, names, strict=True):
            own = stage / name if graphs[1:] else stage
            write_graph(graph, store, own)
            _split(graph, own, workers, translated or {})
            rebuilt.append(FirstReplay(graph, own, workers, progress).run())
            if listed := [step.module for step in graph.steps if step.module and step.is_split]:
                write_description(Storage(own), listed)
            read = (each for step in graph.steps for each in step.inputs if each.producer is None)
            record_sources(own, {each.path: each.digest for each in read})
            graph.save(own)
        if graphs[1:]:
            records.save(ProgramList(names), stage / PROGRAMS, 1)
        replace_corpus(folder, stage)
    extraction = _summary(graphs, rebuilt)
    write_json(folder / RECORD, {"version": 1, **asdict(extraction)})
    return extraction


def write_graph(graph: BuildGraph, store: Path, folder: Path) -> None:
    """Takes the contents that its steps name from `store`.

    They can be read by their owner alone.
    """
    (contents := folder / steps.CONTENTS).mkdir(0o700, parents=True, exist_ok=True)
    digests = {each.digest for step in graph.steps for each in step.inputs}
    digests.update(
        digest for step in graph.steps for digest in (*step.outputs.values(), step.survey)
    )
    for digest in filter(None, digests):
        link_or_copy(store / digest, contents / digest)


def _split(
    graph: BuildGraph,
    folder: Path,
    workers: int | None,
    translated: Mapping[str, tuple[FrontEnd, Entry]],
) -> None:
    if not isinstance(toolchain := toolchain_of(graph), Clang):
        return
    front_end = FrontEnd(toolchain, None)

    def split(step: Step, spawn: Spawner) -> None:
        environment = graph.commands.environment | step.environment
        other = translated.get(next(iter(step.outputs)))
        split_at_bitcode(step, environment, folder / step.module, spawn, *other or [front_end])
        if not other:
            (word,) = invocation.read(step.argv, step.directory).sources
            step.fingerprint = fingerprint(step.argv, word, step.directory, environment)

    run_all(split, [step for step in graph.steps if step.module], workers)


def _summary(graphs: Sequence[BuildGraph], rebuilt: Sequence[Rebuilt]) -> Extraction:
    modules = {step.module: step for graph in graphs for step in graph.steps if step.module}
    levels = Counter(optimization_level(step.argv) for step in modules.values())
    return Extraction(graphs[0].compiler_version, len(modules), dict(levels), {}, [], {}, rebuilt)
