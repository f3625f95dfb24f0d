"""A round of training compiles: which modules, and what their episodes taught."""

import contextlib
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcompopt.compilation import Compiler, Episode, Exploration, Job
from mlcompopt.corpus import Corpus
from mlcompopt.errors import UserError
from mlcompopt.lending import Scheduler, Task
from mlcompopt.pool import SharedFile
from mlcompopt.training.calls import Failures, task
from mlcompopt.training.replay import Arrays, Flips, symbols_of
from mlcompopt.training.settings import Collection

_UNSEEN, _SILENT = -1, -2
_PLAIN, _GREEDY = -1, 0
_MAX_BARREN_ROUNDS = 50
_LEAST_SAMPLES = 2
_MAX_VISITS = 4
_SIZED_MODULES = 500


@dataclass
class Round:
    """What a round collected, in an order that doesn't depend on timing."""

    compiles: int = 0
    failed: int = 0
    default_size: int = 0
    greedy_size: int = 0
    flips: list[Flips] = field(default_factory=list)
    new_modules: list[NDArray[np.int64]] = field(default_factory=list)


@dataclass
class _Visit:
    """One module's compiles in a round."""

    index: int
    default_size: int
    greedy: Episode | None = None
    explored: dict[int, Episode] = field(default_factory=dict)
    flips: dict[int, Flips] = field(default_factory=dict)


class Collector:
    """Goes through the modules in seeded laps, so a corpus's bytes all get the same attention."""

    def __init__(
        self,
        settings: Collection,
        scheduler: Scheduler,
        corpora: Sequence[Corpus],
        failures: Failures,
        seed: int,
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._failures = failures
        self._seed = seed
        self._modules = [module for corpus in corpora for module in corpus.modules]
        self._corpus_of = np.repeat(np.arange(len(corpora)), [len(c.modules) for c in corpora])
        self._lap = np.repeat(np.arange(len(self._modules)), _visits(corpora)[self._corpus_of])
        names = "\0".join(module.name for module in self._modules)
        self.fingerprint = hashlib.sha256(names.encode(errors="surrogateescape")).hexdigest()
        self._default_sizes = np.full(len(self._modules), _UNSEEN, np.int32)
        self._drawn = 0
        self._order = -1, np.zeros(0, np.int64)
        self._barren_rounds = 0

    def collect(self, policy: SharedFile, step: int, deadline: float) -> Round | None:
        """Compiles each of the round's modules greedily, and then with exploration.

        Gives None if `time.monotonic()` passes `deadline` first.
        """
        visits, plan = self._plan(policy, step)
        result = Round(compiles=len(plan))
        running = self._scheduler.run([entry[2] for entry in plan])
        with contextlib.closing(running):
            for number, call in running:
                if time.monotonic() > deadline:
                    return None
                visit, kind, _ = plan[number]
                value = self._failures.result(call, self._modules[visit.index], kind <= _GREEDY)
                if value is None:
                    result.failed += 1
                elif kind == _PLAIN:
                    visit.default_size = value.size
                elif kind == _GREEDY:
                    visit.greedy = value
                else:
                    visit.explored[kind] = value
                while visit.greedy and visit.explored:
                    kind, explored = visit.explored.popitem()
                    corpus = int(self._corpus_of[visit.index])
                    visit.flips[kind] = Flips.between(visit.greedy, explored, corpus)
        for visit in visits:
            self._conclude(visit, result)
        self._barren_rounds = 0 if result.greedy_size else self._barren_rounds + 1
        if self._barren_rounds >= _MAX_BARREN_ROUNDS:
            raise UserError(
                f"No training module compiles any more. {self._failures.last}\n"
                "Check the corpus and the free disk space, then run the command again."
            )
        return result

    def state(self) -> Arrays:
        return {"default_sizes": self._default_sizes, "drawn": np.array(self._drawn)}

    def restore(self, state: Arrays) -> None:
        self._default_sizes, self._drawn = state["default_sizes"], int(state["drawn"])

    def _plan(
        self, policy: SharedFile, step: int
    ) -> tuple[list[_Visit], list[tuple[_Visit, int, Task[Any]]]]:
        settings = self._settings
        ready = []
        for index in self._draw():
            module = self._modules[index]
            try:
                if module not in self._failures.modules:
                    ready.append((module.byte_size(), index, Job.of(module)))
            except UserError as error:
                self._failures.add(module, error)
        visits = []
        plan: list[tuple[_Visit, int, Task[Any]]] = []
        for size, index, job in sorted(ready, reverse=True):  # Long first, for a short tail.
            visit = _Visit(index, int(self._default_sizes[index]))
            visits.append(visit)
            plan.append((visit, _GREEDY, task(Compiler.explore, job, policy, Exploration())))
            affordable = max(settings.bytes_per_module // max(size, 1), _LEAST_SAMPLES)
            for kind in range(1, min(settings.samples_per_module, affordable) + 1):
                seed = int(
                    np.random.SeedSequence([self._seed, step, index, kind]).generate_state(1)[0]
                )
                exploration = Exploration(
                    seed, settings.explored_share, settings.flip_floor, settings.temperature
                )
                plan.append((visit, kind, task(Compiler.explore, job, policy, exploration)))
            if visit.default_size == _UNSEEN:
                plan.append((visit, _PLAIN, task(Compiler.compile_plain, job)))
        return visits, plan

    def _draw(self) -> list[int]:
        """The next modules, without repeats or any that are known to ask nothing."""
        wanted = min(self._settings.modules_per_round, np.sum(self._default_sizes != _SILENT))
        chosen: dict[int, None] = {}
        while len(chosen) < wanted:
            lap, place = divmod(self._drawn, len(self._lap))
            if self._order[0] != lap:
                self._order = (
                    lap,
                    np.random.default_rng([self._seed, lap, 1]).permutation(self._lap),
                )
            self._drawn += 1
            if self._default_sizes[index := int(self._order[1][place])] != _SILENT:
                chosen[index] = None
        return list(chosen)

    def _conclude(self, visit: _Visit, result: Round) -> None:
        if visit.greedy is None or visit.default_size == _UNSEEN:
            return
        if self._default_sizes[visit.index] == _UNSEEN:
            result.new_modules.append(symbols_of(visit.greedy, int(self._corpus_of[visit.index])))
        self._default_sizes[visit.index] = visit.default_size if visit.greedy.decisions else _SILENT
        result.default_size += visit.default_size
        result.greedy_size += visit.greedy.size
        result.flips += [visit.flips[kind] for kind in sorted(visit.flips)]


def _visits(corpora: Sequence[Corpus]) -> NDArray[np.int64]:
    """How often a lap visits each corpus. Small ones come up more, lest large ones drown them."""
    totals = np.ones(len(corpora))
    for number, corpus in enumerate(corpora):
        stride = len(corpus.modules) // _SIZED_MODULES + 1
        for module in corpus.modules[::stride]:
            with contextlib.suppress(UserError):
                totals[number] += module.byte_size() * stride
    return np.array(np.sqrt(totals.max() / totals).round().clip(max=_MAX_VISITS), np.int64)
