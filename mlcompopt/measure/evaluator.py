"""Measures a corpus under a policy. It reruns only the steps whose inputs or commands changed."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from mlcompopt.corpus import Corpus, Module
from mlcompopt.corpus.library import with_library
from mlcompopt.corpus.tools import toolchain_in
from mlcompopt.measure import fitting
from mlcompopt.measure.checker import Checker
from mlcompopt.measure.compiling import Compiles, parts_of
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.linking import Estimates, Links
from mlcompopt.measure.store import DiskCache, Scratch, digest, network_key
from mlcompopt.measure.suitability import mismatch
from mlcompopt.measure.trial import Build, Measurement, Object, Problem, Trial
from mlcompopt.measure.work import Executor, Plan, Work, task
from mlcompopt.measure.worker import Builder
from mlcompopt.measure.worker.episodes import EPISODE_PASSES
from mlcompopt.pool import CallTimeoutError
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Configuration, Kind, Verification
from mlcompopt.toolchains.extra_flags import ExtraFlags, RebuiltMember
from mlcompopt.toolchains.foreign import ForeignPolicy
from mlcompopt.toolchains.llvm.versions import require_size_pipelines
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

Measure = Callable[[Sequence[Trial]], list[Measurement]]
"""Such as `Evaluators.measure`."""

_SECTIONS = ExtraFlags(("-ffunction-sections",))


class Evaluator:
    """An `Executor` carries its plans out. Several threads may each have plans under way."""

    def __init__(
        self, corpus: Corpus, toolchain: Toolchain, scratch: Path, cache: DiskCache | None = None
    ) -> None:
        self.corpus, self._toolchain = corpus, (toolchain := toolchain_in(corpus, toolchain))
        self._empty, self._scratch = toolchain.empty_policy(corpus.kind), Scratch(scratch)
        self._jobs = Jobs(corpus, toolchain)
        self._compiles = Compiles(corpus, toolchain, self._jobs, self._scratch, cache)
        self._links = Links(corpus, self._jobs, self._scratch)
        self._estimates = Estimates(corpus.name, cache)
        self._checker = Checker(corpus.name, corpus.program_name)
        self._builds = weakref.WeakValueDictionary[str, Build]()
        self._baseline: Build | None = None
        self._units: dict[ExtraFlags, fitting.Units] = {}
        self._extend = functools.partial(
            Evaluator, toolchain=toolchain, scratch=scratch, cache=cache
        )
        self._extended: dict[tuple[RebuiltMember, ...], Evaluator] = {}
        self._traced: Mapping[Module, Object] = {}

    def fingerprint(self, baseline: Build) -> str:
        """Stands for the modules, commands and tools. Sizes compare only where it is equal."""
        if not self.corpus.program:
            return digest(*(each.key for each in baseline.objects.values()))
        modules = faults.retry(lambda: [module.key() for module in self.corpus.modules])
        return digest(self._toolchain.identity, self.corpus.link_digest, *modules)

    def units(self, start: Build | None) -> fitting.Units:
        """The corpus's sources as a policy records them. `start` is a build without choices."""
        config = start.policy.config if start and start.policy else self._empty.config
        if (own := self._evaluator_of(config)) is not self:
            return own.units(start)
        if (flags := config.extra.for_compiles) not in self._units:
            found = faults.retry(lambda: fitting.units_of(self.corpus, start, config.has_lto))
            self._units[flags] = found
        return self._units[flags]

    def measure(self, trial: Trial) -> Plan[Measurement]:
        result, policy = Measurement(), self._policy_of(trial)
        if trial.trace:
            yield from self._trace(trial, policy, result)
        elif self.corpus.program and trial.linked and trial.modules is None:
            own = self._evaluator_of(policy.config)
            result.build = yield from own._program(policy, trial.like, result)
        else:
            result.build = yield from self._modules(trial, policy, result)
        build, workload = result.build, trial.workload
        if build and build.image and trial.check:
            yield from self._checker.check(trial.check, build, result)
        for each in (build, build.as_compiled) if build and build.image and workload else ():
            if workload and workload not in each.instructions:
                yield from self._checker.count(workload, each, result)
        return result

    def _evaluator_of(self, config: Configuration) -> "Evaluator":
        """A policy that rebuilds the C library has more modules than the corpus."""
        library = config.extra.library
        if (corpus := with_library(self.corpus, library)) is self.corpus:
            return self
        if library not in self._extended:
            self._extended[library] = self._extend(corpus)
        return self._extended[library]

    def _policy_of(self, trial: Trial) -> Policy:
        """A policy for another compiler or kind of build steps aside, as it does in a real
        build.
        """
        empty, policy = self._empty, trial.policy
        if policy is None and trial.threshold is not None:
            options = (f"-inline-threshold={trial.threshold}",)
            return dataclasses.replace(empty, config=empty.config._replace(options=options))
        if policy is None or mismatch(policy.config, self.corpus):
            return empty
        if isinstance(policy, ForeignPolicy):  # It decides wherever a network of ours would.
            config = empty.config._replace(pipeline=self.corpus.kind.network_pipeline)
            return dataclasses.replace(policy, config=config)
        if policy.config.build and policy.config.gcc:  # Its options suit either kind.
            kind = policy.config.kind_in(self.corpus.kind)
            return dataclasses.replace(policy, config=policy.config._replace(build=kind))
        return policy

    def _rebased(self, policy: Policy, start: Build | None) -> Policy:
        config = policy.config
        if not (config.units or config.symbols or config.file_options or config.exempt_files):
            return policy
        units = self.units(start)
        if fitting.is_based_on(config, self.corpus, units):
            return policy
        return dataclasses.replace(policy, config=fitting.rebased(config, self.corpus, units))

    def _program(
        self, policy: Policy, like: Build | None, result: Measurement
    ) -> Plan[Build | None]:
        """The build that the guards compare it with comes first, and is held for as long."""
        flags, start = policy.config.extra.chosen, None
        scope = Verification(policy.config.verification.programs if flags else {})
        bare = self._empty.config._replace(extra=flags, verification=scope)
        bare = bare._replace(build=bare.kind_in(self.corpus.kind))
        first = dataclasses.replace(self._empty, config=bare)
        if _key_of(policy) != _key_of(first):
            if (start := (yield from self._program(first, None, result))) is None:
                return None
            policy = self._rebased(policy, start)
        if build := self._builds.get(key := _key_of(policy)):
            return build
        compiled = None
        if policy.config.outlining:
            without = dataclasses.replace(policy, config=policy.config._replace(outlining=None))
            if (compiled := (yield from self._program(without, None, result))) is None:
                return None
        objects = yield from self._compiles.compile(policy, self.corpus.modules, result, not start)
        if result.failures:
            del result.failures[1:]
            return None
        build = yield from self._links.link(policy, objects, start, like, result)
        if build and compiled:
            build = dataclasses.replace(build, before_outlining=compiled)
        if build and not (start or flags):
            self._baseline = build
        return build if build is None or build.is_rough else self._builds.setdefault(key, build)

    def _modules(self, trial: Trial, policy: Policy, result: Measurement) -> Plan[Build]:
        """Some modules alone, or those of a corpus that has no link of its own."""
        modules, fallback = (
            self.corpus.modules if trial.modules is None else trial.modules,
            trial.fallback,
        )
        if fallback:
            modules = [module for module in modules if module.name in fallback.objects]
        policy = self._rebased(policy, None)
        made = yield from self._compiles.compile(policy, modules, result, trial.policy is None)
        objects = {**(fallback.objects if fallback else {}), **{m.name: o for m, o in made.items()}}
        size, linked = sum(each.size for each in objects.values()), None
        if self.corpus.program and trial.linked and not result.failures:
            linked = yield from self._links.size_with(policy, made, result)
        elif objects and trial.linked and (fallback is None or fallback.linked):
            linked = yield from self._estimates.link(objects, trial.policy is None, result)
            linked = fallback.size if fallback and linked is None else linked
        return Build(size if linked is None else linked, objects, size, policy, linked is not None)

    def _trace(self, trial: Trial, policy: Policy, result: Measurement) -> Plan[None]:
        """Runs the step in which the inliner decides: the one module's compile, or the LTO link."""
        assert trial.trace is not None
        modules = self.corpus.modules if trial.modules is None else trial.modules
        cost = sum(self._compiles.readable(modules, result).values())
        policy = self._rebased(policy, None)
        config, link, name = policy.config, None, None
        if result.failures:
            return
        if self.corpus.program and self.corpus.kind.has_lto:
            if self.corpus.kind.network_pipeline:
                require_size_pipelines(self._toolchain.version)
            if config.prelink_options:  # Held, since the next round's traces need them too.
                self._traced = yield from self._compiles.compile(policy, modules, result, False)
            if not trial.policy:
                config = config._replace(pipeline=self.corpus.kind.network_pipeline)
            files = {m: each.file for m, each in self._traced.items() if config.prelink_options}
            job = self._jobs.link(config, files, EPISODE_PASSES, makes_image=False)
        else:
            (module,), name = modules, modules[0].name
            part = parts_of(config, self.corpus)(module)
            if self.corpus.program:  # Its own flags decide what its link can drop.
                link = self._jobs.link(self._empty.config, {module: None}, makes_image=False)
            elif trial.policy:
                part = part._replace(extra=_SECTIONS)
            job = self._jobs.compile(
                module, part._replace(build=part.build or Kind.NO_LTO), EPISODE_PASSES
            )
        if result.failures:
            return
        if network := self._scratch.network(policy):
            (call,) = yield [
                Work(task(Builder.explore, job, network, trial.trace, link), cost=cost)
            ]
        else:
            (call,) = yield [Work(task(Builder.demonstrate, job, trial.vocabulary), cost=cost)]
        if error := call.exception():
            result.failures.append(Problem.of(self.corpus.name, name, error))
            result.timed_out = isinstance(error, CallTimeoutError)
        elif network:
            result.episode, result.decisions = call.result(), call.result().decisions
        else:
            result.decisions = call.result()


