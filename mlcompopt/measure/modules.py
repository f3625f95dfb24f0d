"""The evaluator for modules that have no link of their own. Their linked size is an estimate."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlcompopt.corpus import Corpus, Module
from mlcompopt.measure import steps
from mlcompopt.measure.store import BaselineCache, Recordings, Scratch, digest
from mlcompopt.measure.trial import Build, Measurement, Object, Problem, Trial
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiled, Compiler, Job
from mlcompopt.pool import Call, SharedFile, Worker
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.clang import Clang


class ModulesEvaluator:
    """What the heuristic gives is kept in `cache`, if there is one, for later runs too."""

    def __init__(
        self, corpus: Corpus, toolchain: Clang, scratch: Path, cache: Path | None = None
    ) -> None:
        self.corpus, self._toolchain = corpus, toolchain
        self._scratch = Scratch(scratch)
        self._cache = BaselineCache(cache) if cache else None
        self._recordings = Recordings(self._scratch)
        self._known: dict[Module, tuple[str, int]] = {}
        self._latest: Build | None = None

    def fingerprint(self, baseline: Build) -> str:
        return self._link_key(baseline.objects)

    def measure(self, trial: Trial) -> Plan[Measurement]:
        modules = self.corpus.modules if trial.modules is None else trial.modules
        if trial.trace:
            if isinstance(read := steps.read_job(modules[0]), Problem):
                return Measurement(failures=[read])
            return (yield from steps.trace(trial, *read, self._scratch))
        result, fallback = Measurement(), trial.fallback
        if fallback:
            modules = [module for module in modules if module.name in fallback.objects]
        made = yield from self._compile(trial, self._read(modules, result), result)
        objects = {**fallback.objects, **made} if fallback else made
        size = sum(each.size for each in objects.values())
        linked = None
        if objects and trial.linked and (fallback is None or fallback.linked):
            linked = yield from self._link(trial, objects, result)
            if trial.policy and linked is not None:
                self._latest = Build(linked, objects, size)
            linked = fallback.size if fallback and linked is None else linked
        has_link = linked is not None
        result.build = Build(linked or size * (not has_link), objects, size, trial.policy, has_link)
        return result

    def _read(
        self, modules: Sequence[Module], result: Measurement
    ) -> dict[Module, tuple[str, int]]:
        """For each module that can be read: a key for the cache, and a guess at its cost."""

        def describe(module: Module) -> tuple[str, int]:
            key = digest(module.digest(), module.command(), self._toolchain.identity)
            return key, max(module.byte_size(), 1)

        if self._cache:
            found, errors = faults.read_each((m for m in modules if m not in self._known), describe)
            self._known |= found
            result.failures += (Problem.of(self.corpus.name, m.name, e) for m, e in errors.items())
            return {module: self._known[module] for module in modules if module in self._known}
        jobs = {module: steps.read_job(module) for module in modules}
        result.failures += (each for each in jobs.values() if isinstance(each, Problem))
        return {m: ("", each[1]) for m, each in jobs.items() if not isinstance(each, Problem)}

    def _compile(
        self, trial: Trial, modules: Mapping[Module, tuple[str, int]], result: Measurement
    ) -> Plan[dict[str, Object]]:
        policy, cache = trial.policy, self._cache

        def known(module: Module) -> Object | None:
            if policy:
                return self._recordings.replay(module, policy)
            return cache.object(digest(modules[module][0], trial.threshold)) if cache else None

        def start(module: Module, worker: Worker) -> Call[Compiled]:
            # Read only now, since the jobs of a large corpus would fill the memory.
            if file:
                return worker.submit(Compiler.compile, Job.of(module), file)
            return worker.submit(Compiler.compile_plain, Job.of(module), trial.threshold)

        def keep(module: Module, call: Call[Compiled]) -> Object | None:
            if error := call.exception():
                result.failures.append(Problem.of(self.corpus.name, module.name, error))
                return None
            compiled = call.result()
            if policy:
                return self._recordings.keep(module, policy, compiled)
            if cache:
                return cache.keep_object(digest(modules[module][0], trial.threshold), compiled)
            return Object(self._scratch.store(compiled.object_file), compiled.size)

        objects = {module: known(module) for module in modules}
        missing = [module for module, each in objects.items() if each is None]
        result.reused = len(objects) - len(missing)
        file = self._scratch.store(policy.to_bytes()) if policy else None
        try:
            bind = functools.partial
            made = yield [Work(bind(start, m), bind(keep, m), modules[m][1]) for m in missing]
        finally:
            if file:
                file.delete()
        objects.update(zip(missing, made, strict=True))
        return {module.name: each for module, each in objects.items() if each}

    def _link(
        self, trial: Trial, objects: Mapping[str, Object], result: Measurement
    ) -> Plan[int | None]:
        cache = None if trial.policy else self._cache
        if self._latest and self._latest.objects == objects:
            return self._latest.size
        if cache and (size := cache.linked_size(self._link_key(objects))) is not None:
            return size
        files: list[SharedFile] = [each.file for each in objects.values()]
        call: Call[Any]
        (call,) = yield [Work(task(Compiler.link, files))]
        if error := call.exception():
            result.failures.append(Problem.of(self.corpus.name, None, error))
            return None
        if cache:
            cache.keep_linked_size(self._link_key(objects), call.result())
        return int(call.result())

    def _link_key(self, objects: Mapping[str, Object]) -> str:
        linker = os.path.getsize(self._toolchain.linker[0])
        return digest(linker, *(each.file.path.name for each in objects.values()))
