"""The commands that take a stored policy."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from mlcompopt.api.resources import (
    DEFAULT_WORKERS,
    Place,
    PlaceList,
    Places,
    Workers,
    as_path,
    as_paths,
    configure,
    open_corpora,
)
from mlcompopt.api.snapshots import policy_for
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.freshness import staleness
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.deploy import exporting
from mlcompopt.deploy.instructions import instructions
from mlcompopt.measure.limits import Limits
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import Report
from mlcompopt.measure.suitability import mismatch
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.reporting import Progress, print_comparison, print_report, write_scores
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.memory import shortfall
from mlcompopt.toolchains.policy import Policy, builtin_with_network
from mlcompopt.validation.evaluation import evaluate_each

_log = logging.getLogger(__name__)


@overload
def evaluate(data_path: Places, policy_path: Place, **options: Any) -> Report: ...


@overload
def evaluate(data_path: Places, policy_path: PlaceList, **options: Any) -> list[Report]: ...


def evaluate(  # type: ignore[misc]
    data_path: Places,
    policy_path: Places,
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
) -> Report | list[Report]:
    """Scores a stored policy or a model against the build without one. A list gives a list.

    The report lists what failed under the policy. With `must_build`, `max_size` or `strict`, that
    raises instead, after the figures have been written.
    """
    output = None if output_path is None else _output(as_path(output_path))
    configure(gin_files, gin)
    limits = Limits.parse(workload_command, max_slowdown, max_stack_growth, objective)
    corpora = open_corpora(data_path)
    toolchain = toolchain_for(corpora, clang_path)
    paths = [*dict.fromkeys(as_paths(policy_path))]
    if not paths:
        raise UserError("There is no policy to score. Give at least one.")
    policies = [policy_for(path, corpora, toolchain) for path in paths]
    if inline_threshold is not None and isinstance(toolchain, Gcc):
        raise UserError("--inline_threshold is an option of clang, and this is GCC. Leave it out.")
    _log.info("Compiler: %s", toolchain)
    skips_c = any(policy.skips_c for policy in policies)
    if skips_c and any(m.is_c() for corpus in corpora for m in corpus.modules):
        _log.info("This policy leaves C to clang's own inliner. For a policy for C, train on C.")
    with workers.open() as pool, Progress.counter("Evaluating") as progress:
        about = inline_threshold, progress, limits.objective(corpora)
        reports = evaluate_each(pool, toolchain, HeldOut(corpora, ()), policies, *about)
    named = dict(zip(map(str, paths), reports, strict=True))
    try:
        if output:
            write_scores(named, output)
    finally:
        if not quiet:
            _print(named)
    faults = []
    for name, policy in zip(named, policies, strict=True):
        own = _faults(named[name], policy, corpora, max_size, strict, must_build)
        faults += [f"With {name}:", *own] if own and paths[1:] else own
    if faults:
        raise UserError("\n".join(faults))
    if isinstance(policy_path, str | os.PathLike):
        return reports[0]
    return [named[str(path)] for path in as_paths(policy_path)]


def _print(reports: dict[str, Report]) -> None:
    if len(reports) == 1:
        (only,) = reports.values()
        print_report(only, "Size in bytes")
        return
    for name, report in reports.items():
        print_report(report, f"Size in bytes, with {name}")
        print()
    print_comparison("The policies side by side", reports)


def _faults(
    report: Report,
    policy: Policy,
    corpora: Sequence[Corpus],
    max_size: int | None,
    strict: bool,
    must_build: bool,
) -> list[str]:
    if report.failed and (must_build or strict or max_size is not None):
        if unsafe := [(p.name, each) for p in report.programs.values() for each in p.violations]:
            lines = (f"The policy is unsafe for {name}: {each}." for name, each in unsafe)
            fix = "`mlcompopt run` drops what breaks a guard, and `shrink` makes a safe policy."
            return [*lines, *_excesses(report, max_size, strict), fix]
        return [
            f"{report.failed} of the compiles and links failed under this policy. If they timed "
            "out, raise --compilation_timeout; otherwise don't use the policy on this code."
        ]
    faults = list(_excesses(report, max_size, strict))
    for corpus in corpora if strict else ():
        faults += filter(None, [staleness(corpus), mismatch(policy.config, corpus)])
    return faults


def export(
    policy_path: Place,
    output_dir: Place,
    *,
    format: str = "plugin",
    data_path: Place | None = None,
    quiet: bool = True,
) -> Path:
    """Writes the policy in a form that a build or a compiler takes, and returns the folder."""
    source, folder = as_path(policy_path), as_path(output_dir).absolute()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    policy = Policy.load(source)
    if format == "patch":
        from mlcompopt.api.patching import export_patch

        said = export_patch(policy, open_corpora(data_path or _corpus_beside(source)), folder)
        if not quiet:
            print(*said, sep="\n")
        return folder
    if data_path:
        raise UserError("--data_path is for --format=patch alone. Leave it out.")
    if builtin.is_named(source) and format == "flags":
        policy = policy.without_network()
    elif builtin.is_named(source) and format not in ("cmake", "make"):
        policy = builtin_with_network(*builtin.chosen(source, Kind.NO_LTO, ""))
    exporting.export(policy, format, folder)
    if not quiet:
        print(*instructions(policy, source, format, as_path(output_dir)), sep="\n")
    return folder


def _corpus_beside(policy: Path) -> Path:
    run = policy.absolute().parent if policy.is_dir() else policy.absolute().parent.parent
    if not (corpus := RunFolder(run).corpus).is_dir():
        raise UserError(
            "A patch needs the program's corpus, which `extract` makes. Give --data_path."
        )
    return corpus


def _excesses(report: Report, max_size: int | None, strict: bool) -> Iterator[str]:
    for name, sizes in report.corpora.items():
        size = sizes.policy_linked_size
        if max_size is not None and size > max_size:
            yield f"{name} has {size:,} bytes, which is {size - max_size:,} over --max_size."
        overflow = report.programs[name].overflow if strict and name in report.programs else {}
        yield from (f"{name} {shortfall(part, n)}." for part, n in overflow.items())
        if strict and report.for_speed and report.gain < 0:
            yield f"{name} executes more instructions than with no policy. Build without it."
        if strict and not report.for_speed and sizes.linked_reduction < 0:
            yield (
                f"{name} is {size - sizes.default_linked_size:,} bytes larger than with no policy. "
                "Run `mlcompopt shrink` again, or build without it."
            )


def _output(path: Path) -> Path:
    """Refuses a bad path before the compiles, not after."""
    if path.suffix.lower() not in (".json", ".csv", ".md") or path.is_dir():
        raise UserError(f"--output_path is {path}. Give a file that ends in .json, .csv or .md.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Can't write in {path.parent}. Give another --output_path.")
    return path
