"""Paths, corpora and pools, as the gin settings want them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gin

from mlcompopt.base import config
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, FlagEdits, open_programs
from mlcompopt.corpus.freshness import warn_if_stale
from mlcompopt.measure.worker import Builder, BuildWorker
from mlcompopt.pool import CpuPlan, LocalWorkerPool, WorkerPool, plan_cpus
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.foreign import MODEL_FILE
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import FILE_NAME

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]
PlaceList = list[str] | list[Path] | list[Place] | tuple[Place, ...]
"""Several, and not one. To a type checker, a string is a sequence too."""

_MODEL_FILES = (MODEL_FILE, "saved_model.pb", "saved_model.pbtxt")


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


def as_paths(values: Places | None) -> list[Path]:
    listed = [values] if isinstance(values, str | os.PathLike) else values or ()
    return [*map(as_path, listed)]


def open_corpora(paths: Places) -> list[Corpus]:
    """These corpora, each once, with gin's edits to their commands."""
    edits = flag_edits()
    corpora = [each for path in as_paths(paths) for each in open_programs(path, edits)]
    warn_if_stale(corpora)
    return list({corpus.path.resolve(): corpus for corpus in corpora}.values())


def load_policy(path: Place, corpora: Sequence[Corpus]) -> Policy:
    """`builtin` is the one for the first corpus's compiler, kind of build and target."""
    if model_in(as_path(path)):
        raise UserError(
            f"{path} is a TFLite model or a SavedModel, which can only be scored. Give it to "
            "`mlcompopt evaluate`."
        )
    if not corpora:
        return Policy.load(as_path(path))
    first = corpora[0]
    is_gccs = first.graph is not None and first.graph.is_gccs
    return Policy.load(as_path(path), first.kind, builtin.GCC if is_gccs else first.triple)


def model_in(path: Path) -> Path | None:
    """The folder of the TFLite model or the SavedModel that `path` names, if it names one."""
    if path.name in _MODEL_FILES and path.is_file():
        return path.parent
    has_model = any((path / name).is_file() for name in _MODEL_FILES)
    return path if has_model and not (path / FILE_NAME).is_file() else None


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
        self, count: int | None = None, beside: WorkerPool | None = None
    ) -> WorkerPool[Builder]:
        """A `PoolMaker`."""
        if self.ray_address is None:
            homes = self.cpu_plan().workers
            return LocalWorkerPool(BuildWorker, count or len(homes), self.timeout, cpus=homes)

        from mlcompopt.pool import RayWorkerPool

        count = count if beside else self.count
        return RayWorkerPool(
            BuildWorker, count, self.timeout, address=self.ray_address, beside=beside
        )


DEFAULT_WORKERS = Workers()
