"""The commands that take a stored policy."""

import contextlib
import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlcompopt.api.resources import (
    DEFAULT_WORKERS,
    Place,
    Places,
    Workers,
    as_path,
    configure,
    open_corpora,
)
from mlcompopt.base.errors import UserError
from mlcompopt.corpus.builds import toolchain_for
from mlcompopt.corpus.freshness import staleness
from mlcompopt.deploy import exporting, running
from mlcompopt.deploy.instructions import instructions
from mlcompopt.measure.limits import Limits
from mlcompopt.measure.real_build import restoring
from mlcompopt.measure.report import Report
from mlcompopt.measure.suitability import mismatch
from mlcompopt.run import evaluation
from mlcompopt.run.reporting import Progress, print_report, write_scores
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.llvm.bitcode import is_c
from mlcompopt.toolchains.policy import Policy, builtin_with_network
from mlcompopt.toolchains.tuning import Kind

_GRACE_SECONDS = 3

_log = logging.getLogger(__name__)


def evaluate(
    data_path: Places,
    policy_path: Place,
    *,
    output_path: Place | None = None,
    inline_threshold: int | None = None,
    max_size: int | None = None,
    strict: bool = False,
    workload_command: str | None = None,
    max_slowdown: float | None = None,
    max_stack_growth: int | None = None,
    objective: str = "size",
    clang_path: str | None = None,
    workers: Workers = DEFAULT_WORKERS,
    gin: Sequence[str] = (),
    gin_files: Sequence[Place] = (),
    must_build: bool = False,
    quiet: bool = True,
) -> Report:
    """Scores a stored policy against the build without one.

    The report lists what failed under the policy. With `must_build`, `max_size` or `strict`, that
    raises instead, after the figures have been written.
    """
    output = None if output_path is None else _output(as_path(output_path))
    configure(gin_files, gin)
    limits = Limits.parse(workload_command, max_slowdown, max_stack_growth, objective)
    corpora = open_corpora(data_path, watched=True)
    toolchain = toolchain_for(corpora, clang_path)
    build = [(c.kind, builtin.GCC if isinstance(toolchain, Gcc) else c.triple) for c in corpora]
    policy = Policy.load(as_path(policy_path), *(build[0] if build else ()))
    _log.info("Compiler: %s", toolchain)
    if policy.skips_c and any(is_c(m.bitcode) for corpus in corpora for m in corpus.modules):
        _log.info("This policy leaves C to clang's own inliner. For a policy for C, train on C.")
    watched = corpora[0].watched if corpora else None
    tree = restoring(watched) if watched and watched.obstacle else contextlib.nullcontext()
    with tree, workers.open(toolchain) as pool, Progress.counter("Evaluating") as progress:
        report = evaluation.evaluate(
            pool,
            toolchain,
            corpora,
            policy,
            threshold=inline_threshold,
            progress=progress,
            limits=limits,
        )
    try:
        if output:
            write_scores(report, output)
    finally:
        if not quiet:
            print_report(report, "Size in bytes")
    if report.failed and (must_build or strict or max_size is not None):
        if unsafe := [(p.name, each) for p in report.programs.values() for each in p.violations]:
            lines = (f"The policy is unsafe for {name}: {each}." for name, each in unsafe)
            fix = "Don't build with it. `mlcompopt shrink` on this program makes a safe policy."
            raise UserError("\n".join([*lines, fix]))
        raise UserError(
            f"{report.failed} of the compiles and links failed under this policy. If they timed "
            "out, raise --compilation_timeout; otherwise don't use the policy on this code."
        )
    faults = list(_excesses(report, max_size, strict))
    for corpus in corpora if strict else ():
        faults += filter(None, [staleness(corpus), mismatch(policy.tuning, corpus)])
    if faults:
        raise UserError("\n".join(faults))
    return report


def export(
    policy_path: Place, output_dir: Place, *, format: str = "plugin", quiet: bool = True
) -> Path:
    """Writes the policy in a form that a build or a compiler takes, and returns the folder."""
    source, folder = as_path(policy_path), as_path(output_dir).absolute()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    policy = Policy.load(source)
    if builtin.is_named(source) and format == "flags":
        policy = policy.without_network()
    elif builtin.is_named(source) and format != "cmake":
        policy = builtin_with_network(*builtin.chosen(source, Kind.NO_LTO, ""))
    exporting.export(policy, format, folder)
    if not quiet:
        print(*instructions(policy, source, format, folder), sep="\n")
    return folder


def run(command: Sequence[str], policy_path: Place) -> int:
    """Runs a build under a policy, with this process's streams, and returns its exit status."""
    if isinstance(command, str) or not command:
        raise UserError("Give the build's command as words: mlcompopt run --policy_path=P -- make")
    Policy.load(path := as_path(policy_path))
    # Make hands its job slots down as open files.
    with subprocess.Popen(running.command(str(path), command), close_fds=False) as process:
        try:
            return process.wait()
        finally:  # After Ctrl-C, a build takes a moment to delete its half-made files.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()


def _excesses(report: Report, max_size: int | None, strict: bool) -> Iterator[str]:
    for name, sizes in report.corpora.items():
        size = sizes.policy_linked_size
        if max_size is not None and size > max_size:
            yield f"{name} has {size:,} bytes, which is {size - max_size:,} over --max_size."
        overflow = report.programs[name].overflow if strict and name in report.programs else {}
        yield from (f"{name} is {n:,} bytes too large for {part}." for part, n in overflow.items())
        if strict and report.for_speed and report.gain < 0:
            yield f"{name} executes more instructions than with no policy. Build without it."
        if strict and not report.for_speed and sizes.linked_reduction < 0:
            yield (
                f"{name} is {size - sizes.default_linked_size:,} bytes larger than with no policy. "
                "Run `mlcompopt shrink` again, or build without it."
            )


def _output(path: Path) -> Path:
    """Refuses a bad path before the compiles, not after."""
    if path.suffix.lower() not in (".json", ".csv") or path.is_dir():
        raise UserError(f"--output_path is {path}. Give a file that ends in .json or .csv.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Can't write in {path.parent}. Give another --output_path.")
    return path
