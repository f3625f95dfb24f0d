"""A round of training compiles: which modules, and what their episodes taught."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.store import digest
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.worker import Episode, Exploration
from mlcompopt.measure.worker.exploration import CallKey
from mlcompopt.optimizers.gradient.epochs import Epochs
from mlcompopt.optimizers.gradient.failures import Failures
from mlcompopt.optimizers.gradient.languages import TrainingSet
from mlcompopt.optimizers.gradient.links import WholeProgram, trial_of
from mlcompopt.optimizers.gradient.probes import plan, under
from mlcompopt.optimizers.gradient.replay import Arrays, Comparison
from mlcompopt.optimizers.gradient.settings import Collection
from mlcompopt.optimizers.protocol import Batch, Steps
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.policy import Policy

_UNSEEN, _SILENT = -1, -2
_MAX_BARREN_BATCHES = 50
_LEAST_SAMPLES = 2
_LINK_SAMPLES = 4
_NO_REMARKS = (
    "clang's optimisation remarks don't match its inlining decisions, so nothing can be learnt "
    "from them. Delete any remark options with FlagEdits.delete, or try another compiler."
)


class Guide(Protocol):
    """Knows better answers than the policy's, from which a round then explores."""

    def answers(self, module: int, greedy: Episode) -> Mapping[CallKey, bool]: ...

    def gains(self, comparison: Comparison) -> bool: ...


@dataclass
class Collected:
    """What a round collected, in an order that doesn't depend on timing."""

    compiles: int = 0
    failed: int = 0
    default_size: int = 0
    greedy_size: int = 0
    comparisons: list[Comparison] = field(default_factory=list)


@dataclass
class _Visit:
    """One module's compiles in a round."""

    index: int
    position: int
    module: Module
    byte_size: int
    default_size: int
    greedy: Episode | None = None
    start: Episode | None = None
    """What the probes depart from: the greedy compile, or a better one under `answers`."""
    answers: Mapping[CallKey, bool] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)


