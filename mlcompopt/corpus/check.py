"""Looks for what would spoil training on a corpus, by reading and compiling each module."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from typing import Any, cast

from mlcompopt.corpus.inspection import Finding, Flaw, Inspection, Inspector
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.modules import Module
from mlcompopt.corpus.reader import Corpus
from mlcompopt.corpus.tools import Tools
from mlcompopt.pool import Call, LocalWorkerPool, Worker
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.faults import settle
from mlcompopt.toolchains.protocols import Toolchain


@dataclass(frozen=True)
class Checkup:
    """`usable` counts the modules that compile and ask at least one question."""

    findings: Sequence[Finding]
    usable: int
    decisions: int


def check(
    corpus: Corpus,
    toolchain: Toolchain,
    *,
    workers: int,
    timeout: float,
    progress: Progress | None = None,
) -> Checkup:
    """Inspects every module. The findings come in the corpus's order."""
    inspections = {}
    for module, inspection in _inspect_all(corpus, toolchain, workers, timeout):
        inspections[module.name] = inspection
        if progress:
            progress(len(inspections), len(corpus.modules))

    findings: list[Finding] = []
    first_with: dict[str, str] = {}
    for module in corpus.modules:
        inspection = inspections[module.name]
        findings += inspection.findings
        if inspection.digest:
            first = first_with.setdefault(inspection.digest, module.name)
            if first != module.name:
                findings.append(Finding(Flaw.DUPLICATE, module.name, f"the same as {first}"))
    findings += _stray_targets(corpus.modules, inspections)
    for name in corpus.ignored:
        why = "listed again" if name in inspections else "another module's ThinLTO index"
        findings.append(Finding(Flaw.DUPLICATE, name, f"{why}, so ignored"))
    counts = [inspection.decisions for inspection in inspections.values()]
    return Checkup(findings, sum(map(bool, counts)), sum(counts))


def _stray_targets(
    modules: Sequence[Module], inspections: Mapping[str, Inspection]
) -> Iterator[Finding]:
    targets = {m.name: target for m in modules if (target := inspections[m.name].target)}
    for usual, count in Counter(targets.values()).most_common(1):
        for name, target in targets.items():
            if target != usual:
                yield Finding(Flaw.TARGET, name, f"it is for {target}, and {count:,} for {usual}")


def _inspect_all(
    corpus: Corpus, toolchain: Toolchain, workers: int, timeout: float
) -> Iterator[tuple[Module, Inspection]]:
    """Raises a `MachineError` if the machine keeps failing, since that is no finding."""

    def submit(module: Module, worker: Worker) -> Call[Inspection]:
        return worker.submit(Inspector.inspect, module)

    modules, own = corpus.modules, toolchain.empty_policy(Kind.NO_LTO).config
    factory = functools.partial(Inspector, Tools.of(corpus.graph, toolchain), own)
    with LocalWorkerPool(factory, count=min(workers, len(modules)), timeout=timeout) as pool:
        tasks = [functools.partial(submit, module) for module in modules]
        for index, call in settle(functools.partial(_run_on, pool.workers), tasks):
            module = modules[index]
            if error := call.exception():
                yield module, Inspection((Finding(Flaw.FAILS, module.name, str(error)),))
            else:
                yield module, call.result()


def _run_on(
    workers: Sequence[Worker], tasks: Sequence[Callable[[Worker], Call[Any]]]
) -> Generator[tuple[int, Call[Any]], None, None]:
    waiting = enumerate(tasks)
    idle = list(workers)
    running: dict[Any, tuple[int, Worker]] = {}
    while True:
        for index, task in itertools.islice(waiting, len(idle)):
            worker = idle.pop()
            running[task(worker)] = index, worker
        if not running:
            return
        for call in wait(running, return_when=FIRST_COMPLETED).done:
            index, worker = running.pop(call)
            idle.append(worker)
            yield index, cast(Call[Any], call)
