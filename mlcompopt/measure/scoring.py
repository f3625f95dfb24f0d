"""Scores a policy on held-out corpora. Validation and `evaluate` both come here."""

import dataclasses
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.corpus import Corpus
from mlcompopt.measure.adapting import adapted
from mlcompopt.measure.baseline import Baseline
from mlcompopt.measure.builder import Build, Builder, HeldModule, OnProgress, by_corpus, warn
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.program_scoring import ProgramScorer
from mlcompopt.measure.programs import ProgramBuilder
from mlcompopt.measure.report import (
    ModuleSizes,
    Problem,
    Report,
    Sizes,
    bootstrap_interval,
    by_name,
    extremes,
)
from mlcompopt.measure.store import BaselineCache, Recordings, Stored, digest
from mlcompopt.measure.worker import Compiled, Compiler, Job
from mlcompopt.pool import Call, SharedFile, Worker, WorkerPool
from mlcompopt.run.lending import Scheduler
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Tuning

_log = logging.getLogger(__name__)


def evaluate(
    pool: WorkerPool,
    toolchain: Clang,
    corpora: Sequence[Corpus],
    policy: Policy,
    *,
    threshold: int | None = None,
    training_corpora: Sequence[Corpus] = (),
    progress: OnProgress | None = None,
) -> Report:
    """Scores one policy, with all of a pool of `Compiler` workers."""
    policy.columns(toolchain.features)
    policy, warning = adapted(policy, toolchain)
    for sentence in filter(None, [warning, *(mismatch(policy.tuning, each) for each in corpora)]):
        _log.warning("%s", sentence)
    held_out = HeldOut(corpora, training_corpora)
    builder = Builder(Scheduler(pool, None).run)
    builder.progress = progress
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
        scratch = Path(folder)
        return Scorer(builder, toolchain, held_out, scratch, scratch).score(policy, threshold)


def mismatch(tuning: Tuning, corpus: Corpus) -> str | None:
    """Says what happens if the policy was not made for the corpus's kind of build."""
    if not tuning.fits(corpus.kind) and tuning.build:
        return (
            f"The policy is for a build with {tuning.build.label}, and {corpus.path} has "
            f"{corpus.kind.label}, so it steps aside there."
        )
    if tuning.build is None and corpus.program and corpus.kind.has_lto:
        return f"This policy of format 1 wasn't made for LTO, and may make {corpus.path} larger."
    return None