class Collector:
    """Takes the next modules that work, so a round is the same whichever were known to fail."""

    def __init__(
        self,
        settings: Collection,
        training_set: TrainingSet,
        failures: Failures,
        seed: int,
    ) -> None:
        self._settings, self._failures, self._seed = settings, failures, seed
        self._modules, self._sizes = training_set.modules, training_set.sizes
        self._epochs = Epochs(training_set, seed)
        self._corpora = {corpus.path: corpus for corpus in training_set.corpora}
        names = "\0".join(module.name for module in self._modules)
        self.fingerprint = hashlib.sha256(names.encode(errors="surrogateescape")).hexdigest()
        self._default_sizes = np.full(len(self._modules), _UNSEEN, np.int32)
        self._keys = np.zeros(len(self._modules), np.int64)
        self._drawn = 0

    def collect(
        self, policy: Policy, step: int, deadline: float, guide: Guide | None = None
    ) -> Steps[Collected]:
        """Compiles each of the round's modules greedily, and then with exploration."""
        result, upcoming, batches = Collected(), self._upcoming(), 0
        done: list[_Visit] = []
        while done or batches < _MAX_BARREN_BATCHES:
            lacking = self._settings.modules_per_round - len(done)
            if not (visits := [visit for _, visit in zip(range(lacking), upcoming, strict=False)]):
                break
            batches += 1
            greedy = [
                trial_of([visit.module], policy=policy, trace=Exploration()) for visit in visits
            ]
            first = yield Batch(greedy, "collect", deadline)
            for visit, measurement in zip(visits, first, strict=True):
                self._take_greedy(visit, measurement)
            guided = (yield from self._follow(guide, visits, policy, deadline)) if guide else ()
            probes = [(v, trial) for v in visits for trial in self._probes(v, policy, step)]
            second = yield Batch([trial for _, trial in probes], "collect", deadline, updates=True)
            for (visit, trial), measurement in zip(probes, second, strict=True):
                self._take_probe(visit, trial, measurement)
            result.compiles += len(first) + len(guided) + len(second)
            result.failed += sum(bool(each.failures) for each in (*first, *guided, *second))
            done += [visit for visit in visits if visit.greedy and visit.default_size != _UNSEEN]
        if not done:
            raise UserError(
                f"No training module is left to learn from. {self._failures.last}\n"
                "`mlcompopt check` tells what is wrong with a corpus."
            )
        self._drawn = done[-1].position + 1
        for visit in sorted(done, key=_rank):
            self._conclude(visit, result)
        return result

    def state(self) -> Arrays:
        drawn = np.array(self._drawn)
        return {"default_sizes": self._default_sizes, "keys": self._keys, "drawn": drawn}

    def restore(self, state: Arrays) -> bool:
        """Refuses the state if a module that it has seen has other content or another command."""
        sizes = state["default_sizes"]
        seen = np.flatnonzero(sizes != _UNSEEN).tolist()
        readable = [index for index in seen if self._modules[index] in self._sizes]
        now, _ = faults.read_each(readable, self._key)
        keys = state.get("keys", self._keys).copy()
        for index, key in now.items():
            if keys[index] not in (0, key):  # The first checkpoints had no keys.
                return False
            keys[index] = key
        self._default_sizes, self._keys, self._drawn = sizes, keys, int(state["drawn"])
        return True

    def _upcoming(self) -> Iterator[_Visit]:
        """The next modules, without repeats or any that are known to fail or to ask nothing."""
        passed = self._default_sizes == _SILENT
        left, position = int(np.sum(~passed)), self._drawn
        while left:
            if not passed[index := self._epochs[position]]:
                passed[index], left = True, left - 1
                module = self._modules[index]
                if module not in self._failures.modules:
                    default_size = int(self._default_sizes[index])
                    yield _Visit(index, position, module, self._sizes[module], default_size)
            position += 1

    def _take_greedy(self, visit: _Visit, measurement: Measurement) -> None:
        if (episode := measurement.episode) is None:
            leave_out = self._failures.add if measurement.timed_out else self._failures.name
            leave_out(visit.module, measurement.failures[0].error)
        elif episode.decisions and not episode.sites.any():
            self._failures.name(visit.module, _NO_REMARKS)
        else:
            visit.greedy = visit.start = episode

    def _follow(
        self, guide: Guide, visits: list[_Visit], policy: Policy, deadline: float
    ) -> Steps[Sequence[Measurement]]:
        """Compiles with the guide's answers where the policy's differ, and keeps the better."""
        differing = []
        for visit in visits:
            if visit.greedy and visit.greedy.decisions:
                answers = guide.answers(visit.index, visit.greedy)
                if (start := under(answers, visit.greedy)).flipped.any():
                    differing.append((visit, visit.greedy, answers))
                else:
                    visit.start, visit.answers = start, answers
        trials = [
            trial_of([visit.module], policy=policy, trace=Exploration(planned=answers))
            for visit, _, answers in differing
        ]
        results = (yield Batch(trials, "collect", deadline)) if trials else ()
        for (visit, greedy, answers), result in zip(differing, results, strict=True):
            if result.episode and guide.gains(self._compare(visit, greedy, result.episode)):
                visit.start, visit.answers = under(answers, result.episode), answers
        return results

    def _compare(self, visit: _Visit, before: Episode, after: Episode) -> Comparison:
        corpus = int(self._epochs.corpus_of[visit.index])
        visit.comparisons.append(Comparison(visit.index, corpus, before, after))
        return visit.comparisons[-1]

    def _probes(self, visit: _Visit, policy: Policy, step: int) -> Iterator[Trial]:
        """The explored compiles, and on the first visit the baseline."""
        settings, is_link = self._settings, isinstance(visit.module, WholeProgram)
        if visit.default_size == _UNSEEN and visit.module not in self._failures.modules:
            yield trial_of([visit.module], linked=is_link)
        if visit.start and visit.start.decisions:
            least = _LINK_SAMPLES if is_link else _LEAST_SAMPLES
            affordable = max(settings.bytes_per_module // max(visit.byte_size, 1), least)
            rng = np.random.default_rng([self._seed, step, visit.index])
            count = min(settings.samples_per_module, affordable)
            for probe in plan(visit.start, count, settings, rng):
                exploration = Exploration(planned={**visit.answers, **probe.planned})
                yield trial_of([visit.module], policy=policy, trace=exploration)

    def _take_probe(self, visit: _Visit, trial: Trial, measurement: Measurement) -> None:
        if measurement.episode and visit.start:
            self._compare(visit, visit.start, under(visit.answers, measurement.episode))
        elif measurement.failures and not trial.trace:
            self._failures.add(visit.module, measurement.failures[0].error)
        elif measurement.build:
            visit.default_size = measurement.build.size

    def _conclude(self, visit: _Visit, result: Collected) -> None:
        index, greedy = visit.index, visit.greedy
        assert greedy is not None
        if self._default_sizes[index] == _UNSEEN:
            self._keys[index] = faults.retry(lambda: self._key(index))
        self._default_sizes[index] = visit.default_size if greedy.decisions else _SILENT
        result.default_size += visit.default_size
        result.greedy_size += greedy.size
        result.comparisons += visit.comparisons

    def _key(self, index: int) -> int:
        """Stands for a module's content, its command and its program's link."""
        module = self._modules[index]
        corpus = self._corpora[module.storage.path]
        link = [corpus.link_digest] if corpus.program else []
        return int(digest(module.digest(), module.command(), *link)[:15], 16)


def _rank(visit: _Visit) -> tuple[int, int]:
    return -visit.byte_size, -visit.index
