"""Scores a policy against the baseline, as a `Report`. Validation and `evaluate` both come here."""

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.measure.breakdown import parts_of
from mlcompopt.measure.changes import changed_functions, grown_frames
from mlcompopt.measure.evaluator import Evaluator
from mlcompopt.measure.fitting import Units, changed_units, dead_entries
from mlcompopt.measure.guards.builds import BinaryGuards, as_in_baseline
from mlcompopt.measure.guards.stack import STACK, StackDepth
from mlcompopt.measure.objective import Bytes, Objective, name_of
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import (
    NO_POLICY,
    THRESHOLD,
    CorpusCost,
    Lead,
    ModuleSizes,
    ProgramReport,
    Report,
    Sizes,
    bootstrap_interval,
    by_name,
    extremes,
)
from mlcompopt.measure.speed import Instructions
from mlcompopt.measure.store import DiskCache, digest
from mlcompopt.measure.suitability import mismatch, own_build
from mlcompopt.measure.trial import Build, Measurement, Problem, Trial
from mlcompopt.measure.work import Executor, Plan
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.elf import program_size
from mlcompopt.toolchains.foreign import FunctionPolicy
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.validation.attribution import Attribution, with_functions
from mlcompopt.validation.statistics import lead_of

_LISTED_VIOLATIONS = 10

_log = logging.getLogger(__name__)


class Fitted(NamedTuple):
    """A program that policies are made on. Its builds are shared with the optimizer."""

    evaluator: Evaluator
    baseline: Measurement | None = None


