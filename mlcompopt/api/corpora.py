"""The commands that make and examine corpora."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.api.resources import DEFAULT_WORKERS, Place, Workers, as_path, configure, flag_edits
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits, open_corpus
from mlcompopt.corpus import check as checking
from mlcompopt.corpus import split as splitting
from mlcompopt.corpus.builds import DatabaseCapture
from mlcompopt.pool import usable_cpu_count
from mlcompopt.run.reporting import Progress
from mlcompopt.run.reporting.extraction import print_extraction, print_verdict
from mlcompopt.toolchains.llvm.clang import find_toolchain

_log = logging.getLogger(__name__)


def extract(
    compile_commands: Place,
    output_dir: Place,
    *,
    program: Place | None = None,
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
    folder = as_path(output_dir)
    capture = DatabaseCapture(
        as_path(compile_commands),
        None if program is None else as_path(program),
        link_command,
        None if link_directory is None else as_path(link_directory),
        opt_level,
        FlagEdits(add_flags, delete_flags),
        clang_path,
    )
    with Progress.counter("Extracting") as progress:
        result = capture.extract(folder, workers.count, progress)
    if not quiet:
        print_extraction(result, folder, bool(opt_level or add_flags or delete_flags))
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
    corpus, toolchain = open_corpus(as_path(data_path), flag_edits()), find_toolchain(clang_path)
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
    if not quiet:
        print(f"{'modules':>9} {'bitcode bytes':>15}  corpus")
        for name, modules in parts.items():
            size = sum(module.byte_size() for module in modules)
            print(f"{len(modules):9,} {size:15,}  {folder / name}")
    return {name: folder / name for name in parts}
