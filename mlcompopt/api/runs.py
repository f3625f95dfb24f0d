"""The commands that make a policy in a run's folder, and the one that reports on such a run."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from mlcompopt.api import confirming, shrinking, training
from mlcompopt.api.corpora import extract
from mlcompopt.api.resources import (
    DEFAULT_WORKERS,
    Place,
    PlaceList,
    Places,
    Workers,
    as_path,
    as_paths,
    configure,
    load_policy,
    open_corpora,
)
from mlcompopt.base.errors import UserError
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.measure.ladder import check_names
from mlcompopt.measure.limits import Limits
from mlcompopt.measure.report import Report
from mlcompopt.measure.worker.checking import Check
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.reporting import Progress, print_next_step, print_summary, write_report
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.run.reporting.summary import print_build_lines, print_ladder, print_runs
from mlcompopt.toolchains.gcc import newlib
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.policy import Policy

_log = logging.getLogger(__name__)


def shrink(
    data_path: Place | None = None,
    root_dir: Place | None = None,
    *,
    compile_commands: Place | None = None,
    build_command: str | None = None,
    clean_command: str | None = None,
    program: Places | None = None,
    check_command: str | None = None,
    workload_command: str | None = None,
    max_slowdown: float | None = None,
    max_stack_growth: int | None = None,
    objective: str = "size",
    rungs: Sequence[str] = (),
    library_source: Place | None = None,
    time_budget: float = 600,
    exempt_functions: Sequence[str] = (),
    exempt_files: Sequence[str] = (),
    experimental: bool = False,
    network: bool = True,
    policy_path: Place | None = None,
    seed: int = 0,
    link_command: str | None = None,
    link_directory: Place | None = None,
    opt_level: str | None = None,
    clang_path: str | None = None,
    delete_flags: Sequence[str] = (),
    add_flags: Sequence[str] = (),
    workers: Workers = DEFAULT_WORKERS,
    gin: Sequence[str] = (),
    gin_files: Sequence[Place] = (),
    quiet: bool = True,
) -> Report | None:
    """Searches a program's corpus or build, and returns the report of `root_dir/best_policy`."""
    started = time.monotonic()
    if root_dir is None:
        raise UserError("root_dir is required. It is the run's folder.")
    names_build = bool(compile_commands) or build_command is not None
    if bool(data_path) == names_build or not (data_path or program or link_command):
        raise UserError(
            "Name one program: --build_command with --program, --compile_commands with --program "
            "or --link_command, or --data_path."
        )
    configure(gin_files, gin)
    folder = RunFolder(as_path(root_dir).absolute())
    check = None if check_command is None else Check.parse(check_command)
    limits = Limits.parse(workload_command, max_slowdown, max_stack_growth, objective)
    check_names(rungs)
    source = newlib.require_source(as_path(library_source)) if library_source else None
    if policy_path:
        Policy.load(as_path(policy_path))  # A wrong path is refused before the extraction.
    building = {
        "build_command": build_command,
        "clean_command": clean_command,
        "program": program,
        "link_command": link_command,
        "link_directory": link_directory,
        "opt_level": opt_level,
        "delete_flags": delete_flags,
        "add_flags": add_flags,
    }
    if data_path and (idle := [name for name, value in building.items() if value]):
        raise UserError(
            f"--{idle[0]} is for extracting a build, and --data_path is extracted already."
        )
    advice = f"{folder.best_policy} has the best so far. The same command resumes."
    with folder.claim():
        if names_build:
            given: dict[str, Any] = {**building, "clang_path": clang_path, "workers": workers}
            extract(compile_commands, folder.corpus, **given, quiet=quiet)
        corpora = open_corpora(data_path or folder.corpus)
        request = shrinking.Shrinking(
            root_dir=folder.root,
            toolchain=toolchain_for(corpora, clang_path),
            corpus=corpora[0],
            time_budget=time_budget,
            cpus=workers.cpu_plan(),
            seed=seed,
            check=check,
            experimental=experimental,
            network=network,
            exempt_functions=exempt_functions,
            exempt_files=exempt_files,
            start=load_policy(policy_path, corpora) if policy_path else None,
            started=started,
            limits=limits,
            rungs=rungs,
            library_source=source,
            other_programs=corpora[1:],
        )
        if data_path:
            _log.info("Compiler: %s", request.toolchain)
        if check is None:
            _log.info("There is no --check_command, so test the result yourself.")
        with _on_interrupt(advice):
            advise = (lambda _: None) if quiet else lambda rows: print_ladder(rows, bool(check))
            shrinking.shrink(request, workers.open, advise, folder)
            best = RunRecord.read(folder.root).best
            confirmation = confirming.last_word(corpora, folder, best, check)
    if not quiet:
        graph = corpora[0].program
        print_summary(folder.root, confirmation)
        print_build_lines(folder.root, graph.commands.build if graph else ())
    return best


