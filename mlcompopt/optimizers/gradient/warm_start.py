"""Tries inlining thresholds and a rival policy on a sample, and records the best threshold."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.objective import total_reduction
from mlcompopt.measure.trial import Build
from mlcompopt.measure.worker import Decisions, Exploration
from mlcompopt.optimizers.gradient.failures import Failures
from mlcompopt.optimizers.gradient.languages import TrainingSet
from mlcompopt.optimizers.gradient.links import trial_of
from mlcompopt.optimizers.gradient.settings import WarmStart
from mlcompopt.optimizers.protocol import Batch, Steps
from mlcompopt.toolchains.policy import Policy

_MAX_SAMPLES = 10
_PHASE = "warm_start"


@dataclass(frozen=True)
class Demonstrations:
    """What the heuristic did with a sample of the modules."""

    reductions: dict[int, float]
    """For each threshold, how much smaller than with the default the sample was once linked."""
    decisions: list[Decisions]
    compiles: int
    rival_wins: bool = False
    """Whether the rival made the sample smaller than the default and all thresholds did."""


def best_threshold(reductions: Mapping[int, float]) -> int | None:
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
    """Runs the warm start's compiles. Slow set-up can overlap them, as `meanwhile`."""

    settings: WarmStart
    failures: Failures
    rival: Policy | None = None
    meanwhile: Callable[[], object] | None = None
    vocabulary: str = ""

    def record(self, training_set: TrainingSet, seed: int) -> Steps[Demonstrations]:
        compiles = 0
        for sample in itertools.islice(samples(training_set, self.settings, seed), _MAX_SAMPLES):
            compiles += len(sample) * (len(self.settings.thresholds) + 2 + bool(self.rival))
            gains = yield from self._sweep(sample)
            reductions = {key: gain for key, gain in gains.items() if isinstance(key, int)}
            best = best_threshold(reductions)
            teacher = best if best is not None and reductions[best] > 0 else None
            if shown := (yield from self._demonstrate(sample, teacher)):
                wins = self.rival is not None and gains.get(self.rival, 0) > max(
                    [0, *reductions.values()]
                )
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

    def _sweep(self, sample: Sequence[Module]) -> Steps[dict[int | Policy, float]]:
        """The reduction under each threshold and under the rival, but for those that fail."""
        groups, baselines = yield from self._baselines(sample)
        contenders: list[int | Policy] = [*dict.fromkeys(self.settings.thresholds)]
        contenders += filter(None, [self.rival])
        trials = [
            trial_of(
                group, linked=base.linked, **{"threshold" if isinstance(c, int) else "policy": c}
            )
            for c in contenders
            for group, base in zip(groups, baselines, strict=True)
        ]
        batch = Batch(trials, _PHASE, label="Trying thresholds", meanwhile=self.meanwhile)
        results, gains = iter((yield batch)), {}
        for contender in contenders:
            own = list(zip(baselines, results, strict=False))
            costs = [(base.size, r.build.size) for base, r in own if r.build and not r.failures]
            if own and len(costs) == len(own):
                gains[contender] = total_reduction(costs)
        return gains

    def _baselines(self, sample: Sequence[Module]) -> Steps[tuple[list[list[Module]], list[Build]]]:
        """The modules that compile, by corpus. They go first, so a hang is waited for only once."""
        while True:
            by_corpus: dict[object, list[Module]] = {}
            for module in (each for each in sample if each not in self.failures.modules):
                by_corpus.setdefault(module.storage, []).append(module)
            groups, known = list(by_corpus.values()), len(self.failures.modules)
            results = yield Batch(list(map(trial_of, groups)), _PHASE, label="Compiling a sample")
            for group, result in zip(groups, results, strict=True):
                # Modules for several targets can't be linked, and can still be learnt from.
                for problem in (p for p in result.failures if p.module or not result.build):
                    for module in [m for m in group if m.name == problem.module] or group:
                        self.failures.add(module, problem.error)
            if len(self.failures.modules) == known:
                return groups, [result.build for result in results if result.build]

    def _demonstrate(self, sample: list[Module], threshold: int | None) -> Steps[list[Decisions]]:
        sample = [module for module in sample if module not in self.failures.modules]
        trials = [
            trial_of([module], threshold=threshold, trace=Exploration(), vocabulary=self.vocabulary)
            for module in sample
        ]
        results = yield Batch(trials, _PHASE, label="Watching the heuristic", updates=True)
        for module, result in zip(sample, results, strict=True):
            for problem in result.failures:
                self.failures.add(module, problem.error)
        return [result.decisions for result in results if result.decisions]
