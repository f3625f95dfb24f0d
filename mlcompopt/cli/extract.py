"""Makes a corpus from a build's compile_commands.json. The build itself is left as it is."""

import logging
from typing import TYPE_CHECKING

from absl import flags

from mlcompopt.cli import options
from mlcompopt.errors import UserError

if TYPE_CHECKING:
    from mlcompopt.corpus.extract import Extraction

_log = logging.getLogger(__name__)
_SHOWN = 10


def define_flags() -> None:
    flags.DEFINE_string("compile_commands", None, "The compile_commands.json, or its folder.")
    flags.DEFINE_string(
        "output_dir", None, "Where the corpus goes: a new or empty folder, or an earlier one."
    )
    flags.DEFINE_string(
        "opt_level", None, "Oz or Os, in place of the build's level. Default: the build's."
    )
    options.define_clang_path()
    flags.DEFINE_integer(
        "num_workers", None, "Compiles at a time. Default: one for each usable CPU.", lower_bound=1
    )


def run() -> None:
    from mlcompopt.corpus.command import SIZE_LEVELS
    from mlcompopt.corpus.database import read_database
    from mlcompopt.corpus.extract import RECORD, extract
    from mlcompopt.llvm import find_toolchain
    from mlcompopt.reporting.progress import Progress

    database = options.as_path(options.required("compile_commands"))
    output_dir = options.as_path(options.required("output_dir"))
    given = options.FLAGS.opt_level
    level = None if given is None else "-O" + given.removeprefix("-").removeprefix("O")
    if level not in (None, *SIZE_LEVELS):
        raise UserError(f"--opt_level={given} is no level for size. Give Oz or Os.")
    entries = read_database(database)
    toolchain = find_toolchain(options.FLAGS.clang_path)
    _log.info("Compiler: %s", toolchain)
    with Progress.counter("Extracting") as progress:
        workers = options.FLAGS.num_workers
        result = extract(
            entries, output_dir, toolchain, level=level, workers=workers, progress=progress
        )

    for skipped in result.skipped[:_SHOWN]:
        print(f"Skipped {skipped.file}: {skipped.reason}")
    if len(result.skipped) > _SHOWN:
        print(f"Skipped {len(result.skipped) - _SHOWN:,} more; {output_dir / RECORD} has them all.")
    if not result.modules:
        raise UserError("No entry gave a module, so there is no corpus. The reasons are above.")
    _warn(result, SIZE_LEVELS)
    print(f"Extracted {result.modules:,} of {len(entries):,} entries to {output_dir}")


def _warn(result: "Extraction", size_levels: tuple[str, ...]) -> None:
    if result.dropped_flags:
        _log.warning("Left out flags that this clang lacks: %s", " ".join(result.dropped_flags))
    others = {level: n for level, n in result.levels.items() if level not in size_levels}
    if others:
        _log.warning(
            "The build isn't optimised for size: %s. Build at -Oz or -Os, or pass --opt_level=Oz.",
            ", ".join(f"{n:,} of {result.modules:,} at {level}" for level, n in others.items()),
        )