def train(
    data_path: Places,
    root_dir: Place,
    *,
    validation_data_path: Places = (),
    test_data_path: Places = (),
    advisor: str = "inliner",
    optimizer: str | None = None,
    policy_path: Place | None = None,
    objective: str = "size",
    workload_command: str | None = None,
    max_slowdown: float | None = None,
    max_stack_growth: int | None = None,
    time_budget: float = 600,
    seed: int = 0,
    clang_path: str | None = None,
    workers: Workers = DEFAULT_WORKERS,
    gin: Sequence[str] = (),
    gin_files: Sequence[Place] = (),
    quiet: bool = True,
) -> Report | None:
    """Trains, and returns the report of `root_dir/best_policy` if anything scored it."""
    started, root = time.monotonic(), as_path(root_dir)
    configure(gin_files, gin)
    limits = Limits.parse(workload_command, max_slowdown, max_stack_growth, objective)
    data, held_out, test = map(open_corpora, (data_path, validation_data_path, test_data_path))
    if not data:
        raise UserError("There is no corpus to train on. Give at least one.")
    toolchain, cpus = toolchain_for([*data, *held_out, *test], clang_path), workers.cpu_plan()
    run = training.Run(
        root.absolute(),
        toolchain,
        data,
        held_out,
        test,
        time_budget,
        seed,
        cpus,
        started=started,
        limits=limits,
        advisor=advisor,
        optimizer=optimizer,
        start=load_policy(policy_path, data) if policy_path else None,
    )
    _log.info("Compiler: %s", toolchain)
    with _on_interrupt("Run the same command again to resume."):
        training.train(run, workers.open)
    if not quiet:
        print_summary(root)
        print_next_step(root)
    return RunRecord.read(root).best


def demo(
    root_dir: Place = "mlcompopt-demo",
    *,
    time_budget: float = 180,
    seed: int = 0,
    workers: Workers = DEFAULT_WORKERS,
    clang_path: str = "wheel",
    gin: Sequence[str] = (),
    gin_files: Sequence[Place] = (),
    quiet: bool = True,
) -> Report | None:
    """Trains on the C++ libraries that come with the wheel's clang, with a quarter held out."""
    configure(gin_files, gin)  # A wrong binding is refused before the corpus is built.
    with Progress.counter("Building the corpus") as tick:
        corpus, held_out = demo_corpora(find_toolchain(clang_path), tick)
    return train(
        corpus,
        root_dir,
        validation_data_path=held_out,
        time_budget=time_budget,
        seed=seed,
        clang_path=clang_path,
        workers=workers,
        gin=gin,
        gin_files=gin_files,
        quiet=quiet,
    )


@overload
def report(root_dir: Place, *, quiet: bool = True) -> Path: ...


@overload
def report(root_dir: PlaceList, *, quiet: bool = True) -> list[Path]: ...


def report(root_dir: Places, *, quiet: bool = True) -> Path | list[Path]:
    """Writes the report.html of a run, which may be under way, and returns its path.

    A list of runs gives a list of paths, and prints their best policies side by side.
    """
    roots = as_paths(root_dir)
    paths = [write_report(root) for root in roots]
    if not quiet:
        if len(roots) == 1:
            print_summary(roots[0])
        else:
            print_runs(roots)
        print("", *(f"Report: {path}" for path in paths), sep="\n")
    return paths[0] if isinstance(root_dir, str | os.PathLike) else paths


@contextlib.contextmanager
def _on_interrupt(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _log.info("%s", advice)
        raise
