"""Trains the inliner's network to classify calls, each weighted by the bytes that its answer saves.

It has two kinds of round: the warm start, and an update.
"""

import ctypes
import dataclasses
import difflib
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.objective import reduction
from mlcompopt.measure.report import Report
from mlcompopt.optimizers.gradient.checkpoint import Checkpoint, Manifest
from mlcompopt.optimizers.gradient.collector import Collector, Guide
from mlcompopt.optimizers.gradient.failures import Failures
from mlcompopt.optimizers.gradient.languages import select_modules
from mlcompopt.optimizers.gradient.learner import Learner
from mlcompopt.optimizers.gradient.links import in_link
from mlcompopt.optimizers.gradient.replay import Examples, ReplayBuffer
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.gradient.sharing import Sharing
from mlcompopt.optimizers.gradient.teacher import teacher_logits
from mlcompopt.optimizers.gradient.warm_start import Demonstrator, best_threshold
from mlcompopt.optimizers.protocol import Budget, InRounds, Round, Steps, Stop
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.embeddings import VECTORS
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import StoredConfiguration

_log = logging.getLogger(__name__)


class CostSensitiveTrainer(InRounds):
    """An `Optimizer`. Nothing that it learns depends on timing, on the workers or on validation."""

    NAME = "gradient"
    _EXAMPLES = "replay"
    """Their part of a checkpoint."""
    _guide: Guide | None = None
    _rival_name = "the builtin policy"

    def __init__(
        self,
        corpora: Sequence[Corpus],
        toolchain: Clang,
        budget: Budget,
        seed: int,
        settings: tuple[WarmStart, Collection, Learning],
        vocabulary: str = "",
    ) -> None:
        self._corpora, self._toolchain, self._budget, self._seed = corpora, toolchain, budget, seed
        self._warm_start, self._collection, self._learning = settings
        if unknown := {*self._learning.ignored_features} - {*toolchain.features, *VECTORS}:
            near = difflib.get_close_matches(min(unknown), [*toolchain.features, *VECTORS], 1)
            raise UserError(
                f"Learning.ignored_features has {min(unknown)!r}, which is no feature of this "
                f"compiler. {f'Did you mean {near[0]!r}?' if near else 'Take it out.'}"
            )
        self._learner = Learner(self._learning, toolchain, seed, vocabulary)
        self._data = select_modules(corpora, self._learning.skip_c)
        self._failures = Failures()
        for module, error in self._data.unreadable.items():
            self._failures.add(module, error)
        self._collector = Collector(self._collection, self._data, self._failures, seed)
        width, window = len(self._learner.offered), self._learning.window
        sharing = Sharing.count(self._data)
        self._examples = self._make_examples(width, window, sharing, self._learning.sharing)
        self._origin = f"{toolchain.identity} {self._collector.fingerprint}"
        self.config = Configuration(self._data.kind, pipeline=self._data.kind.network_pipeline)
        """What the network works beside. It may be changed between rounds."""
        self._taken: Configuration | None = None
        self._step = self._compiles = 0
        self._thresholds: dict[int, float] = {}
        self._best: Policy | None = None

    def _make_examples(self, width: int, capacity: int, sharing: Sharing, power: float) -> Examples:
        return ReplayBuffer(width, capacity, sharing, power)

    def best(self) -> Policy | None:
        """The latest snapshot. Validation knows whether an earlier one was better."""
        return self._best

    def review(self, report: Report) -> bool:
        return False

    def facts(self) -> Mapping[str, Any]:
        return {
            "corpora": [corpus.name for corpus in self._corpora],
            "optimizer": self.NAME,
            "seed": self._seed,
            "threshold": best_threshold(self._thresholds),
            "thresholds": self._thresholds,
        }

    def _round(self) -> Steps[Round | Stop]:
        if self._best is not None:
            if self._collection.rounds is not None and self._step >= self._collection.rounds:
                return Stop("rounds")
            if self._budget.left <= 0:
                return Stop("time budget")
        return (yield from self.train())

    def train(self) -> Steps[Round]:
        """One round. If it runs out of time, nothing has been learnt."""
        metrics = yield from (self._update() if self._best else self._start())
        self._best = self._snapshot()
        return Round(self._step, self._compiles, metrics)

    def _snapshot(self) -> Policy:
        data = self._data
        # In a link the features tell what is public, and C has little else to inline.
        restrained = self._learning.restrained and not (data.kind.has_lto or data.mostly_c)
        policy = self._learner.policy(self._step, data.mostly_c)
        return dataclasses.replace(
            policy, skips_c=data.skips_c, config=self.config, restrained=restrained
        )

    def _start(self) -> Steps[Mapping[str, float | None]]:
        rival, data = self._rival(), self._data
        # TensorFlow takes seconds to load, which the workers needn't wait for.
        demonstrator = Demonstrator(
            self._warm_start,
            self._failures,
            rival,
            lambda: self._learner.network,
            self._learner.vocabulary,
        )
        shown = yield from demonstrator.record(data, self._seed)
        self._thresholds, self._compiles = shown.reductions, shown.compiles
        bonus = 0 if data.mostly_c or in_link(self._corpora) else self._warm_start.last_call_bonus
        examples = teacher_logits(shown.decisions, bonus)
        if rival and shown.rival_wins:
            _log.info("Starting from %s, which beats every threshold here.", self._rival_name)
            passes = rival.config.pipeline or self.config.pipeline
            self.config = self._taken = rival.config._replace(pipeline=passes)
            # Its network may not be meant for all of this code.
            if rival.skips_c <= data.skips_c and self._learner.adopt(rival, examples[0]):
                return {}
        return self._learner.imitate(*examples)

    def _rival(self) -> Policy | None:
        """The builtin policy. Without a link, its network alone: no binary vouches for options."""
        if not self._warm_start.builtin:
            return None
        policy = self._toolchain.builtin(self._data.kind, self._corpora[0].triple)
        if not set(policy.features) <= set(self._toolchain.features):
            return None
        if not all(corpus.program for corpus in self._corpora):
            return dataclasses.replace(policy, config=self.config)
        return policy

    def _update(self) -> Steps[Mapping[str, float | None]]:
        started, deadline = time.monotonic(), self._budget.deadline
        policy = self._snapshot()
        collected = yield from self._collector.collect(policy, self._step, deadline, self._guide)
        updating = time.monotonic()
        self._examples.add(collected.comparisons)
        metrics = self._learner.update(*self._examples.examples(), self._step + 1)
        _return_free_memory()
        self._step += 1
        self._compiles += collected.compiles
        before, after = collected.default_size, collected.greedy_size
        return {
            "failed": collected.failed,
            "reduction": reduction(before, after) if before else None,
            "flips": sum(len(each.flips.actions) for each in collected.comparisons),
            **metrics,
            "collect_seconds": updating - started,
            "update_seconds": time.monotonic() - updating,
        }

    def state(self) -> Checkpoint:
        manifest = Manifest(
            step=self._step,
            compiles=self._compiles,
            elapsed_seconds=self._budget.elapsed_seconds,
            features=list(self._learner.features),
            hidden_layers=list(self._learning.hidden_layers),
            thresholds=self._thresholds,
            origin=self._origin,
            tuning=StoredConfiguration.of(self._taken) if self._taken else None,
            vocabulary=self._learner.vocabulary,
        )
        parts = {
            "learner": self._learner.state(),
            "collector": self._collector.state(),
            self._EXAMPLES: self._examples.state(),
        }
        return Checkpoint(manifest, parts)

    @classmethod
    def wrote(cls, state: Checkpoint) -> bool:
        return cls._EXAMPLES in state.parts

    def restore(self, state: Checkpoint) -> None:
        manifest = state.manifest
        if not self.wrote(state):
            raise UserError(
                f"The run in --root_dir isn't one of --optimizer={self.NAME}. Resume it with its "
                "own optimizer, or use a new --root_dir."
            )
        if manifest.vocabulary != self._learner.vocabulary:
            raise UserError(
                "The run in --root_dir has another vocabulary. Resume it without "
                "Learning.vocabulary, or use a new --root_dir."
            )
        state.check_fits(list(self._learner.features), list(self._learning.hidden_layers))
        _log.info("Resuming after round %d", manifest.step)
        self._step, self._compiles = manifest.step, manifest.compiles
        self._thresholds = manifest.thresholds
        if manifest.tuning and manifest.tuning.build == self.config.build:
            self.config = self._taken = manifest.tuning.config()
        self._learner.restore(state.parts["learner"])
        if manifest.origin == self._origin and self._collector.restore(state.parts["collector"]):
            self._examples.restore(state.parts[self._EXAMPLES])
        else:
            _log.warning(
                "The compiler, the training modules or their commands have changed since the last "
                "round. The network is kept, and its examples are collected afresh."
            )
        self._best = self._snapshot()


def _return_free_memory() -> None:
    """glibc would keep an update's working arrays, which grow with the window, for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
