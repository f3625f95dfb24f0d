"""Turns flags and gin bindings into corpora and pools."""

from collections.abc import Sequence
from pathlib import Path

import gin

import mlcompopt.shrinking.settings
import mlcompopt.training.settings  # noqa: F401  Gin must know every setting that a file may bind.
from mlcompopt import config
from mlcompopt.cli.options import FLAGS, as_path
from mlcompopt.compilation import InliningCompiler
from mlcompopt.corpus import Corpus, FlagEdits, open_corpus
from mlcompopt.corpus.freshness import warn_if_stale
from mlcompopt.errors import UserError
from mlcompopt.llvm import Toolchain
from mlcompopt.pool import CpuPlan, LocalWorkerPool, WorkerPool, plan_cpus


@gin.configurable("FlagEdits")  # type: ignore[untyped-decorator]
def flag_edits(
    add: Sequence[str] = (), delete: Sequence[str] = (), replace: dict[str, str] | None = None
) -> FlagEdits:
    return FlagEdits(add, delete, {} if replace is None else replace)


@gin.configurable("CpuLayout")  # type: ignore[untyped-decorator]
def _cpu_layout(
    order: Sequence[int] | None = None, trainer_cpus: int = 1, pin: bool | None = None
) -> tuple[Sequence[int] | None, int, bool | None]:
    return order, trainer_cpus, pin


def load_gin() -> None:
    """Reads the defaults, then --gin_files, then --gin_bindings."""
    config.load([as_path(name) for name in FLAGS.gin_files], FLAGS.gin_bindings)
    config.finalize()


def open_corpora(paths: Sequence[str | Path]) -> list[Corpus]:
    """The corpora that a repeatable flag names, each once, with gin's edits to their commands."""
    edits = flag_edits()
    corpora = [open_corpus(as_path(str(path)), edits) for path in paths]
    warn_if_stale(corpora)
    return list({corpus.path.resolve(): corpus for corpus in corpora}.values())


def cpu_plan() -> CpuPlan:
    """Who runs on which of this machine's CPUs."""
    order, trainer_cpus, pin = _cpu_layout()
    if FLAGS.ray_address is not None:
        order = None  # Each node has its own.
    try:
        return plan_cpus(FLAGS.num_workers, trainer_cpus, order, pin=pin)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"CpuLayout doesn't fit this machine: {error}. Bind CpuLayout.order to a list of CPU "
            "numbers or None, CpuLayout.trainer_cpus to a whole number, and CpuLayout.pin to "
            "True, False or None."
        ) from error


def open_pool(
    toolchain: Toolchain, count: int | None = None, beside: WorkerPool | None = None
) -> WorkerPool:
    """Starts `count` compile workers, or --num_workers, on the same CPUs as `beside` if given."""
    factory, timeout = InliningCompiler.factory(toolchain), FLAGS.compilation_timeout
    if FLAGS.ray_address is None:
        homes = cpu_plan().workers
        return LocalWorkerPool(factory, count or len(homes), timeout, cpus=homes)

    from mlcompopt.pool import RayWorkerPool

    count = count if beside else FLAGS.num_workers
    return RayWorkerPool(factory, count, timeout, address=FLAGS.ray_address, beside=beside)
