"""The evaluator for a real program: its own link, and the user's check of the binary.

A module is compiled again only if the part of the policy that can reach it has changed. Objects
and binaries stay on disk for as long as something holds the build that they belong to.
"""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlcompopt.corpus import Command, Corpus
from mlcompopt.measure import steps
from mlcompopt.measure.store import Scratch, digest
from mlcompopt.measure.trial import Build, Measurement, Object, Problem, Trial
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.pool import Call
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.functions import weigh
from mlcompopt.toolchains.llvm.bitcode import symbol_names
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.memory import Layout, footprint, layout_of
from mlcompopt.toolchains.policy import Policy, empty_policy
from mlcompopt.toolchains.policy_file import StoredTuning
from mlcompopt.toolchains.tuning import Tuning


class ProgramEvaluator:
    def __init__(self, corpus: Corpus, toolchain: Clang, scratch: Path) -> None:
        assert corpus.program is not None
        self.corpus, self._program, self._toolchain = corpus, corpus.program, toolchain
        self._scratch = Scratch(scratch)
        self._jobs = {module.name: steps.read_job(module) for module in corpus.modules}
        self._steps = steps.StepCache[str, Object]()
        self._builds = weakref.WeakValueDictionary[str, Build]()
        self._traced: Mapping[str, Object] = {}
        self._checker = steps.Checker(corpus.name, self._program.name)
        self._layout: Layout | None = None
        paths = {module.name: module.bitcode for module in corpus.modules}
        names = functools.cache(lambda name: symbol_names(paths[name]))
        self._holders = functools.cache(
            lambda symbol: faults.retry(lambda: [m for m in paths if symbol in names(m)])
        )

    def fingerprint(self, baseline: Build) -> str:
        parts = faults.retry(lambda: [(m.digest(), m.command()) for m in self.corpus.modules])
        return digest(self._toolchain.identity, faults.retry(lambda: self._program.digest), *parts)

    def measure(self, trial: Trial) -> Plan[Measurement]:
        names = list(self._jobs) if trial.modules is None else [m.name for m in trial.modules]
        jobs = {name: job for name in names if not isinstance(job := self._jobs[name], Problem)}
        if len(jobs) < len(names):
            unread = (self._jobs[name] for name in names)
            return Measurement(failures=[each for each in unread if isinstance(each, Problem)])
        if trial.trace:
            return (yield from self._trace(trial, jobs))
        result = Measurement()
        result.build = yield from self._build(trial, jobs, result)
        if result.build and trial.check:
            yield from self._checker.check(trial.check, result.build, result)
        return result

    def _build(
        self, trial: Trial, jobs: Mapping[str, tuple[Job, int]], result: Measurement
    ) -> Plan[Build | None]:
        policy = trial.policy or empty_policy(self._toolchain.version, self.corpus.kind)
        if trial.threshold is not None:
            options = (f"-inline-threshold={trial.threshold}",)
            policy = dataclasses.replace(policy, tuning=policy.tuning._replace(options=options))
        tuning = policy.tuning
        if not tuning.fits(self.corpus.kind):  # It steps aside, with its flags.
            policy = dataclasses.replace(policy, tuning=tuning._replace(extra=ExtraFlags()))
        if (extra := policy.tuning.extra).needs_sources:
            reason = f"{extra} needs the sources. Extract the build with --build_command."
            result.failures.append(Problem(self.corpus.name, None, reason))
            return None
        key = digest(_network(policy), StoredTuning.of(policy.tuning), trial.linked, *jobs)
        if build := self._builds.get(key):
            return build
        optimized = trial.like.optimized if trial.like else None
        objects = yield from self._compile(policy, jobs, result)
        if result.failures:
            return None
        size = sum(each.size for each in objects.values())
        if not trial.linked:
            return Build(size, objects, size, policy, linked=False)
        link = Link.of(self._program, {name: each.file for name, each in objects.items()})
        kind, arguments = policy.tuning.kind_in(self.corpus.kind), link.recipe.arguments
        recipe = dataclasses.replace(link.recipe, kind=kind, arguments=arguments + extra.for_lld)
        limit = self._steps.cpu_limits.get((None, kind))
        link = dataclasses.replace(link, recipe=recipe, cpu_limit=limit, optimized=optimized)
        file = self._scratch.policy(policy)
        (call,) = yield [Work(task(Compiler.link_program, link, file, None, True))]
        if (linked := self._steps.outcome(call, (None, kind), result)) is None:
            result.failures.append(Problem.of(self.corpus.name, None, call.exception()))
            return None
        native = [] if kind.has_lto else [each.survey for each in objects.values()]
        survey = Survey.merged([linked.survey, *(each for each in native if each.functions)])
        self._layout = self._layout or layout_of(linked.binary, linked.regions, linked.relaxation)
        total, usage = footprint(linked.binary, self._layout, linked.relaxation)
        build = Build(
            size=total,
            objects=objects,
            object_size=linked.object_size + size,
            policy=policy,
            binary=(binary := self._scratch.store(linked.binary)),
            image=binary,
            usage=usage,
            survey=survey,
            weights=weigh([survey.functions], linked.places),
            pieces=linked.pieces,
            optimized=self._scratch.store(linked.optimized) if linked.optimized else None,
            is_rough=bool(optimized),
        )
        return build if optimized else self._builds.setdefault(key, build)

    def _compile(
        self, policy: Policy, jobs: Mapping[str, tuple[Job, int]], result: Measurement
    ) -> Plan[dict[str, Object]]:
        def keep(name: str, call: Call[Any]) -> Object | Problem:
            if (compiled := self._steps.outcome(call, (name, edited[name].kind), result)) is None:
                return Problem.of(self.corpus.name, name, call.exception() or Exception())
            stored = self._scratch.store(compiled.object_file)
            return Object(stored, compiled.size, keys[name], compiled.survey)

        def work(name: str) -> Work:
            job = edited[name]
            job = dataclasses.replace(job, cpu_limit=self._steps.cpu_limits.get((name, job.kind)))
            start = task(Compiler.survey, job, self._scratch.policy(policy))
            return Work(start, functools.partial(keep, name), jobs[name][1])

        edited = {name: _with_flags(job, policy.tuning) for name, (job, _) in jobs.items()}
        keys = self._keys(policy, edited)
        return (yield from self._steps.compile(keys, work, result))

    def _keys(self, policy: Policy, jobs: Mapping[str, Job]) -> dict[str, str]:
        """For each module, a key for all of the policy that its compile can feel."""
        symbols: defaultdict[str, set[str]] = defaultdict(set)
        for symbol in () if policy.tuning.has_lto else policy.tuning.symbols:
            for name in self._holders(symbol):
                symbols[name].add(symbol)
        network, keys = _network(policy), {}
        whole = policy.tuning.for_symbols(()) if policy.tuning.has_lto else policy.tuning
        for name, job in jobs.items():
            tuning = whole.for_symbols(symbols[name])
            advisors = network * bool(policy.layers), tuning.eviction, tuning.priority
            asked = (
                advisors if policy.is_hosted and tuning.decides_in_compile(job.kind, name) else ()
            )
            flags = tuning.compile_flags(job.kind, name)
            keys[name] = digest(flags, asked, job.kind, tuning.extra.for_bitcode)
        return keys

    def _trace(self, trial: Trial, jobs: Mapping[str, tuple[Job, int]]) -> Plan[Measurement]:
        link = Link.of(self._program)
        if not self.corpus.kind.has_lto:
            ((job, cost),) = jobs.values()
            job = dataclasses.replace(job, link=link if trial.policy else None)
            return (yield from steps.trace(trial, job, cost, self._scratch))
        if trial.policy and trial.policy.tuning.prelink_options:
            result = Measurement()
            # Held, since the next round's traces need the same objects.
            self._traced = objects = yield from self._compile(trial.policy, jobs, result)
            if result.failures:
                return result
            link = Link.of(self._program, {name: each.file for name, each in objects.items()})
        cost = sum(cost for _, cost in jobs.values())
        return (yield from steps.trace(trial, link, cost, self._scratch))


def _with_flags(job: Job, tuning: Tuning) -> Job:
    if not tuning.extra:
        return job
    command = Command(job.command.arguments + tuning.extra.for_bitcode, job.command.is_cc1)
    return dataclasses.replace(job, command=command, kind=tuning.kind_in(job.kind))


def _network(policy: Policy) -> str:
    weights = (array.tobytes() for layer in policy.layers for array in layer)
    return digest(policy.skips_c, policy.cautious, *policy.features, *weights)
