"""Scores a stored policy against clang's own inliner, with the same code as validation.

It exits with an error if a module fails under the policy, after writing the figures.
With --max_size or --strict it can gate CI.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from mlcompopt.base.errors import UserError
from mlcompopt.cli import options

if TYPE_CHECKING:
    from mlcompopt.measure.report import Report


def define_flags() -> None:
    flags.DEFINE_multi_string("data_path", [], "A corpus, linked on its own. Repeatable.")
    flags.DEFINE_string("policy_path", None, "A run's best_policy folder, or `builtin`.")
    flags.DEFINE_string(
        "output_path", None, "A .json file for the totals, or a .csv file with a row per module."
    )
    flags.DEFINE_integer(
        "inline_threshold",
        None,
        "Also measure clang with this -inline-threshold.",
        lower_bound=-(2**31),
        upper_bound=2**31 - 1,
    )
    flags.DEFINE_integer(
        "max_size", None, "Fail if a corpus has more linked bytes under the policy.", lower_bound=0
    )
    flags.DEFINE_bool(
        "strict",
        False,
        "Fail if the policy loses to none or steps aside, or if a corpus is stale.",
    )
    options.define_clang_path()
    options.define_worker_flags()
    options.define_gin_flags()


def run() -> None:
    data_paths = options.required("data_path")
    policy_path = options.as_path(options.required("policy_path"))
    output = None if options.FLAGS.output_path is None else _output(options.FLAGS.output_path)

    import logging

    from mlcompopt.api.resources import open_corpora
    from mlcompopt.cli import settings
    from mlcompopt.corpus.builds import toolchain_for
    from mlcompopt.corpus.freshness import staleness
    from mlcompopt.measure.scoring import evaluate, mismatch
    from mlcompopt.run.reporting import Progress, print_report, write_scores
    from mlcompopt.toolchains.llvm.bitcode import is_c
    from mlcompopt.toolchains.policy import Policy

    settings.load_gin()
    corpora = open_corpora(data_paths)
    policy = Policy.load(policy_path, corpora[0].kind, corpora[0].triple)
    toolchain = toolchain_for(corpora, options.FLAGS.clang_path)
    log = logging.getLogger(__name__)
    log.info("Compiler: %s", toolchain)
    if policy.skips_c and any(is_c(m.bitcode) for corpus in corpora for m in corpus.modules):
        log.info("This policy leaves C to clang's own inliner. For a policy for C, train on C.")
    policy.columns(toolchain.features)
    threshold = options.FLAGS.inline_threshold
    with settings.workers().open(toolchain) as pool, Progress.counter("Evaluating") as progress:
        report = evaluate(pool, toolchain, corpora, policy, threshold=threshold, progress=progress)
    try:
        if output:
            write_scores(report, output)
    finally:
        print_report(report, "Size in bytes")
    if report.failed:
        raise UserError(
            f"{report.failed} of the compiles and links failed under this policy. If they timed "
            "out, raise --compilation_timeout; otherwise don't use the policy on this code."
        )
    faults = _over_budget(report, options.FLAGS.max_size)
    if options.FLAGS.strict:
        faults += _losses(report)
        for corpus in corpora:
            faults += filter(None, [staleness(corpus), mismatch(policy.tuning, corpus)])
    if faults:
        raise UserError("\n".join(faults))


def _over_budget(report: "Report", budget: int | None) -> list[str]:
    return [
        f"{name} has {sizes.policy_linked_size:,} bytes, which is "
        f"{sizes.policy_linked_size - budget:,} over --max_size."
        for name, sizes in report.corpora.items()
        if budget is not None and sizes.policy_linked_size > budget
    ]


def _losses(report: "Report") -> list[str]:
    return [
        f"{name} is {sizes.policy_linked_size - sizes.default_linked_size:,} bytes larger than "
        "with no policy. Run `mlcompopt shrink` again, or build without it."
        for name, sizes in report.corpora.items()
        if sizes.linked_reduction < 0
    ]


def _output(value: str) -> Path:
    """Refuses a bad path before the compiles, not after."""
    path = options.as_path(value)
    if path.suffix.lower() not in (".json", ".csv") or path.is_dir():
        raise UserError(f"--output_path is {path}. Give a file that ends in .json or .csv.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Can't write in {path.parent}. Give another --output_path.")
    return path
