"""The order in which training visits its modules."""

import numpy as np
from numpy.typing import NDArray

from mlcompopt.optimizers.gradient.languages import TrainingSet

_MAX_VISITS = 4
_SIZED_MODULES = 500


class Epochs:
    """An endless sequence of module numbers: each epoch is a seeded shuffle of them all."""

    def __init__(self, training_set: TrainingSet, seed: int) -> None:
        counts = [len(corpus.modules) for corpus in training_set.corpora]
        self.corpus_of = np.repeat(np.arange(len(counts)), counts)
        self._members = np.repeat(np.arange(sum(counts)), _visits(training_set)[self.corpus_of])
        self._seed = seed
        self._epoch, self._order = -1, self._members

    def __getitem__(self, position: int) -> int:
        epoch, place = divmod(position, len(self._members))
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, epoch, 1])
            self._epoch, self._order = epoch, rng.permutation(self._members)
        return int(self._order[place])


def _visits(training_set: TrainingSet) -> NDArray[np.int64]:
    """How often an epoch visits each corpus. Small ones come up more, lest they be drowned."""
    totals = np.ones(len(training_set.corpora))
    for number, corpus in enumerate(training_set.corpora):
        stride = len(corpus.modules) // _SIZED_MODULES + 1
        totals[number] += stride * sum(
            training_set.sizes.get(module, 0) for module in corpus.modules[::stride]
        )
    return np.array(np.sqrt(totals.max() / totals).round().clip(max=_MAX_VISITS), np.int64)
