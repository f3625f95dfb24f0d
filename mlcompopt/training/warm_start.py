"""Tries a few inlining thresholds on a sample of the corpus, and records the best one's answers."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcompopt.compilation import Compiler, Decisions, Job
from mlcompopt.corpus import Corpus, Module
from mlcompopt.errors import UserError
from mlcompopt.lending import Scheduler
from mlcompopt.llvm import object_size
from mlcompopt.pool import PoolError, SharedFile
from mlcompopt.reporting import Progress
from mlcompopt.training.calls import Failures, task
from mlcompopt.training.settings import WarmStart

_MAX_SAMPLES = 10

_Sample = list[tuple[Module, Job]]


@dataclass(frozen=True)
class Lesson:
    """What the heuristic had to teach."""

    reductions: dict[int, float]
    """For each threshold, how much smaller than with the default the sample was once linked."""
    demonstrations: list[Decisions]
    compiles: int


def best_threshold(reductions: dict[int, float]) -> int | None:
    return max(reductions, key=reductions.__getitem__, default=None)


@dataclass(frozen=True)
class Tutor:
    """Runs the warm start's compiles."""

    settings: WarmStart
    scheduler: Scheduler
    failures: Failures
    progress: Progress
    scratch: Path

    def teach(
        self, corpora: Sequence[Corpus], seed: int, meanwhile: Callable[[], object]
    ) -> Lesson:
        """`meanwhile` is called as compiles finish, so that slow set-up can overlap them."""
        compiles = 0
        for sample in itertools.islice(self._samples(corpora, seed), _MAX_SAMPLES):
            compiles += len(sample) * (len(self.settings.thresholds) + 2)
            reductions = self._sweep(sample, meanwhile)
            best = best_threshold(reductions)
            teacher = best if best is not None and reductions[best] > 0 else None
            if shown := self._demonstrate(sample, teacher):
                return Lesson(reductions, shown, compiles)
        if self.failures.modules:
            raise UserError(
                f"No training module both compiles and has calls to inline. {self.failures.last}\n"
                "`mlcompopt check` tells what is wrong with the corpus."
            )
        raise UserError(
            "The inliner asked nothing about the training modules, so there is nothing to learn. "
            "Check that they are built at -Oz or -Os; `mlcompopt check` tells."
        )

    def _samples(self, corpora: Sequence[Corpus], seed: int) -> Iterator[_Sample]:
        """Seeded samples of bounded cost, largest module first. Giants come only at the end."""
        modules = [module for corpus in corpora for module in corpus.modules]
        giants: _Sample = []
        sizes: dict[Module, int] = {}
        sample: _Sample = []
        for index in np.random.default_rng(seed).permutation(len(modules)).tolist():
            module = modules[index]
            try:
                sizes[module], job = module.byte_size(), Job.of(module)
            except UserError as error:
                self.failures.add(module, error)
                continue
            (giants if sizes[module] > self.settings.max_bytes / 4 else sample).append(
                (module, job)
            )
            total = sum(sizes[member] for member, _ in sample)
            if len(sample) >= self.settings.modules or total >= self.settings.max_bytes:
                yield sorted(sample, key=lambda entry: -sizes[entry[0]])
                sample = []
        if sample:
            yield sorted(sample, key=lambda entry: -sizes[entry[0]])
        for giant in sorted(giants, key=lambda entry: sizes[entry[0]]):
            yield [giant]

    def _sweep(self, sample: _Sample, meanwhile: Callable[[], object]) -> dict[int, float]:
        thresholds = [None, *dict.fromkeys(self.settings.thresholds)]
        trials = list(itertools.product(sample, thresholds))
        tasks = [task(Compiler.compile_plain, job, threshold) for (_, job), threshold in trials]
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            self.progress.bar("Trying thresholds", len(tasks)) as update,
        ):
            for done, (index, call) in enumerate(self.scheduler.run(tasks), 1):
                if compiled := self.failures.result(call, trials[index][0][0]):
                    Path(folder, f"{index}.o").write_bytes(compiled.object_file)
                meanwhile()
                update(done)
            programs: defaultdict[tuple[Path, int | None], list[SharedFile]] = defaultdict(list)
            for index, ((module, _), threshold) in enumerate(trials):
                if module not in self.failures.modules:
                    file = SharedFile(Path(folder, f"{index}.o"))
                    programs[module.layout.path, threshold].append(file)
            sizes = self._link(programs)
        totals = {t: sum(size for key, size in sizes.items() if key[1] == t) for t in thresholds}
        default = totals[None]
        return {t: 1 - totals[t] / default for t in thresholds if t is not None and default}

    def _link(
        self, programs: dict[tuple[Path, int | None], list[SharedFile]]
    ) -> dict[tuple[Path, int | None], int]:
        keys = list(programs)
        sizes = {}
        unlinkable = set()
        for index, call in self.scheduler.run([task(Compiler.link, programs[key]) for key in keys]):
            try:
                sizes[keys[index]] = call.result()
            except (UserError, PoolError):
                unlinkable.add(keys[index][0])
        # A corpus of several targets can't be linked, yet it can be learnt from.
        for key in keys:
            if key[0] in unlinkable:
                sizes[key] = sum(object_size(Path(f.path).read_bytes()) for f in programs[key])
        return sizes

    def _demonstrate(self, sample: _Sample, threshold: int | None) -> list[Decisions]:
        sample = [(module, job) for module, job in sample if module not in self.failures.modules]
        tasks = [task(Compiler.demonstrate, job, threshold) for _, job in sample]
        shown = {}
        with self.progress.bar("Watching the heuristic", len(tasks)) as update:
            for done, (index, call) in enumerate(self.scheduler.run(tasks), 1):
                if decisions := self.failures.result(call, sample[index][0]):
                    shown[index] = decisions
                update(done)
        return [shown[index] for index in sorted(shown)]
