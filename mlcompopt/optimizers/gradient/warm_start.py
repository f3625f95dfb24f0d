"""Tries inlining thresholds and a rival policy on a sample, and records the best threshold."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module
from mlcompopt.corpus.reader import Layout
from mlcompopt.measure.worker import Compiled, Compiler, Decisions, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.optimizers.gradient.calls import Failures, plain_task, task
from mlcompopt.optimizers.gradient.languages import TrainingSet
from mlcompopt.optimizers.gradient.settings import WarmStart
from mlcompopt.pool import SharedFile
from mlcompopt.run.frame import RunFrame
from mlcompopt.run.lending import Task

_MAX_SAMPLES = 10

_Sample = list[tuple[Module, Job | Link]]
_Inliner = int | SharedFile | None
"""A threshold, a policy, or the default."""


@dataclass(frozen=True)
class Demonstrations:
    """What the heuristic did with a sample of the modules."""

    reductions: dict[int, float]
    """For each threshold, how much smaller than with the default the sample was once linked."""
    decisions: list[Decisions]
    compiles: int
    rival_wins: bool = False
    """Whether the rival made the sample smaller than the default and all thresholds did."""


def best_threshold(reductions: dict[int, float]) -> int | None:
    return max(reductions, key=reductions.__getitem__, default=None)


def samples(training_set: TrainingSet, settings: WarmStart, seed: int) -> Iterator[list[Module]]:
    """Seeded samples of bounded cost, largest module first. Giants come only at the end."""
    modules, sizes = training_set.modules, training_set.sizes
    order = np.random.default_rng(seed).permutation(len(modules)).tolist()
    modules = [modules[index] for index in order if modules[index] in sizes]
    if not modules:
        return
    # A size that is typical of the corpus, by modules or by bytes, makes no giant.
    ranked = np.sort([sizes[module] for module in modules])
    by_bytes = ranked[np.searchsorted(ranked.cumsum(), ranked.sum() * 0.75)]
    usual = max(ranked[len(ranked) // 2], min(by_bytes, settings.max_bytes))
    limit = max(settings.max_bytes / 4, usual)
    sample: list[Module] = []
    for module in (module for module in modules if sizes[module] <= limit):
        sample.append(module)
        if len(sample) >= settings.modules or sum(sizes[m] for m in sample) >= settings.max_bytes:
            yield sorted(sample, key=lambda member: -sizes[member])
            sample = []
    if sample:
        yield sorted(sample, key=lambda member: -sizes[member])
    for giant in sorted((m for m in modules if sizes[m] > limit), key=sizes.__getitem__):
        yield [giant]


@dataclass(frozen=True)
class Demonstrator:
    """Runs the warm start's compiles."""

    settings: WarmStart
    frame: RunFrame
    failures: Failures
    rival: SharedFile | None = None

    def record(
        self, training_set: TrainingSet, seed: int, meanwhile: Callable[[], object]
    ) -> Demonstrations:
        """`meanwhile` is called as compiles finish, so that slow set-up can overlap them."""
        compiles = 0
        for sample in itertools.islice(self._samples(training_set, seed), _MAX_SAMPLES):
            compiles += len(sample) * (len(self.settings.thresholds) + 2 + bool(self.rival))
            gains = self._sweep(sample, meanwhile)
            reductions = {key: gain for key, gain in gains.items() if isinstance(key, int)}
            best = best_threshold(reductions)
            teacher = best if best is not None and reductions[best] > 0 else None
            if shown := self._demonstrate(sample, teacher):
                wins = gains.get(self.rival, 0) > max([0, *reductions.values()])
                return Demonstrations(reductions, shown, compiles, wins)
        if self.failures.modules:
            raise UserError(
                f"No training module both compiles and has calls to inline. {self.failures.last}\n"
                "`mlcompopt check` tells what is wrong with the corpus."
            )
        raise UserError(
            "The inliner asked nothing about the training modules, so there is nothing to learn. "
            "Check that they are built at -Oz or -Os; `mlcompopt check` tells."
        )

    def _samples(self, training_set: TrainingSet, seed: int) -> Iterator[_Sample]:
        for modules in samples(training_set, self.settings, seed):
            yield [(module, job) for module in modules if (job := self.failures.job(module))]

    def _sweep(self, sample: _Sample, meanwhile: Callable[[], object]) -> dict[_Inliner, float]:
        inliners: list[_Inliner] = [None, *dict.fromkeys(self.settings.thresholds)]
        inliners += filter(None, [self.rival])
        trials = list(itertools.product(sample, inliners))
        with (
            tempfile.TemporaryDirectory(dir=self.frame.folder.scratch) as folder,
            self.frame.progress.bar("Trying thresholds", len(trials)) as update,
        ):
            done, results = itertools.count(1), dict[int, int]()
            # The default goes first, so that a module that hangs is waited for only once.
            for tuned in (False, True):
                tasks = {
                    index: self.failures.unless_hung(module, _trial(job, inliner))
                    for index, ((module, job), inliner) in enumerate(trials)
                    if (inliner is not None) == tuned and module not in self.failures.modules
                }
                indices = list(tasks)
                for place, call in self.frame.run(list(tasks.values())):
                    index = indices[place]
                    (module, _), inliner = trials[index]
                    if isinstance(inliner, SharedFile) and call.exception():
                        inliners = [each for each in inliners if each is not inliner]
                    elif (result := self.failures.result(call, module)) is not None:
                        results[index] = result.size
                        if isinstance(result, Compiled):
                            Path(folder, f"{index}.o").write_bytes(result.object_file)
                    if tuned:
                        meanwhile()
                    update(next(done))
            groups: defaultdict[tuple[Layout, _Inliner], dict[Module, int]] = defaultdict(dict)
            for index, ((module, _), inliner) in enumerate(trials):
                if module not in self.failures.modules and inliner in inliners:
                    groups[module.layout, inliner][module] = index
            sizes = {key: sum(results[i] for i in group.values()) for key, group in groups.items()}
            sizes |= self._link(groups, Path(folder))
        totals = {t: sum(size for key, size in sizes.items() if key[1] == t) for t in inliners}
        default = totals[None]
        return {t: 1 - totals[t] / default for t in inliners if t is not None and default}

    def _link(
        self, groups: Mapping[tuple[Layout, _Inliner], Mapping[Module, int]], folder: Path
    ) -> dict[tuple[Layout, _Inliner], int]:
        """The linked sizes, but for a corpus of several targets, which can still be learnt from."""
        tasks: dict[tuple[Layout, _Inliner], Task[Any]] = {}
        for key, group in groups.items():
            objects = {m.name: SharedFile(folder / f"{index}.o") for m, index in group.items()}
            if (program := key[0].program) is None:
                tasks[key] = task(Compiler.link, list(objects.values()))
            elif not program.recipe.kind.has_lto:
                tasks[key] = task(Compiler.link_program, Link.of(program, objects))
        keys = list(tasks)
        calls = {keys[index]: call for index, call in self.frame.run(list(tasks.values()))}
        unlinkable = {key[0] for key, call in calls.items() if call.exception()}
        return {
            key: call.result().size if key[0].program else call.result()
            for key, call in calls.items()
            if key[0] not in unlinkable
        }

    def _demonstrate(self, sample: _Sample, threshold: int | None) -> list[Decisions]:
        sample = [(module, job) for module, job in sample if module not in self.failures.modules]
        tasks = [task(Compiler.demonstrate, job, threshold) for _, job in sample]
        shown = {}
        with self.frame.progress.bar("Watching the heuristic", len(tasks)) as update:
            for done, (index, call) in enumerate(self.frame.run(tasks), 1):
                if decisions := self.failures.result(call, sample[index][0]):
                    shown[index] = decisions
                update(done)
        return [shown[index] for index in sorted(shown)]


def _trial(job: Job | Link, inliner: _Inliner) -> Task[Any]:
    if not isinstance(inliner, SharedFile):
        return plain_task(job, inliner)
    if isinstance(job, Link):
        return task(Compiler.link_program, job, inliner)
    return task(Compiler.compile, job, inliner)