class Scorer:
    """Scores one policy after another, and repeats no work whose result it already knows."""

    def __init__(
        self,
        executor: Executor,
        toolchain: Toolchain,
        held_out: HeldOut,
        objective: Objective,
        cache: Path,
        scratch: Path,
        fitted: Sequence[Fitted] = (),
    ) -> None:
        self._executor, self._held_out, self._objective = executor, held_out, objective
        self._corpora, self._fitted = held_out.corpora, bool(fitted)
        given = {each.evaluator.corpus.path: each.evaluator for each in fitted}
        self._known = {each.evaluator: each.baseline for each in fitted}
        self._evaluators = {
            name: given.get(corpus.path) or Evaluator(corpus, toolchain, scratch, DiskCache(cache))
            for name, corpus in self._corpora.items()
        }
        self._baselines: dict[str, Build] = {}
        self._check_seconds: dict[str, float | None] = {}
        self._left_out: list[Problem] = []
        self._tuned: dict[int, dict[str, Build]] = {}
        self._held: Sequence[Measurement] = ()
        self._attributions: dict[str, Attribution] = {}
        self._tuned_costs: dict[int, dict[str, CorpusCost]] = {}
        self._key, self._expected = "", 0
        self._started, self._has_reported = time.monotonic(), False

    def start_clock_for(self, policy: Policy) -> None:
        """The next report's seconds count from now.

        An empty policy's build is the baseline, so if it comes first it gets that one's seconds.
        """
        config = policy.config
        is_empty = not policy.has_network and config == Configuration(config.build, gcc=config.gcc)
        if self._has_reported or not is_empty:
            self._started = time.monotonic()
            self._executor.reset_seconds()

    def prepare(self, threshold: int | None, policies: int = 1) -> str:
        """Measures what is missing of the baselines. Returns a key for all that is scored.

        The progress counts on so many `policies` to follow.
        """
        is_tuned = threshold is None or threshold in self._tuned
        if baselines := [self._key != "", is_tuned].count(False):
            self._executor.expect(self._held_out.modules * (baselines + policies))
            self._expected = policies
        if not self._key:
            self._measure_baselines()
        if threshold is not None and not is_tuned:
            results = self._measure(None, threshold)
            problems = [each for result in results.values() for each in result.failures]
            _warn(problems, f"fails at threshold {threshold}, and counts at its default size there")
            builds = self._builds(results)
            if not self._objective.workload:  # That isn't run under a threshold.
                self._tuned_costs[threshold] = self._costs(builds)
            self._tuned[threshold] = builds
        return self._key

    def score(self, policy: Policy, threshold: int | None, explains_all: bool = False) -> Report:
        """What fails under the policy counts at its default size, so the totals stay alike.

        With `explains_all`, each module that grew gets its functions, and not just those listed.
        """
        key = self.prepare(threshold)
        if self._expected:
            self._expected -= 1
        else:
            self._executor.expect(self._held_out.modules)
        results = self._measure(policy, None)
        builds, tuned = self._builds(results), {} if threshold is None else self._tuned[threshold]
        failures = [each for result in results.values() for each in result.failures]
        _warn(failures, f"fails under the policy of round {policy.step}")
        sizes = {
            name: _sizes(self._baselines[name], b, tuned.get(name)) for name, b in builds.items()
        }
        by_module = [row for name, build in builds.items() for row in self._by_module(name, build)]
        grown = [each for each in by_module if each.growth > 0]
        explained = self._explained(grown if explains_all else extremes(by_module)[0], builds)
        by_module = [explained.get((each.corpus, each.module), each) for each in by_module]
        grew, shrank = extremes(by_module)
        costs, self._has_reported = self._costs(builds), True
        reused = sum(result.reused for result in results.values())
        return Report(
            step=policy.step,
            corpora=sizes,
            threshold=threshold,
            reduction_interval=bootstrap_interval(by_module),
            grew_most=grew,
            shrank_most=shrank,
            failed=len(failures),
            failures=by_name(failures),
            left_out=len(self._left_out),
            left_out_modules=by_name(self._left_out),
            overlapping=self._held_out.overlapping,
            unlinked=[name for name, build in self._baselines.items() if not build.linked],
            compiled=sum(each.modules for each in sizes.values()) - reused,
            reused=reused,
            active_seconds=self._executor.active_seconds,
            paused_seconds=self._executor.paused_seconds,
            cpu_seconds=self._executor.cpu_seconds,
            wall_seconds=time.monotonic() - self._started,
            policy_digest=digest(policy.to_bytes()),
            basis=key,
            by_module=by_module,
            programs={
                name: self._program_report(name, policy, builds[name], results[name])
                for name, corpus in self._corpora.items()
                if corpus.program_name
            },
            unmodelled=self._held_out.unmodelled,
            fitted=self._fitted,
            for_speed=isinstance(self._objective.metric, Instructions),
            dead_entries=self._dead_entries(policy, builds),
            entries=policy.config.count_entries(),
            is_function=isinstance(policy, FunctionPolicy),
            metric=name_of(self._objective.metric),
            ranked=costs,
            against=self._leads(costs, threshold),
            grown=len(grown),
            queued_seconds=self._executor.queued_seconds,
        )

    def remedies(self, policy: Policy) -> dict[str, bool]:
        """The answers that would take back the inlining by which it breaks a guard."""
        baselines = {name: each for name, each in self._baselines.items() if each.program}
        evaluators = [self._evaluators[name] for name in baselines]
        workload = self._objective.workload
        plans = [e.measure(Trial(e.corpus.path, policy, workload=workload)) for e in evaluators]
        self._held = self._executor.carry_out(plans)  # So that scoring it builds nothing again.
        answers: dict[str, bool] = {}
        for baseline, result in zip(baselines.values(), self._held, strict=True):
            if build := result.build:
                broken = self._objective.violations(baseline, build)
                answers |= as_in_baseline(broken, baseline, build)
        return answers

    def _measure_baselines(self) -> None:
        """That settles which modules are scored."""
        check, settings = self._objective.check, self._objective.settings

        def plan(evaluator: Evaluator) -> Plan[Measurement]:
            trial = Trial(evaluator.corpus.path, check=check, workload=self._objective.workload)
            return self._known.get(evaluator) or (yield from evaluator.measure(trial))

        plans = list(map(plan, self._evaluators.values()))
        results = dict(zip(self._evaluators, self._executor.carry_out(plans), strict=True))
        baselines, problems, estimates, programs = {}, list[Problem](), [], []
        for name, result in results.items():
            corpus, evaluator = self._corpora[name], self._evaluators[name]
            if corpus.program_name:
                baselines[name] = own_build(corpus, result)
                key = evaluator.fingerprint(baselines[name])
                programs.append(digest(key, *settings) if settings else key)
                continue
            problems += _renamed(result.failures, name)
            if result.build and result.build.objects:
                baselines[name] = result.build
                estimates.append((evaluator.fingerprint(result.build), result.build.linked))
        left_out = [problem for problem in problems if problem.module]
        if left_out and not estimates:
            raise UserError(
                f"No held-out module compiles without a policy. {left_out[0].subject}: "
                f"{left_out[0].error}\n`mlcompopt check` says what is wrong with a corpus."
            )
        _warn(left_out, "fails without a policy, and is left out of the score")
        unlinked = [problem for problem in problems if not problem.module]
        _warn(unlinked, "fails, so object sizes stand in for its linked sizes")
        self._baselines, self._left_out = baselines, left_out
        self._check_seconds = {name: result.check_seconds for name, result in results.items()}
        metric = self._objective.metric
        self._attributions = {
            name: Attribution(metric, build, not self._fitted) for name, build in baselines.items()
        }
        is_ours = isinstance(metric, Bytes | Instructions)
        key = digest(*sorted(estimates), *([] if is_ours else [name_of(metric)]))
        self._key = digest(key, *sorted(programs)) if programs else key

    def _measure(self, policy: Policy | None, threshold: int | None) -> dict[str, Measurement]:
        def plan(name: str, baseline: Build) -> Plan[Measurement]:
            evaluator, objective = self._evaluators[name], self._objective
            workload = objective.workload if policy else None
            trial = Trial(
                evaluator.corpus.path, policy, threshold, fallback=baseline, workload=workload
            )
            result = yield from evaluator.measure(trial)
            if result.build is baseline:
                result.check_seconds = self._check_seconds[name]
            elif policy and result.build and result.build.program:
                broken = objective.violations(baseline, result.build)
                result.failures += (Problem(name, each.guard, each.message) for each in broken)
                if objective.check and not broken:
                    checked = dataclasses.replace(trial, check=objective.check)
                    result = yield from evaluator.measure(checked)
            result.failures = _renamed(result.failures, name)
            return result

        plans = [plan(*each) for each in self._baselines.items()]
        return dict(zip(self._baselines, self._executor.carry_out(plans), strict=True))

    def _builds(self, results: Mapping[str, Measurement]) -> dict[str, Build]:
        return {name: result.build or self._baselines[name] for name, result in results.items()}

    def _costs(self, builds: Mapping[str, Build]) -> dict[str, CorpusCost]:
        plans = [self._attributions[name].cost_of(build) for name, build in builds.items()]
        return dict(zip(builds, self._executor.carry_out(plans), strict=True))

    def _leads(self, costs: Mapping[str, CorpusCost], threshold: int | None) -> dict[str, Lead]:
        if self._fitted:
            return {}
        leads = {NO_POLICY: lead_of(costs.values())}
        if threshold is not None and threshold in self._tuned_costs:
            leads[THRESHOLD] = lead_of(costs.values(), self._tuned_costs[threshold].values())
        return leads

    def _explained(
        self, grown: Sequence[ModuleSizes], builds: Mapping[str, Build]
    ) -> dict[tuple[str, str], ModuleSizes]:
        plans = [with_functions(m, self._baselines[m.corpus], builds[m.corpus]) for m in grown]
        return {(each.corpus, each.module): each for each in self._executor.carry_out(plans)}

    def _by_module(self, name: str, build: Build) -> list[ModuleSizes]:
        corpus, baseline = self._corpora[name], self._baselines[name]
        if (
            any(each.policy and each.policy.config.has_lto for each in (baseline, build))
            and build.program
        ):
            # Its modules have no machine code of their own.
            return [ModuleSizes(name, corpus.program_name, baseline.object_size, build.object_size)]
        return [
            ModuleSizes(name, module, baseline.objects[module].size, each.size)
            for module, each in build.objects.items()
        ]

    def _program_report(
        self, name: str, policy: Policy, build: Build, result: Measurement
    ) -> ProgramReport:
        baseline, guards = self._baselines[name], self._objective.guards
        broken = [] if build is baseline else self._objective.violations(baseline, build)
        names = [n for g in guards if isinstance(g, BinaryGuards) for n in g.names(baseline)]
        stacks = (g for g in (*guards, *self._objective.limits) if isinstance(g, StackDepth))
        names += [STACK] if any(each.limit(build) is not None for each in stacks) else []
        corpus, config = self._corpora[name], policy.config
        assert corpus.program is not None
        then = config.verification.programs.get(corpus.program.name)
        is_reached = config.is_fitted and not mismatch(config, corpus)
        changed = changed_units(config, corpus, self._units(name, build)) if is_reached else []
        return ProgramReport(
            guards=[n for n in names if result.build and all(n != each.guard for each in broken)],
            others={
                n: (m.cost(baseline), m.cost(build)) for n, m in self._objective.others.items()
            },
            violations=[each.message for each in broken[:_LISTED_VIOLATIONS]],
            name=corpus.program.name,
            kind=corpus.kind,
            overflow=build.overflow,
            functions=changed_functions(baseline, build),
            frames=grown_frames(baseline, build),
            default_check_seconds=self._check_seconds[name],
            check_seconds=result.check_seconds,
            default_usage=baseline.usage,
            usage=build.usage,
            image_size=build.image.path.stat().st_size if build.image else 0,
            section_size=program_size(build.program.binary.path.read_bytes())
            if build.program
            else 0,
            parts=parts_of(build),
            verified_sizes=(then.default_size, then.size) if then and then.size else None,
            changed_sources=changed,
        )

    def _units(self, name: str, build: Build) -> Units:
        return self._evaluators[name].units(build.start or (build if build.program else None))

    def _dead_entries(self, policy: Policy, builds: Mapping[str, Build]) -> list[str]:
        config = policy.config
        if not (config.symbols or config.file_options or config.exempt_files):
            return []
        reached = (name for name, corpus in self._corpora.items() if not mismatch(config, corpus))
        corpora = [(self._corpora[name], self._units(name, builds[name])) for name in reached]
        return dead_entries(config, corpora) if corpora else []


def _sizes(baseline: Build, build: Build, tuned: Build | None) -> Sizes:
    return Sizes(
        modules=len(baseline.objects),
        default_size=baseline.object_size,
        policy_size=build.object_size,
        threshold_size=tuned.object_size if tuned else None,
        default_linked_size=baseline.size,
        policy_linked_size=build.size,
        threshold_linked_size=tuned.size if tuned else None,
    )


def _renamed(problems: Sequence[Problem], corpus: str) -> list[Problem]:
    """Two corpora may have folders of one name, which a report tells apart."""
    return [dataclasses.replace(problem, corpus=corpus) for problem in problems]


def _warn(problems: Sequence[Problem], consequence: str) -> None:
    if problems:
        first, *rest = by_name(problems)[:5]
        others = [problem.subject for problem in rest] + (["..."] if problems[5:] else [])
        also = f"\nLikewise {len(problems) - 1} more: {', '.join(others)}" if rest else ""
        _log.warning("%s %s: %s%s", first.subject, consequence, first.error, also)
