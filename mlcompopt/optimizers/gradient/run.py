"""What a user asks of training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.config import configured
from mlcompopt.corpus import Corpus
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.pool import CpuPlan
from mlcompopt.toolchains.llvm.clang import Clang


@dataclass(frozen=True)
class Run:
    """What to train on, where and for how long. The three settings come from gin by default."""

    root_dir: Path
    toolchain: Clang
    corpora: Sequence[Corpus]
    validation_corpora: Sequence[Corpus]
    test_corpora: Sequence[Corpus]
    time_budget: float
    seed: int
    cpus: CpuPlan
    warm_start: WarmStart = field(default_factory=lambda: configured(WarmStart))
    collection: Collection = field(default_factory=lambda: configured(Collection))
    learning: Learning = field(default_factory=lambda: configured(Learning))
    started: float | None = None
    """The `time.monotonic()` from which the budget counts, by default that of calling `train`."""
