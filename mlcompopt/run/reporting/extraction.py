"""What `extract` and `check` say of a corpus, on standard output."""

import logging
from pathlib import Path

from mlcompopt.corpus.check import Checkup
from mlcompopt.corpus.command import SIZE_LEVELS
from mlcompopt.corpus.extract import RECORD, Extraction, Rebuilt
from mlcompopt.corpus.inspection import Flaw
from mlcompopt.toolchains.memory import shortfall

_SHOWN = 10

_log = logging.getLogger(__name__)


def print_extraction(
    result: Extraction, output_dir: Path, is_watched: bool, has_other_flags: bool
) -> None:
    for skipped in result.skipped[:_SHOWN]:
        print(f"Skipped {skipped.file}: {skipped.reason}")
    if len(result.skipped) > _SHOWN:
        where = f"; {output_dir / RECORD} has them all" if result.modules else ""
        print(f"Skipped {len(result.skipped) - _SHOWN:,} more{where}.")
    if not result.modules:
        return
    _warn(result, is_watched)
    if is_watched:
        print(f"Watched {result.modules:,} compiles into {output_dir}.")
    else:
        entries = result.modules + len(result.skipped)
        print(f"Extracted {result.modules:,} of {entries:,} entries to {output_dir}")
    for program in result.programs:
        _print_program(program, is_watched)
        if not is_watched:
            _compare(program, has_other_flags or bool(result.dropped_flags))


def _print_program(program: Rebuilt, is_watched: bool) -> None:
    said = f"{program.name} ({program.kind.label}) has {program.size:,} bytes of text and data"
    print(
        said
        + (", the same as yours." if program.size == program.own_size and not is_watched else ".")
    )
    for name, excess in program.overflow.items():
        how = f"overflows {name} by {excess:,} bytes"
        how = shortfall(name, excess) if name.startswith("ASSERT ") else how
        print(f"It {how}, so it is measured as if there were room.")
    if program.late_failure:
        print(f"The build then fails in {program.late_failure}, which may be a check of its size.")
    if program.obstacle:
        _log.warning(
            "A replay can't give the build's own bytes, because %s. So each trial runs the build "
            "itself, one at a time.",
            program.obstacle.rstrip("."),
        )
    elif is_watched:
        print("A replay outside the tree gave the same bytes.", flush=True)


def print_verdict(verdict: Checkup, modules: int, examples: int) -> None:
    for flaw in Flaw:
        if found := [finding for finding in verdict.findings if finding.flaw is flaw]:
            title, advice = flaw.value
            print(f"{'error' if flaw.is_fatal else 'note'}: {title} ({len(found):,}). {advice}")
            for finding in found[:examples]:
                detail = finding.detail.partition("\n")[0]
                print(f"  {finding.module}: {detail}" if detail else f"  {finding.module}")
            if len(found) > examples > 0:
                print(f"  and {len(found) - examples:,} more; --examples shows them")
    asked = f", with {verdict.decisions:,} inlining decisions" if verdict.decisions else ""
    print(f"{verdict.usable:,} of {modules:,} modules can be trained on{asked}.")


def _warn(result: Extraction, is_watched: bool) -> None:
    if result.dropped_flags:
        _log.warning("Left out flags that this clang lacks: %s", " ".join(result.dropped_flags))
    if result.translated_flags:
        pairs = (f"{old} as {new}" for old, new in result.translated_flags.items())
        _log.warning("Gave clang %s", ", ".join(pairs))
    others = {level: n for level, n in result.levels.items() if level not in SIZE_LEVELS}
    if others:
        _log.warning(
            "The build isn't optimised for size: %s. Build at -Oz or -Os%s.",
            ", ".join(f"{n:,} of {result.modules:,} at {level}" for level, n in others.items()),
            "" if is_watched else ", or pass --opt_level=Oz",
        )


def _compare(program: Rebuilt, has_other_flags: bool) -> None:
    size, own = program.size, program.own_size
    if own is None and not program.overflow:
        _log.warning("There is no %s of your own to compare it with.", program.name)
    elif own and size != own:
        causes = [*program.differences, *(["this one has other flags"] if has_other_flags else [])]
        _log.warning(
            "That is %s bytes (%s) %s than your own %s, %s. All figures are this build's.",
            f"{abs(size - own):,}",
            f"{abs(size - own) / own:.2%}",
            "larger" if size > own else "smaller",
            program.name,
            f"since {'; '.join(causes)}" if causes else "which may be out of date",
        )