def _key_of(policy: Policy) -> str:
    """Equal for policies that must give the same build of a program."""
    config, scope = policy.config, policy.config.verification
    choices = config._replace(units={}, verification=Verification(), gcc=None)
    if choices == Configuration(config.build) and not policy.has_network:
        return ""
    calls = [unit.calls for unit in config.units.values()] if any(config.answers.values()) else []
    limits = scope.exempt_functions, scope.max_stack_growth
    return digest(network_key(policy), choices, calls, config.is_fitted, limits)


class Evaluators:
    """Those of some corpora, by their paths. Each is made when it is first needed."""

    def __init__(
        self, corpora: Iterable[Corpus], toolchain: Toolchain, scratch: Path, executor: Executor
    ) -> None:
        self.executor = executor
        self._corpora = {corpus.path: corpus for corpus in corpora}
        self._toolchain, self._scratch = toolchain, scratch
        self._made: dict[Path, Evaluator] = {}

    def __getitem__(self, path: Path) -> Evaluator:
        if path not in self._made:
            self._made[path] = Evaluator(self._corpora[path], self._toolchain, self._scratch)
        return self._made[path]

    def measure(self, trials: Sequence[Trial], deadline: float = math.inf) -> list[Measurement]:
        """Measures them side by side. Raises `OutOfTimeError` at the deadline."""
        plans = [self[trial.corpus].measure(trial) for trial in trials]
        return self.executor.carry_out(plans, deadline)
