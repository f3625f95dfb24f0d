"""The commands that make and examine corpora."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.api.resources import (
    DEFAULT_WORKERS,
    Place,
    Places,
    Workers,
    as_path,
    as_paths,
    configure,
    flag_edits,
)
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits, open_corpus
from mlcompopt.corpus import check as checking
from mlcompopt.corpus import split as splitting
from mlcompopt.corpus.builds import Capture, DatabaseCapture
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.corpus.watching.capture import WatchingCapture
from mlcompopt.pool import usable_cpu_count
from mlcompopt.run.reporting import Progress
from mlcompopt.run.reporting.extraction import print_extraction, print_verdict
from mlcompopt.validation.statistics import LEAST_UNITS

_log = logging.getLogger(__name__)


def extract(
    compile_commands: Place | None = None,
    output_dir: Place | None = None,
    *,
    build_command: str | None = None,
    clean_command: str | None = None,
    program: Places | None = None,
    link_command: str | None = None,
    link_directory: Place | None = None,
    opt_level: str | None = None,
    delete_flags: Sequence[str] = (),
    add_flags: Sequence[str] = (),
    clang_path: str | None = None,
    workers: Workers = DEFAULT_WORKERS,
    quiet: bool = True,
) -> Path:
    """Makes a corpus, and returns its folder. Its extraction.json says what was skipped."""
    if output_dir is None:
        raise UserError("output_dir is required. It is where the corpus goes.")
    folder = as_path(output_dir)
    capture: Capture
    if build_command is not None:
        others = compile_commands, link_command, link_directory, opt_level, clang_path
        if not program or any([*others, *add_flags, *delete_flags]):
            raise UserError(
                "--build_command takes the build as it is. Give it with --program and "
                "--clean_command, and with none of the flags that go with --compile_commands."
            )
        capture = WatchingCapture(build_command, clean_command, as_paths(program))
    elif compile_commands is None or clean_command is not None:
        raise UserError(
            "Name one build: --build_command with --clean_command and --program, or "
            "--compile_commands."
        )
    else:
        capture = DatabaseCapture(
            as_path(compile_commands),
            as_paths(program),
            link_command,
            None if link_directory is None else as_path(link_directory),
            opt_level,
            FlagEdits(add_flags, delete_flags),
            clang_path,
        )
    with Progress.counter("Extracting") as progress:
        result = capture.extract(folder, workers.count, progress)
    if not quiet:
        has_other_flags = bool(opt_level or add_flags or delete_flags)
        print_extraction(result, folder, build_command is not None, has_other_flags)
    if not result.modules:
        first = result.skipped[0]
        reasons = f"{first.file}: {first.reason}" if quiet else "The reasons are above."
        raise UserError(f"No entry gave a module, so nothing was written. {reasons}")
    return folder


def check(
    data_path: Place,
    *,
    examples: int = 5,
    clang_path: str | None = None,
    workers: Workers = DEFAULT_WORKERS,
    gin: Sequence[str] = (),
    gin_files: Sequence[Place] = (),
    quiet: bool = True,
) -> int:
    """Returns how many modules can be trained on. It raises if any would spoil training."""
    configure(gin_files, gin)
    corpus = open_corpus(as_path(data_path), flag_edits())
    toolchain = toolchain_for([corpus], clang_path)
    _log.info("Compiler: %s", toolchain)
    count = workers.count or usable_cpu_count()
    with Progress.counter("Checking") as progress:
        verdict = checking.check(
            corpus, toolchain, workers=count, timeout=workers.timeout, progress=progress
        )
    if not quiet:
        print_verdict(verdict, len(corpus.modules), examples)
    if broken := [finding for finding in verdict.findings if finding.flaw.is_fatal]:
        first = f"{broken[0].module}: {broken[0].detail}. {broken[0].flaw.value[1]}"
        fixes = first if quiet else "The fixes are above."
        raise UserError(f"{len(broken):,} of the modules can't be trained on. {fixes}")
    if not verdict.usable:
        raise UserError("No module asks the inliner anything. Extract with --opt_level=Oz.")
    return verdict.usable


def split(
    data_path: Place,
    output_dir: Place,
    *,
    validation_fraction: float = 0.15,
    test_fraction: float = 0.15,
    seed: int = 0,
    quiet: bool = True,
) -> dict[str, Path]:
    """Returns the folders of `train`, `validation` and `test`, less any whose fraction is 0."""
    corpus, folder = open_corpus(as_path(data_path)), as_path(output_dir)
    shares = {"validation": validation_fraction, "test": test_fraction}
    with Progress.counter("Reading") as progress:
        parts = splitting.split(corpus, folder, **shares, seed=seed, progress=progress)
    for name in shares:
        if name in parts and len(parts[name]) < LEAST_UNITS:
            _log.warning(
                "The %s part has %d of the %d modules that a 95%% interval takes, so no gain on "
                "it can be told from chance. Raise --%s_fraction, or hold out another corpus.",
                *(name, len(parts[name]), LEAST_UNITS, name),
            )
    if not quiet:
        print(f"{'modules':>9} {'bytes':>15}  corpus")
        for name, modules in parts.items():
            size = sum(module.byte_size() for module in modules)
            print(f"{len(modules):9,} {size:15,}  {folder / name}")
    return {name: folder / name for name in parts}
