"""Paths, corpora and pools, as the gin settings want them."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gin

from mlcompopt.base import config
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, FlagEdits, open_corpus
from mlcompopt.corpus.freshness import warn_if_stale
from mlcompopt.measure.worker import InliningCompiler
from mlcompopt.pool import CpuPlan, LocalWorkerPool, WorkerPool, plan_cpus
from mlcompopt.run.frame import PoolMaker
from mlcompopt.toolchains.protocols import Toolchain

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]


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


def configure(files: Sequence[Place], bindings: Sequence[str]) -> None:
    config.load([as_path(name) for name in files], bindings)
    config.check()


def as_path(value: Place) -> Path:
    """Shells leave the `~` in `--flag=~/x` to the program."""
    if value == "":
        raise UserError("A path flag is empty. Give it a path, or leave it out.")
    return Path(value).expanduser()


def open_corpora(paths: Places, watched: bool = False) -> list[Corpus]:
    """These corpora, each once, with gin's edits to their commands."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    edits = flag_edits()
    corpora = [open_corpus(as_path(path), edits, watched) for path in listed]
    warn_if_stale(corpora)
    return list({corpus.path.resolve(): corpus for corpus in corpora}.values())


@dataclass(frozen=True)
class Workers:
    """Where compiles run: what --num_workers, --compilation_timeout and --ray_address say."""

    count: int | None = None
    timeout: float = 120
    ray_address: str | None = None

    def cpu_plan(self) -> CpuPlan:
        """Who runs on which of this machine's CPUs."""
        order, trainer_cpus, pin = _cpu_layout()
        if self.ray_address is not None:
            order = None  # Each node has its own.
        try:
            return plan_cpus(self.count, trainer_cpus, order, pin=pin)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"CpuLayout doesn't fit this machine: {error}. Bind CpuLayout.order to a list of "
                "CPU numbers or None, CpuLayout.trainer_cpus to a whole number, and CpuLayout.pin "
                "to True, False or None."
            ) from error

    def open(
        self, toolchain: Toolchain, count: int | None = None, beside: WorkerPool | None = None
    ) -> WorkerPool:
        """Starts `count` compile workers or the usual number, on the CPUs of `beside` if given."""
        factory = InliningCompiler.factory(toolchain)
        if self.ray_address is None:
            homes = self.cpu_plan().workers
            return LocalWorkerPool(factory, count or len(homes), self.timeout, cpus=homes)

        from mlcompopt.pool import RayWorkerPool

        count = count if beside else self.count
        return RayWorkerPool(factory, count, self.timeout, address=self.ray_address, beside=beside)

    def pool_maker(self, toolchain: Toolchain) -> PoolMaker:
        return functools.partial(self.open, toolchain)


DEFAULT_WORKERS = Workers()
