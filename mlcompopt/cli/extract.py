"""Makes a corpus from a build's compile_commands.json. The build itself is left as it is.

With --program or --link_command, the corpus is that program: it holds the link too, and every
figure is then the size of the real binary.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from mlcompopt.base.errors import UserError
from mlcompopt.cli import options
from mlcompopt.cli.options import FLAGS

if TYPE_CHECKING:
    from mlcompopt.corpus.extract import Extraction
    from mlcompopt.corpus.rebuild import Rebuilt

_log = logging.getLogger(__name__)
_SHOWN = 10


def define_flags() -> None:
    define_build_flags()
    flags.DEFINE_string(
        "output_dir", None, "Where the corpus goes: a new or empty folder, or an earlier one."
    )
    options.define_clang_path()
    flags.DEFINE_integer(
        "num_workers", None, "Compiles at a time. Default: one for each usable CPU.", lower_bound=1
    )


def define_build_flags() -> None:
    flags.DEFINE_string("compile_commands", None, "The compile_commands.json, or its folder.")
    flags.DEFINE_string(
        "program", None, "An executable, shared library or image of a CMake or Meson build."
    )
    flags.DEFINE_string("link_command", None, "The command that links the program, in any build.")
    flags.DEFINE_string(
        "link_directory", None, "Where --link_command runs. Default: the database's folder."
    )
    flags.DEFINE_string(
        "opt_level", None, "Oz or Os, in place of the build's level. Default: the build's."
    )
    flags.DEFINE_multi_string("delete_flags", [], "A flag to take from each compile. Repeatable.")
    flags.DEFINE_multi_string("add_flags", [], "A flag to add to each compile. Repeatable.")


def run() -> None:
    options.required("compile_commands")
    extract_to(options.as_path(options.required("output_dir")))


def extract_to(output_dir: Path) -> None:
    """Extracts the build that the flags describe, and says how that went."""
    from mlcompopt.corpus import FlagEdits
    from mlcompopt.corpus.builds import extract_build
    from mlcompopt.corpus.extract import RECORD
    from mlcompopt.run.reporting.progress import Progress

    def path(value: str | None) -> Path | None:
        return None if value is None else options.as_path(value)

    with Progress.counter("Extracting") as progress:
        result = extract_build(
            options.as_path(FLAGS.compile_commands),
            output_dir,
            program=path(FLAGS.program),
            link_command=FLAGS.link_command,
            link_directory=path(FLAGS.link_directory),
            opt_level=FLAGS.opt_level,
            edits=FlagEdits(FLAGS.add_flags, FLAGS.delete_flags),
            clang_path=FLAGS.clang_path,
            workers=FLAGS.num_workers,
            progress=progress,
        )

    for skipped in result.skipped[:_SHOWN]:
        print(f"Skipped {skipped.file}: {skipped.reason}")
    if len(result.skipped) > _SHOWN:
        where = f"; {output_dir / RECORD} has them all" * bool(result.modules)
        print(f"Skipped {len(result.skipped) - _SHOWN:,} more{where}.")
    if not result.modules:
        raise UserError("No entry gave a module, so nothing was written. The reasons are above.")
    _warn(result)
    entries = result.modules + len(result.skipped)
    print(f"Extracted {result.modules:,} of {entries:,} entries to {output_dir}")
    if result.program:
        _compare(result.program, result)


def _warn(result: "Extraction") -> None:
    from mlcompopt.corpus.command import SIZE_LEVELS

    if result.dropped_flags:
        _log.warning("Left out flags that this clang lacks: %s", " ".join(result.dropped_flags))
    if result.translated_flags:
        pairs = (f"{old} as {new}" for old, new in result.translated_flags.items())
        _log.warning("Gave clang %s", ", ".join(pairs))
    others = {level: n for level, n in result.levels.items() if level not in SIZE_LEVELS}
    if others:
        _log.warning(
            "The build isn't optimised for size: %s. Build at -Oz or -Os, or pass --opt_level=Oz.",
            ", ".join(f"{n:,} of {result.modules:,} at {level}" for level, n in others.items()),
        )


def _compare(program: "Rebuilt", result: "Extraction") -> None:

    size, own = program.size, program.own_size
    said = f"Rebuilt {program.name} ({program.kind.label}): {size:,} bytes of text and data"
    print(said + (", the same as yours." if size == own else "."))
    for region, excess in program.overflow.items():
        print(f"It overflows {region} by {excess:,} bytes, so it is measured with more room there.")
    if own is None and not program.overflow:
        _log.warning("There is no %s of your own to compare it with.", program.name)
    elif own and size != own:
        causes = [*program.differences]
        causes += ["this one has other flags"] * bool(
            FLAGS.opt_level or FLAGS.add_flags or FLAGS.delete_flags or result.dropped_flags
        )
        _log.warning(
            "That is %s bytes (%s) %s than your own %s, %s. All figures are this build's.",
            f"{abs(size - own):,}",
            f"{abs(size - own) / own:.2%}",
            "larger" if size > own else "smaller",
            program.name,
            f"since {'; '.join(causes)}" if causes else "which may be out of date",
        )
