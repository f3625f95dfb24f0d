"""How many modules of its corpus define each template, of which the link keeps one copy."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.measure.worker.episodes import key_of
from mlcompopt.optimizers.gradient.languages import TrainingSet
from mlcompopt.optimizers.gradient.links import in_link
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.bitcode import mergeable_functions

_MAX_READ = 1000
"""Of a corpus with more modules, so many are read, and their counts are scaled up."""


@dataclass(frozen=True)
class Sharing:
    keys: NDArray[np.int64]
    """Sorted: each function's key, xor the number of its corpus."""
    counts: NDArray[np.float64]

    @classmethod
    def count(cls, data: TrainingSet) -> Self:
        found = {0: 1.0}
        for number, corpus in enumerate(() if in_link(data.corpora) else data.corpora):
            modules = [module for module in corpus.modules if module in data.sizes]
            chosen = np.random.default_rng(0).permutation(len(modules))[:_MAX_READ].tolist()
            seen = Counter[str]()
            for index in chosen:
                if path := modules[index].bitcode:
                    seen.update(faults.retry(functools.partial(mergeable_functions, path)))
            # One module has it for sure. The others stand for their part of the corpus.
            scale = (len(modules) - 1) / max(len(chosen) - 1, 1)
            found |= {key_of(s) ^ number: 1 + (n - 1) * scale for s, n in seen.items() if n > 1}
        keys = sorted(found)
        return cls(np.array(keys, np.int64), np.array([found[key] for key in keys]))

    def modules(self, keys: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each key, how many modules define its function."""
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.counts[places], 1.0)
