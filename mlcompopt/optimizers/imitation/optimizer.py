"""Keeps the best answers that are known, fits the network to them, and explores from them.

That is the loop of BC-Max (arXiv 2403.19462). Here the best is kept for each group of calls, not
for a whole module, and each answer weighs as much as the bytes that it was measured to save.
"""

import dataclasses
from collections.abc import Sequence

from mlcompopt.corpus import Corpus
from mlcompopt.optimizers.gradient.optimizer import CostSensitiveTrainer
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.optimizers.gradient.sharing import Sharing
from mlcompopt.optimizers.imitation.best_known import BestKnown
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy


class Imitation(CostSensitiveTrainer):
    """An `Optimizer`. It learns the answers of `start`, and keeps the rest of that policy."""

    NAME = "imitation"
    _EXAMPLES = "best_known"

    def __init__(
        self,
        corpora: Sequence[Corpus],
        toolchain: Clang,
        budget: Budget,
        seed: int,
        settings: tuple[WarmStart, Collection, Learning],
        vocabulary: str = "",
        start: Policy | None = None,
    ) -> None:
        self._given = start
        super().__init__(corpora, toolchain, budget, seed, settings, vocabulary)
        if start:
            own, needed = start.config.pipeline, self.config.pipeline
            passes = own if needed in own else needed
            self.config = self._taken = start.config._replace(answers={}, pipeline=passes)
            self._rival_name = "the given policy" if start.layers else "the builtin network"

    def _make_examples(
        self, width: int, capacity: int, sharing: Sharing, power: float
    ) -> BestKnown:
        found = self._given.config.answers if self._given else {}
        self._guide = known = BestKnown(width, capacity, sharing, power, found)
        return known

    def _rival(self) -> Policy | None:
        if self._given is None:
            return super()._rival()
        network = self._given if self._given.layers else super()._rival()
        return dataclasses.replace(network, config=self.config) if network else None
