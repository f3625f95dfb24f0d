"""Runs the compiles and links of validation, and keeps count of their failures and their time."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlcompopt.corpus import Module
from mlcompopt.measure.report import Problem, by_name
from mlcompopt.measure.store import Stored
from mlcompopt.measure.worker import Compiled, Compiler, Job
from mlcompopt.pool import Call, SharedFile, Worker
from mlcompopt.run.lending import Task
from mlcompopt.toolchains import faults

_log = logging.getLogger(__name__)
T = TypeVar("T")

OnProgress = Callable[[int, int], None]
"""Takes the number of compiles done, and their total."""


@dataclass(frozen=True, eq=False, slots=True)
class HeldModule:
    """A held-out module."""

    corpus: str
    module: Module
    key: str
    """Stands for the module's content, its command and the compiler."""
    cost: int


@dataclass(frozen=True)
class Build:
    """An object for each scored module, and the size of each corpus that could be linked."""

    objects: Mapping[HeldModule, Stored]
    linked: Mapping[str, int]

    @functools.cached_property
    def corpora(self) -> dict[str, tuple[Stored, ...]]:
        return by_corpus(self.objects)

    def size(self, corpus: str) -> int:
        return sum(stored.size for stored in self.corpora[corpus])

    def linked_size(self, corpus: str) -> int:
        return self.linked[corpus] if corpus in self.linked else self.size(corpus)


def by_corpus(objects: Mapping[HeldModule, Stored]) -> dict[str, tuple[Stored, ...]]:
    groups: dict[str, list[Stored]] = {}
    for entry, stored in objects.items():
        groups.setdefault(entry.corpus, []).append(stored)
    return {name: tuple(group) for name, group in groups.items()}


class Builder:
    """Starts the longest work first. What fails by its own fault joins the caller's `problems`."""

    def __init__(self, run: faults.RunTasks) -> None:
        self.progress: OnProgress | None = None
        self.active_seconds = self.paused_seconds = self.cpu_seconds = 0.0
        self._run = run
        self._done = self._total = 0

    def expect(self, compiles: int) -> None:
        """Starts the progress anew."""
        self._done, self._total = 0, compiles

    def advance(self, compiles: int) -> None:
        self._done += compiles
        if progress := self.progress:
            progress(self._done, self._total)

    def reset_seconds(self) -> None:
        self.active_seconds = self.paused_seconds = self.cpu_seconds = 0.0

    def compile(
        self,
        entries: Sequence[HeldModule],
        submit: Callable[[Worker, Job], Call[Compiled]],
        problems: list[Problem],
    ) -> Iterator[tuple[HeldModule, Compiled]]:
        def start(entry: HeldModule, worker: Worker) -> Call[Compiled]:
            return submit(worker, Job.of(entry.module))

        order = sorted(entries, key=lambda entry: -entry.cost)
        for index, outcome in self._outcomes([functools.partial(start, e) for e in order]):
            entry = order[index]
            self.advance(1)
            if isinstance(outcome, BaseException):
                problems.append(Problem.of(entry.corpus, entry.module.name, outcome))
            else:
                yield entry, outcome

    def link(
        self, corpora: Mapping[str, Sequence[Stored]], problems: list[Problem]
    ) -> dict[str, int]:
        """Links each corpus on its own."""

        def start(name: str, worker: Worker) -> Call[int]:
            return worker.submit(Compiler.link, [SharedFile(o.path) for o in corpora[name]])

        order = sorted(corpora, key=lambda name: -len(corpora[name]))
        sizes = {}
        for index, outcome in self._outcomes([functools.partial(start, name) for name in order]):
            if isinstance(outcome, BaseException):
                problems.append(Problem.of(order[index], None, outcome))
            else:
                sizes[order[index]] = outcome
        return sizes

    def settle(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, Call[T]]]:
        """Runs any other tasks of validation, and counts their time."""
        with contextlib.closing(faults.settle(self._run, tasks)) as calls:
            for index, call in calls:
                self.active_seconds += call.timing.running_seconds
                self.paused_seconds += call.timing.paused_seconds
                self.cpu_seconds += call.timing.cpu_seconds
                yield index, call

    def _outcomes(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T | BaseException]]:
        return ((index, call.exception() or call.result()) for index, call in self.settle(tasks))


def warn(problems: Sequence[Problem], consequence: str) -> None:
    if problems:
        first, *rest = by_name(problems)[:5]
        others = [problem.subject for problem in rest] + ["..."] * (len(problems) > 5)
        also = f"\nLikewise {len(problems) - 1} more: {', '.join(others)}" if rest else ""
        _log.warning("%s %s: %s%s", first.subject, consequence, first.error, also)
