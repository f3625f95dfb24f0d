"""The algorithm's state, and its two kinds of step: the warm start and a round."""

import ctypes
import dataclasses
import logging
import time

import msgspec

from mlcompopt.measure.adapting import builtin_for
from mlcompopt.optimizers.gradient.calls import Failures
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint, Manifest
from mlcompopt.optimizers.gradient.collector import Collector
from mlcompopt.optimizers.gradient.languages import select_modules
from mlcompopt.optimizers.gradient.learner import Learner
from mlcompopt.optimizers.gradient.links import in_link
from mlcompopt.optimizers.gradient.replay import Replay
from mlcompopt.optimizers.gradient.run import Run
from mlcompopt.optimizers.gradient.sharing import Sharing
from mlcompopt.optimizers.gradient.teacher import teacher_logits
from mlcompopt.optimizers.gradient.warm_start import Demonstrator, best_threshold
from mlcompopt.pool import SharedFile
from mlcompopt.run.frame import RunFrame
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import StoredTuning
from mlcompopt.toolchains.tuning import Tuning

_log = logging.getLogger(__name__)

Metrics = dict[str, float | None]


class Trainer:
    """Nothing that it learns depends on timing, on the workers or on validation."""

    def __init__(self, run: Run, learner: Learner, frame: RunFrame) -> None:
        self._run, self._learner, self._frame = run, learner, frame
        if (workers := len(frame.pool.workers)) > 2 * run.collection.modules_per_round:
            _log.warning(
                "A round is too small to keep %d workers busy. Add "
                "--gin_bindings=Collection.modules_per_round=%d",
                workers,
                workers,
            )
        self._data = select_modules(run.corpora, run.learning.skip_c)
        self._failures = Failures()
        for module, error in self._data.unreadable.items():
            self._failures.add(module, error)
        self._collector = Collector(run.collection, frame.run, self._data, self._failures, run.seed)
        sharing, learning = Sharing.count(self._data), run.learning
        self._replay = Replay(
            len(run.toolchain.features), learning.window, sharing, learning.sharing
        )
        self._origin = f"{run.toolchain.identity} {self._collector.fingerprint}"
        self.tuning = Tuning(self._data.kind, pipeline=self._data.kind.network_pipeline)
        """What the network works beside. It may be changed between rounds."""
        self._taken: Tuning | None = None
        self.step = self.compiles = 0
        self.thresholds: dict[int, float] = {}

    @property
    def threshold(self) -> int | None:
        return best_threshold(self.thresholds)

    def policy(self) -> Policy:
        policy = self._learner.policy(self.step, self._data.mostly_c)
        return dataclasses.replace(policy, skips_c=self._data.skips_c, tuning=self.tuning)

    def warm_start(self) -> Metrics:
        run = self._run
        rival, file = self._builtin(), self._frame.folder.scratch / "builtin.json"
        if rival:
            file.write_bytes(rival.to_bytes())
        demonstrator = Demonstrator(
            run.warm_start, self._frame, self._failures, SharedFile(file) if rival else None
        )
        with self._frame.profiler.phase("warm_start"):
            # TensorFlow takes seconds to load, which the workers needn't wait for.
            shown = demonstrator.record(self._data, run.seed, lambda: self._learner.network)
            self.thresholds, self.compiles = shown.reductions, shown.compiles
            bonus = (
                0 if self._data.mostly_c or in_link(run.corpora) else run.warm_start.last_call_bonus
            )
            examples = teacher_logits(shown.decisions, bonus)
            if rival and shown.rival_wins:
                _log.info("Starting from the builtin policy, which beats every threshold here.")
                passes = rival.tuning.pipeline or self.tuning.pipeline
                self.tuning = self._taken = rival.tuning._replace(pipeline=passes)
                # Its network may not be meant for all of this code.
                if rival.skips_c <= self._data.skips_c and self._learner.adopt(rival, examples[0]):
                    return {}
            with self._frame.scheduler.trainer_busy():
                return {**self._learner.imitate(*examples)}

    def _builtin(self) -> Policy | None:
        """For a corpus without a link, the network alone: there no binary vouches for options."""
        if not self._run.warm_start.builtin:
            return None
        policy = builtin_for(self._data.kind, self._run.corpora[0].triple, self._run.toolchain)
        if not set(policy.features) <= set(self._run.toolchain.features):
            return None
        if not all(corpus.program for corpus in self._run.corpora):
            return dataclasses.replace(policy, tuning=self.tuning)
        return policy

    def train_round(self, deadline: float) -> Metrics | None:
        """Collects and updates. Gives None, having learnt nothing, if `deadline` comes first."""
        started = time.monotonic()
        snapshot = self._frame.folder.scratch / f"policy-{self.step}.json"
        snapshot.write_bytes(self.policy().to_bytes())
        with self._frame.profiler.phase("collect"):
            collected = self._collector.collect(SharedFile(snapshot), self.step, deadline)
        if collected is None:
            return None
        snapshot.unlink()
        updating = time.monotonic()
        with self._frame.profiler.phase("update"), self._frame.scheduler.trainer_busy():
            self._replay.add(collected.flips)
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
        manifest = Manifest(
            step=self.step,
            compiles=self.compiles,
            elapsed_seconds=elapsed_seconds,
            features=list(self._learner.features),
            hidden_layers=list(self._run.learning.hidden_layers),
            thresholds={str(threshold): gain for threshold, gain in self.thresholds.items()},
            origin=self._origin,
            tuning=msgspec.to_builtins(StoredTuning.of(self._taken)) if self._taken else None,
        )
        parts = {
            "learner": self._learner.state(),
            "collector": self._collector.state(),
            "replay": self._replay.state(),
        }
        return Checkpoint(manifest, parts)

    def restore(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.manifest
        _log.info("Resuming after round %d", manifest.step)
        self.step, self.compiles = manifest.step, manifest.compiles
        self.thresholds = {int(threshold): gain for threshold, gain in manifest.thresholds.items()}
        if manifest.tuning and manifest.tuning["build"] == self.tuning.build:
            self.tuning = self._taken = msgspec.convert(manifest.tuning, StoredTuning).tuning()
        self._learner.restore(checkpoint.parts["learner"])
        if manifest.origin == self._origin and self._collector.restore(
            checkpoint.parts["collector"]
        ):
            self._replay.restore(checkpoint.parts["replay"])
        else:
            _log.warning(
                "The compiler, the training modules or their commands have changed since the last "
                "round. The network is kept, and its examples are collected afresh."
            )


def _return_free_memory() -> None:
    """glibc would keep an update's working arrays, which grow with the window, for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
