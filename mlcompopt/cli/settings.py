"""Turns flags and gin bindings into corpora and pools."""

import difflib
import tokenize
from collections.abc import Sequence
from pathlib import Path

import gin

import mlcompopt.training.settings
import mlcompopt.validation
from mlcompopt.cli.options import FLAGS, as_path
from mlcompopt.compilation import InliningCompiler
from mlcompopt.corpus import Corpus, FlagEdits, open_corpus
from mlcompopt.errors import UserError
from mlcompopt.files import read_text
from mlcompopt.llvm import Toolchain
from mlcompopt.pool import CpuPlan, LocalWorkerPool, WorkerPool, plan_cpus

_MAX_GIN_BYTES = 1 << 20
_PACKAGE = Path(mlcompopt.__file__).parent


@gin.configurable("FlagEdits")  # type: ignore[untyped-decorator]
def flag_edits(
    add: Sequence[str] = (), delete: Sequence[str] = (), replace: dict[str, str] | None = None
) -> FlagEdits:
    return FlagEdits(add, delete, {} if replace is None else replace)


@gin.configurable("CpuLayout")  # type: ignore[untyped-decorator]
def _cpu_layout(
    order: Sequence[int] | None = None, trainer_cpus: int = 1
) -> tuple[Sequence[int] | None, int]:
    return order, trainer_cpus


def load_gin() -> None:
    """Reads the defaults, then --gin_files, then --gin_bindings."""
    # The defaults are inside an installed package, and beside the package in a checkout.
    folder = _PACKAGE / "gin_configs"
    defaults = (folder if folder.is_dir() else _PACKAGE.parent / "gin_configs") / "defaults.gin"
    gin.parse_config(read_text(defaults))
    known = [line.partition(" =")[0] for line in gin.config_str().splitlines() if " =" in line]
    files = [as_path(name) for name in FLAGS.gin_files]
    sources = [(str(file), read_text(file, _MAX_GIN_BYTES)) for file in files]
    sources += [(f"--gin_bindings={binding!r}", binding.strip()) for binding in FLAGS.gin_bindings]
    for origin, text in sources:
        try:
            gin.parse_config(text)
        except (
            ValueError,
            SyntaxError,
            TypeError,
            ImportError,
            OSError,
            RecursionError,
            tokenize.TokenError,
        ) as error:
            raise UserError(
                f"{origin} is not valid gin: {_first_line(error)}. {_advice(text, known)} "
                f"{defaults} lists every setting."
            ) from error
    try:
        gin.finalize()
    except ValueError as error:
        raise UserError(f"The gin settings are incomplete: {_first_line(error)}.") from error


def _first_line(error: Exception) -> str:
    return str(getattr(error, "msg", error)).partition("\n")[0][:200].rstrip(". ")


def _advice(text: str, known: list[str]) -> str:
    for name in (line.partition("=")[0].strip() for line in text.splitlines()):
        if name not in known and (near := difflib.get_close_matches(name[:100], known, 1, 0.75)):
            return f"Did you mean {near[0]}?"
    return "Write Name.setting = value, with strings in quotes."


def open_corpora(paths: Sequence[str | Path]) -> list[Corpus]:
    """The corpora that a repeatable flag names, each once, with gin's edits to their commands."""
    edits = flag_edits()
    corpora = [open_corpus(as_path(str(path)), edits) for path in paths]
    return list({corpus.path.resolve(): corpus for corpus in corpora}.values())


def cpu_plan() -> CpuPlan:
    """Who runs on which of this machine's CPUs."""
    order, trainer_cpus = _cpu_layout()
    try:
        return plan_cpus(FLAGS.num_workers, trainer_cpus, order)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"CpuLayout doesn't fit this machine: {error}. Bind CpuLayout.order to a list of CPU "
            "numbers or None, and CpuLayout.trainer_cpus to a whole number."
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