class Scorer:
    """Scores one policy after another, and compiles nothing whose result it already knows."""

    def __init__(
        self,
        builder: Builder,
        toolchain: Clang,
        held_out: HeldOut,
        cache: Path,
        scratch: Path,
        fitted: Sequence[ProgramScorer] = (),
    ) -> None:
        self._builder, self._toolchain, self._held_out = builder, toolchain, held_out
        self._cache = BaselineCache(cache)
        self._scratch = scratch
        self._recordings = Recordings(scratch)
        self._baseline: Baseline | None = None
        self._latest = Build({}, {})
        self._fitted = bool(fitted)
        given = {scorer.builder.corpus.path: scorer for scorer in fitted}
        self._programs = {
            name: given.get(corpus.path)
            or ProgramScorer(ProgramBuilder(corpus, toolchain, scratch))
            for name, corpus in held_out.programs.items()
        }

    def basis(self, threshold: int | None) -> str:
        """Stands for all that is scored. It takes the baselines to know."""
        basis = self.baseline(threshold).basis
        programs = sorted(scorer.basis for scorer in self._programs.values())
        return digest(basis, *programs) if programs else basis

    def baseline(self, threshold: int | None = None) -> Baseline:
        """Measures whatever is missing of the default and the threshold."""
        tuned = threshold is None or (self._baseline and threshold in self._baseline.tuned)
        modules = len(self._baseline.default.objects) if self._baseline else self._held_out.modules
        self._builder.expect(modules * (1 + (not self._baseline) + (not tuned)))
        if self._baseline is None:
            self._baseline = Baseline(self._builder, self._toolchain, self._held_out, self._cache)
        if threshold is not None and not tuned:
            self._baseline.measure(threshold)
        for scorer in self._programs.values():
            scorer.baseline(self._builder.settle, threshold)
        return self._baseline

    def score(self, policy: Policy, threshold: int | None) -> Report:
        """What fails under the policy counts at its default size, so the totals stay alike."""
        baseline = self.baseline(threshold)
        default, tuned = baseline.default, None if threshold is None else baseline.tuned[threshold]
        started = time.monotonic()
        self._builder.reset_seconds()
        failures: list[Problem] = []
        known = {entry: self._recordings.replay(entry, policy) for entry in default.objects}
        reused = {entry: stored for entry, stored in known.items() if stored}
        self._builder.advance(len(reused))
        fresh = self._compile([entry for entry in known if entry not in reused], policy, failures)
        build = self._link({**default.objects, **reused, **fresh}, default, failures)
        by_module = [
            ModuleSizes(entry.corpus, entry.module.name, default.objects[entry].size, stored.size)
            for entry, stored in build.objects.items()
        ]
        sizes = {name: _sizes(name, default, build, tuned) for name in default.corpora}
        programs = {}
        for name, scorer in self._programs.items():
            scored = scorer.score(policy, threshold, self._builder.settle, failures)
            sizes[name], modules, programs[name] = scored
            by_module += [dataclasses.replace(module, corpus=name) for module in modules]
        warn(failures, f"fails under the policy of round {policy.step}")

        grew, shrank = extremes(by_module)
        return Report(
            step=policy.step,
            corpora=sizes,
            threshold=threshold,
            reduction_interval=bootstrap_interval(by_module),
            grew_most=grew,
            shrank_most=shrank,
            failed=len(failures),
            failures=by_name(failures),
            left_out=len(baseline.left_out),
            left_out_modules=by_name(baseline.left_out),
            overlapping=self._held_out.overlapping,
            unlinked=[name for name in default.corpora if name not in default.linked],
            compiled=sum(each.modules for each in sizes.values()) - len(reused),
            reused=len(reused),
            active_seconds=self._builder.active_seconds,
            paused_seconds=self._builder.paused_seconds,
            cpu_seconds=self._builder.cpu_seconds,
            wall_seconds=time.monotonic() - started,
            policy_digest=digest(policy.to_bytes()),
            basis=self.basis(threshold),
            by_module=by_module,
            programs=programs,
            unmodelled=self._held_out.unmodelled,
            fitted=self._fitted,
        )

    def _compile(
        self, entries: Sequence[HeldModule], policy: Policy, failures: list[Problem]
    ) -> dict[HeldModule, Stored]:
        content = policy.to_bytes()
        path = self._scratch / f"{digest(content)}.json"

        def submit(worker: Worker, job: Job) -> Call[Compiled]:
            return worker.submit(Compiler.compile, job, SharedFile(path))

        try:
            path.write_bytes(content)
            results = self._builder.compile(entries, submit, failures)
            return {
                entry: self._recordings.keep(entry, policy, compiled) for entry, compiled in results
            }
        finally:
            path.unlink(missing_ok=True)

    def _link(
        self, objects: dict[HeldModule, Stored], default: Build, failures: list[Problem]
    ) -> Build:
        corpora, latest = by_corpus(objects), self._latest
        same = {
            name: n for name, n in latest.linked.items() if latest.corpora[name] == corpora[name]
        }
        changed = {name: corpora[name] for name in default.linked if name not in same}
        self._latest = Build(objects, same | self._builder.link(changed, failures))
        return Build(objects, {**default.linked, **self._latest.linked})


def _sizes(corpus: str, default: Build, policy: Build, tuned: Build | None) -> Sizes:
    return Sizes(
        modules=len(default.corpora[corpus]),
        default_size=default.size(corpus),
        policy_size=policy.size(corpus),
        threshold_size=tuned.size(corpus) if tuned else None,
        default_linked_size=default.linked_size(corpus),
        policy_linked_size=policy.linked_size(corpus),
        threshold_linked_size=tuned.linked_size(corpus) if tuned else None,
    )
