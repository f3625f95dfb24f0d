"""Compiles a corpus's modules. One is compiled again only if what can reach it has changed."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlcompopt.corpus import Corpus, Module
from mlcompopt.measure.jobs import Jobs, product_of
from mlcompopt.measure.store import DiskCache, Recordings, Scratch, digest, network_key, size_of
from mlcompopt.measure.trial import Measurement, Object, Problem
from mlcompopt.measure.work import Plan, Work
from mlcompopt.measure.worker import Builder
from mlcompopt.pool import Call, SharedFile, Worker
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import ToolError
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.toolchains.survey import SURVEY_PASSES, Survey


@dataclass(frozen=True, slots=True)
class _Known:
    content: str
    """Stands for all that the compile reads, if a `DiskCache` needs that."""
    cost: int
    is_c: bool


@dataclass(frozen=True, slots=True)
class _Compile:
    module: Module
    part: Configuration
    network: Policy | None
    rest: str
    """Stands for all of the compile but the network."""

    @property
    def key(self) -> str:
        return digest(self.rest, network_key(self.network)) if self.network else self.rest


class Compiles:
    """Objects are kept for as long as something holds them, and some in `cache` for later runs."""

    def __init__(
        self,
        corpus: Corpus,
        toolchain: Toolchain,
        jobs: Jobs,
        scratch: Scratch,
        cache: DiskCache | None,
    ) -> None:
        self._corpus, self._toolchain, self._jobs = corpus, toolchain, jobs
        self._scratch, self._cache, self._recordings = scratch, cache, Recordings(scratch)
        self._made = weakref.WeakValueDictionary[tuple[Module, str], Object]()
        self._known: dict[Module, _Known] = {}
        self._own = toolchain.empty_policy(corpus.kind).config.surveying()
        graph, is_edited = corpus.program, bool(corpus.storage.edits)
        is_same = graph is not None and graph.compiler_version == toolchain.version
        self._has_own_objects = bool(is_same and graph and not (graph.obstacle or is_edited))

    def readable(self, modules: Sequence[Module], result: Measurement) -> dict[Module, int]:
        """Each module that can be read, with a guess at its cost. The others are failures."""

        def describe(module: Module) -> _Known:
            module.step()
            content = digest(*module.key(), self._toolchain.identity) if self._cache else ""
            return _Known(content, max(module.byte_size(), 1), module.is_c())

        found, errors = faults.read_each((m for m in modules if m not in self._known), describe)
        self._known |= found
        result.failures += (Problem.of(self._corpus.name, m.name, e) for m, e in errors.items())
        return {module: self._known[module].cost for module in modules if module in self._known}

    def compile(
        self, policy: Policy, modules: Sequence[Module], result: Measurement, is_baseline: bool
    ) -> Plan[dict[Module, Object]]:
        """Those that fail are left out, and are among the result's failures."""
        part_of, compiles = parts_of(policy.config, self._corpus), []
        for module in self.readable(modules, result):
            part, known = part_of(module), self._known[module]
            is_left_alone = policy.skips_c and known.is_c
            decides = policy.config.reaches([module.name]) or not policy.config.units
            decides = decides and (not part.has_lto or bool(module.thinlto_index))
            network = policy if policy.has_network and decides and not is_left_alone else None
            rest = digest(known.content, part, network and network.use)
            compiles.append(_Compile(module, part, network, rest))
        cache = self._cache if self._cache and (is_baseline or self._cache.holds_choices) else None
        found = {each.module: self._found(each, cache) for each in compiles}
        missing = [each for each in compiles if found[each.module] is None]
        result.reused += len(found) - len(missing)
        network_file = self._scratch.network(policy)
        made = yield [self._work(each, network_file, cache, result) for each in missing]
        for each, outcome in zip(missing, made, strict=True):
            if isinstance(outcome, Problem):
                result.failures.append(outcome)
            else:
                found[each.module] = outcome
        return {module: each for module, each in found.items() if each}

    def _found(self, wanted: _Compile, cache: DiskCache | None) -> Object | None:
        module, key = wanted.module, wanted.key
        if known := self._made.get((module, key)):
            return known
        if wanted.network:
            known = self._recordings.replay(module, wanted.rest, wanted.network)
        elif self._has_own_objects and wanted.part == self._own:
            known = self._extracted(module, key)
        if known is None and cache:
            known = cache.object(key)
        return self._made.setdefault((module, key), known) if known else None

    def _extracted(self, module: Module, key: str) -> Object | None:
        """The build's own object, of which the extraction has made a survey."""
        file = self._jobs.stored(product_of(module))
        if not (file and module.recorded and module.recorded.survey):
            return None
        try:
            survey = Survey.from_bytes(module.storage.file(module.recorded.survey).read_bytes())
            return Object(file, self._size_of(file.path.read_bytes()), key, survey)
        except (OSError, ValueError):
            return None

    def _size_of(self, content: bytes) -> int:
        """A program's compile may stop at the assembly, which a later step takes."""
        return (
            0 if self._corpus.program and not content.startswith(b"\x7fELF") else size_of(content)
        )

    def _work(
        self,
        wanted: _Compile,
        network_file: SharedFile | None,
        cache: DiskCache | None,
        result: Measurement,
    ) -> Work:
        module, remarks = wanted.module, SURVEY_PASSES if self._corpus.program else ""

        def start(worker: Worker) -> Call[Any]:
            # It is made only now, since the jobs of a large corpus would fill the memory.
            job = self._jobs.compile(module, wanted.part, remarks)
            return worker.submit(Builder.replay, job, network_file if wanted.network else None)

        keep = functools.partial(self._keep, wanted, cache, result)
        return Work(start, keep, self._known[module].cost, (id(self), module, wanted.key))

    def _keep(
        self, wanted: _Compile, cache: DiskCache | None, result: Measurement, call: Call[Any]
    ) -> Object | Problem:
        module, key = wanted.module, wanted.key
        result.cpu_seconds += call.timing.cpu_seconds
        if error := call.exception():
            return Problem.of(self._corpus.name, module.name, error)
        self._jobs.note_time(module, wanted.part.build, call)
        replayed, decisions = call.result()
        (content,) = replayed.outputs.values()
        try:
            size = self._size_of(content)
        except ToolError as fault:
            return Problem.of(self._corpus.name, module.name, fault)
        survey = replayed.survey
        file = cache.keep_object(key, content, survey) if cache else self._scratch.store(content)
        assembly = self._scratch.store(replayed.assembly) if replayed.assembly else None
        made = Object(file, size, key, survey, assembly=assembly)
        made = self._made.setdefault((module, key), made)
        if wanted.network:
            self._recordings.keep(module, wanted.rest, made, decisions)
        return made


def parts_of(config: Configuration, corpus: Corpus) -> Callable[[Module], Configuration]:
    """Gives a function from a module to all of the policy that its compile can feel.

    The policy must call the modules as the corpus does, which `fitting.rebased` sees to.
    """
    config = config._replace(extra=config.extra.for_compiles)
    narrowed, start = config.narrower(), config.surveying()
    nothing = Configuration(corpus.kind, gcc=config.gcc).surveying()
    no_choice = config.without_choices()

    def part_of(module: Module) -> Configuration:
        step = module.recorded
        if module.is_shared and config.is_fitted:
            return nothing
        if module.thinlto_index and config.has_lto:
            return config.for_link(())
        names = step.mates if step and step.mates else [module.name]
        part = narrowed(names).for_units(names, names)
        return start if part._replace(units={}, is_guarded=False) == no_choice else part

    return part_of
