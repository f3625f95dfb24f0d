"""From a corpus's objects to their linked size: by the program's own steps, or by an estimate."""

import dataclasses
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from mlcompopt.corpus import Corpus, Module
from mlcompopt.corpus.replay import Job, Replayed
from mlcompopt.measure import real_build
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.store import DiskCache, Scratch, digest
from mlcompopt.measure.trial import Build, Measurement, Object, Problem, Program
from mlcompopt.measure.weighing import weighed
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Builder
from mlcompopt.pool import Call, SharedFile
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.elf import object_size, program_size
from mlcompopt.toolchains.llvm.wheel import wheel_linker
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import ToolError
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.toolchains.survey import SURVEY_PASSES

_LOOSE_MATH = re.compile(
    r"-Ofast|-mreassociate|-ffp-model=(fast|aggressive)|-mfpmath=.*387.*"
    r"|-f(fast-math|unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only)"
)


class Links:
    """Runs the steps that come after a program's modules."""

    def __init__(self, corpus: Corpus, jobs: Jobs, scratch: Scratch) -> None:
        self._corpus, self._jobs, self._scratch = corpus, jobs, scratch
        self._relaxation = Relaxation()
        self._has_loose_math: bool | None = None

    def link(
        self,
        policy: Policy,
        objects: Mapping[Module, Object],
        start: Build | None,
        like: Build | None,
        result: Measurement,
    ) -> Plan[Build | None]:
        """If `like` has kept its optimised bitcode, only the machine code is made again."""
        graph, config = self._corpus.program, policy.config
        assert graph is not None and graph.linked is not None and graph.image is not None
        files: dict[Module, SharedFile | None] = {m: each.file for m, each in objects.items()}
        optimized = like.optimized if like else None
        if optimized:  # It holds all that the passes make of the policy.
            files = dict.fromkeys(files)
            config = config._replace(answers={}, levels={}, function_options={})
            config = config._replace(pipeline="no-op-module")
        job = dataclasses.replace(self._jobs.link(config, files, SURVEY_PASSES), ahead=optimized)
        decides = config.has_lto and not optimized
        made = yield from self._run(job, self._scratch.network(policy) if decides else None, result)
        if made is None or made.link is None:
            return None
        binary, size = made.outputs[graph.linked], made.link.footprint.size
        image = made.outputs.get(graph.image)
        if graph.obstacle:
            if (built := self._build_really(policy, result)) is None:
                return None
            image = built.image
            size += program_size(built.binary) - program_size(binary) if built.binary else 0
        named = {module.name: each for module, each in objects.items()}
        found = weighed(
            binary, made.survey, named, start.objects if start else named, config.has_lto
        )
        code = [Object(self._scratch.store(each), object_size(each)) for each in made.code]
        code += (each for each in objects.values() if each.survey.functions)
        file = self._scratch.store(binary)
        return Build(
            size,
            found.objects,
            sum(each.size for each in code),
            policy,
            padding=made.link.footprint.size - made.link.footprint.content,
            program=Program(file, made.link, code, graph.is_bare_metal, self._is_loose()),
            image=self._image(image, binary, file),
            start=start,
            survey=found.survey,
            weights=found.weights,
            optimized=self._scratch.store(made.optimized) if made.optimized else None,
            is_rough=bool(optimized),
        )

    def size_with(
        self, policy: Policy, objects: Mapping[Module, Object], result: Measurement
    ) -> Plan[int | None]:
        """That of the program, if only these modules are compiled anew."""
        files = {module: each.file for module, each in objects.items()}
        job = self._jobs.link(policy.config, files, makes_image=False)
        made = yield from self._run(job, None, result)
        return made.link.footprint.size if made and made.link else None

    def _run(
        self, job: Job, network: SharedFile | None, result: Measurement
    ) -> Plan[Replayed | None]:
        call: Call[Any]
        job = dataclasses.replace(job, relaxation=self._relaxation)
        (call,) = yield [Work(task(Builder.replay, job, network))]
        result.cpu_seconds += call.timing.cpu_seconds
        if error := call.exception():
            result.failures.append(Problem.of(self._corpus.name, None, error))
            return None
        self._jobs.note_time(None, next((t.build for t in job.configs.values()), None), call)
        made: Replayed = call.result()[0]
        assert made.link is not None
        overflows = any(each.overflow for each in made.link.footprint.usage)
        self._relaxation = made.link.relaxation if overflows else Relaxation()
        if job.relaxation and not overflows:  # It fits, so the true link is possible.
            return (yield from self._run(job, network, result))
        return made

    def _build_really(self, policy: Policy, result: Measurement) -> real_build.Built | None:
        started = time.monotonic()
        try:
            return real_build.build_under(policy, [self._corpus])[0]
        except ToolError as error:
            result.failures.append(Problem.of(self._corpus.name, None, error))
            return None
        finally:
            result.cpu_seconds += time.monotonic() - started

    def _image(self, content: bytes | None, binary: bytes, file: SharedFile) -> SharedFile | None:
        assert self._corpus.program is not None and self._corpus.program.image is not None
        if content is None:
            return self._jobs.stored(self._corpus.program.image)
        return file if content == binary else self._scratch.store(content)

    def _is_loose(self) -> bool:
        if self._has_loose_math is None:
            words = faults.retry(lambda: {w for m in self._corpus.modules for w in m.flags()})
            self._has_loose_math = any(map(_LOOSE_MATH.fullmatch, words))
        return self._has_loose_math


class Estimates:
    """Links the modules of a corpus that has no link of its own."""

    def __init__(self, corpus: str, cache: DiskCache | None) -> None:
        self._corpus, self._cache = corpus, cache
        self._latest: tuple[Mapping[str, Object], int] = ({}, 0)

    def link(
        self, objects: Mapping[str, Object], is_baseline: bool, result: Measurement
    ) -> Plan[int | None]:
        cache = self._cache if is_baseline else None
        key = digest(os.path.getsize(wheel_linker()[0]), *(each.key for each in objects.values()))
        if self._latest[0] == objects:
            return self._latest[1]
        if cache and (size := cache.linked_size(key)) is not None:
            return size
        (call,) = yield [Work(task(Builder.estimate, [each.file for each in objects.values()]))]
        if error := call.exception():
            result.failures.append(Problem.of(self._corpus, None, error))
            return None
        if cache:
            cache.keep_linked_size(key, call.result())
        elif not is_baseline:
            self._latest = objects, call.result()
        return int(call.result())
