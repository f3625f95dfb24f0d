"""A round of training compiles: which modules, and what their episodes taught."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.store import digest
from mlcompopt.measure.worker import Compiler, Episode, Exploration, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.optimizers.gradient.calls import Failures, plain_task, task
from mlcompopt.optimizers.gradient.epochs import Epochs
from mlcompopt.optimizers.gradient.languages import TrainingSet
from mlcompopt.optimizers.gradient.probes import plan
from mlcompopt.optimizers.gradient.replay import Arrays, Flips
from mlcompopt.optimizers.gradient.settings import Collection
from mlcompopt.pool import Call, CallTimeoutError, SharedFile
from mlcompopt.run.lending import Task
from mlcompopt.toolchains import faults

_UNSEEN, _SILENT = -1, -2
_PLAIN, _GREEDY = -1, 0
_MAX_BARREN_BATCHES = 50
_LEAST_SAMPLES = 2
_LINK_SAMPLES = 4
_NO_REMARKS = (
    "clang's optimisation remarks don't match its inlining decisions, so nothing can be learnt "
    "from them. Delete any remark options with FlagEdits.delete, or try another compiler."
)


@dataclass
class Round:
    """What a round collected, in an order that doesn't depend on timing."""

    compiles: int = 0
    failed: int = 0
    default_size: int = 0
    greedy_size: int = 0
    flips: list[Flips] = field(default_factory=list)


@dataclass
class _Visit:
    """One module's compiles in a round."""

    index: int
    position: int
    job: Job | Link
    byte_size: int
    default_size: int
    greedy: Episode | None = None
    flips: dict[int, Flips] = field(default_factory=dict)


class Collector:
    """Takes the next modules that work, so a round is the same whichever were known to fail."""

    def __init__(
        self,
        settings: Collection,
        run: faults.RunTasks,
        training_set: TrainingSet,
        failures: Failures,
        seed: int,
    ) -> None:
        self._settings, self._run, self._failures, self._seed = settings, run, failures, seed
        self._modules, self._sizes = training_set.modules, training_set.sizes
        self._epochs = Epochs(training_set, seed)
        names = "\0".join(module.name for module in self._modules)
        self.fingerprint = hashlib.sha256(names.encode(errors="surrogateescape")).hexdigest()
        self._default_sizes = np.full(len(self._modules), _UNSEEN, np.int32)
        self._keys = np.zeros(len(self._modules), np.int64)
        self._drawn = 0

    def collect(self, policy: SharedFile, step: int, deadline: float) -> Round | None:
        """Compiles each of the round's modules greedily, and then with exploration.

        Gives None if `time.monotonic()` passes `deadline` first.
        """
        result, upcoming, batches = Round(), self._upcoming(), 0
        done: list[_Visit] = []
        while done or batches < _MAX_BARREN_BATCHES:
            lacking = self._settings.modules_per_round - len(done)
            if not (visits := [visit for _, visit in zip(range(lacking), upcoming, strict=False)]):
                break
            batches += 1
            ranked = sorted(visits, key=_rank)  # Long first, for a short tail.
            for stage in (self._first_tasks, functools.partial(self._probing_tasks, step)):
                tasks = [(visit, *each) for visit in ranked for each in stage(visit, policy)]
                result.compiles += len(tasks)
                with contextlib.closing(self._run([entry[2] for entry in tasks])) as calls:
                    for number, call in calls:
                        if time.monotonic() > deadline:
                            return None
                        result.failed += call.exception() is not None
                        self._take(*tasks[number][:2], call)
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
        now, _ = faults.read_each(readable, lambda index: _key(self._modules[index]))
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
                if job := self._failures.job(module):
                    default_size = int(self._default_sizes[index])
                    yield _Visit(index, position, job, self._sizes[module], default_size)
            position += 1

    def _first_tasks(self, visit: _Visit, policy: SharedFile) -> Iterator[tuple[int, Task[Any]]]:
        guarded = functools.partial(self._failures.unless_hung, self._modules[visit.index])
        yield _GREEDY, guarded(task(Compiler.explore, visit.job, policy, Exploration()))
        if visit.default_size == _UNSEEN:
            yield _PLAIN, guarded(plain_task(visit.job))

    def _probing_tasks(
        self, step: int, visit: _Visit, policy: SharedFile
    ) -> Iterator[tuple[int, Task[Any]]]:
        if not visit.greedy or not visit.greedy.decisions or visit.default_size == _UNSEEN:
            return
        settings, module = self._settings, self._modules[visit.index]
        least = _LINK_SAMPLES if isinstance(visit.job, Link) else _LEAST_SAMPLES
        affordable = max(settings.bytes_per_module // max(visit.byte_size, 1), least)
        rng = np.random.default_rng([self._seed, step, visit.index])
        planned = plan(visit.greedy, min(settings.samples_per_module, affordable), settings, rng)
        for kind, exploration in enumerate(planned, 1):
            probing = task(Compiler.explore, visit.job, policy, exploration)
            yield kind, self._failures.unless_hung(module, probing, decisive=False)

    def _take(self, visit: _Visit, kind: int, call: Call[Any]) -> None:
        module = self._modules[visit.index]
        if error := call.exception():
            if kind == _PLAIN or (kind == _GREEDY and isinstance(error, CallTimeoutError)):
                self._failures.add(module, error)
            elif kind == _GREEDY:
                self._failures.name(module, error)
        elif kind == _PLAIN:
            visit.default_size = call.result().size
        elif kind != _GREEDY:
            assert visit.greedy is not None
            corpus = int(self._epochs.corpus_of[visit.index])
            visit.flips[kind] = Flips.between(visit.greedy, call.result(), corpus)
        elif call.result().decisions and not call.result().sites.any():
            self._failures.name(module, _NO_REMARKS)
        else:
            visit.greedy = call.result()

    def _conclude(self, visit: _Visit, result: Round) -> None:
        index, greedy = visit.index, visit.greedy
        assert greedy is not None
        if self._default_sizes[index] == _UNSEEN:
            self._keys[index] = faults.retry(lambda: _key(self._modules[index]))
        self._default_sizes[index] = visit.default_size if greedy.decisions else _SILENT
        result.default_size += visit.default_size
        result.greedy_size += greedy.size
        result.flips += [visit.flips[kind] for kind in sorted(visit.flips)]


def _rank(visit: _Visit) -> tuple[int, int]:
    return -visit.byte_size, -visit.index


def _key(module: Module) -> int:
    """Stands for a module's content, its command and its program's link."""
    link = [module.layout.program.digest] if module.layout.program else []
    return int(digest(module.digest(), module.command(), *link)[:15], 16)
