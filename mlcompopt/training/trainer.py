"""The algorithm's state, and its two kinds of step: the warm start and a round."""

import ctypes
import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.corpus import Corpus
from mlcompopt.lending import Scheduler
from mlcompopt.llvm import Toolchain
from mlcompopt.policy import Policy
from mlcompopt.pool import CpuPlan, ResourceProfiler, SharedFile
from mlcompopt.reporting import Progress
from mlcompopt.training.calls import Failures
from mlcompopt.training.checkpoint import Checkpoint, Header
from mlcompopt.training.collector import Collector
from mlcompopt.training.folder import SCRATCH
from mlcompopt.training.languages import choose_material
from mlcompopt.training.learner import Learner
from mlcompopt.training.replay import Replay
from mlcompopt.training.settings import Collection, Learning, WarmStart
from mlcompopt.training.teacher import teacher_logits
from mlcompopt.training.warm_start import Tutor, best_threshold

_log = logging.getLogger(__name__)

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Run:
    """What to train on, where and for how long. The three settings come from gin by default."""

    root_dir: Path
    toolchain: Toolchain
    corpora: Sequence[Corpus]
    validation_corpora: Sequence[Corpus]
    test_corpora: Sequence[Corpus]
    time_budget: float
    seed: int
    cpus: CpuPlan
    warm_start: WarmStart = dataclasses.field(default_factory=WarmStart)  # type: ignore[arg-type]
    collection: Collection = dataclasses.field(default_factory=Collection)  # type: ignore[arg-type]
    learning: Learning = dataclasses.field(default_factory=Learning)  # type: ignore[arg-type]


class Trainer:
    """Nothing that it learns depends on timing, on the workers or on validation."""

    def __init__(
        self, run: Run, learner: Learner, scheduler: Scheduler, profiler: ResourceProfiler
    ) -> None:
        self._run, self._learner = run, learner
        self._scheduler, self._profiler = scheduler, profiler
        self._failures = Failures()
        self._material = choose_material(run.corpora, run.learning.skip_c)
        collection = run.collection
        if self._material.mostly_c:
            collection = dataclasses.replace(collection, temperature=collection.c_temperature)
        self._collector = Collector(
            collection, scheduler, self._material.corpora, self._failures, run.seed
        )
        self._replay = Replay(
            len(run.toolchain.features), run.learning.window, run.learning.sharing
        )
        self._origin = f"{run.toolchain.identity} {self._collector.fingerprint}"
        self.step = self.compiles = 0
        self.thresholds: dict[int, float] = {}

    @property
    def threshold(self) -> int | None:
        return best_threshold(self.thresholds)

    def policy(self) -> Policy:
        policy = self._learner.policy(self.step, self._material.mostly_c)
        return dataclasses.replace(policy, skips_c=self._material.skips_c)

    def warm_start(self, progress: Progress) -> Metrics:
        run, material = self._run, self._material
        scratch = run.root_dir / SCRATCH
        tutor = Tutor(run.warm_start, self._scheduler, self._failures, progress, scratch)
        with self._profiler.phase("warm_start"):
            # TensorFlow takes seconds to load, which the workers needn't wait for.
            lesson = tutor.teach(
                material.corpora, run.seed, meanwhile=lambda: self._learner.network
            )
            self.thresholds, self.compiles = lesson.reductions, lesson.compiles
            bonus = 0 if material.mostly_c else run.warm_start.last_call_bonus
            examples = teacher_logits(lesson.demonstrations, bonus)
            with self._scheduler.trainer_busy():
                return {**self._learner.imitate(*examples)}

    def train_round(self, deadline: float) -> Metrics | None:
        """Collects and updates. Gives None, having learnt nothing, if `deadline` comes first."""
        started = time.monotonic()
        snapshot = self._run.root_dir / SCRATCH / f"policy-{self.step}.json"
        snapshot.write_bytes(self.policy().to_bytes())
        with self._profiler.phase("collect"):
            collected = self._collector.collect(SharedFile(snapshot), self.step, deadline)
        if collected is None:
            return None
        snapshot.unlink()
        updating = time.monotonic()
        with self._profiler.phase("update"), self._scheduler.trainer_busy():
            self._replay.add(collected.flips, collected.new_modules)
            metrics = self._learner.update(*self._replay.examples(), self.step + 1)
            _return_free_memory()
        self.step += 1
        self.compiles += collected.compiles
        default_size = collected.default_size
        return {
            "failed": collected.failed,
            "reduction": 1 - collected.greedy_size / default_size if default_size else None,
            "flips": sum(len(flips.actions) for flips in collected.flips),
            **metrics,
            "collect_seconds": updating - started,
            "update_seconds": time.monotonic() - updating,
        }

    def checkpoint(self, elapsed_seconds: float) -> Checkpoint:
        header = Header(
            step=self.step,
            compiles=self.compiles,
            elapsed_seconds=elapsed_seconds,
            features=list(self._learner.features),
            hidden_layers=list(self._run.learning.hidden_layers),
            thresholds={str(threshold): gain for threshold, gain in self.thresholds.items()},
            origin=self._origin,
        )
        parts = {
            "learner": self._learner.state(),
            "collector": self._collector.state(),
            "replay": self._replay.state(),
        }
        return Checkpoint(header, parts)

    def restore(self, checkpoint: Checkpoint) -> None:
        header = checkpoint.header
        self.step, self.compiles = header.step, header.compiles
        self.thresholds = {int(threshold): gain for threshold, gain in header.thresholds.items()}
        self._learner.restore(checkpoint.parts["learner"])
        if header.origin == self._origin:
            self._collector.restore(checkpoint.parts["collector"])
            self._replay.restore(checkpoint.parts["replay"])
        else:
            _log.warning(
                "The compiler or the training modules have changed since the last round. "
                "The network is kept, and its examples are collected afresh."
            )


def _return_free_memory() -> None:
    """glibc would keep an update's working arrays, which grow with the window, for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
