"""Reads and compiles each module of a corpus, and reports what would spoil training.

The exit status is 1 if a module can't be compiled to ELF, or if none asks the inliner anything.
"""

import logging

from absl import flags

from mlcompopt.base.errors import UserError
from mlcompopt.cli import options

_log = logging.getLogger(__name__)


def define_flags() -> None:
    flags.DEFINE_string("data_path", None, "The corpus to check.")
    flags.DEFINE_integer("examples", 5, "Modules to name for each kind of problem.", lower_bound=0)
    options.define_clang_path()
    flags.DEFINE_integer(
        "num_workers", None, "Compiles at a time. Default: one for each usable CPU.", lower_bound=1
    )
    flags.DEFINE_float(
        "compilation_timeout", 120, "Seconds that one compile may run.", lower_bound=0.001
    )
    options.define_gin_flags()


def run() -> None:
    from mlcompopt.api.resources import flag_edits
    from mlcompopt.cli import settings
    from mlcompopt.corpus import open_corpus
    from mlcompopt.corpus.check import check
    from mlcompopt.corpus.inspection import Flaw
    from mlcompopt.pool import usable_cpu_count
    from mlcompopt.run.reporting.progress import Progress
    from mlcompopt.toolchains.llvm.clang import find_toolchain

    settings.load_gin()
    corpus = open_corpus(options.as_path(options.required("data_path")), flag_edits())
    toolchain = find_toolchain(options.FLAGS.clang_path)
    _log.info("Compiler: %s", toolchain)
    with Progress.counter("Checking") as progress:
        verdict = check(
            corpus,
            toolchain,
            workers=options.FLAGS.num_workers or usable_cpu_count(),
            timeout=options.FLAGS.compilation_timeout,
            progress=progress,
        )

    shown = options.FLAGS.examples
    for flaw in Flaw:
        if found := [finding for finding in verdict.findings if finding.flaw is flaw]:
            title, advice = flaw.value
            print(f"{'error' if flaw.is_fatal else 'note'}: {title} ({len(found):,}). {advice}")
            for finding in found[:shown]:
                detail = finding.detail.partition("\n")[0]
                print(f"  {finding.module}: {detail}" if detail else f"  {finding.module}")
            if len(found) > shown > 0:
                print(f"  and {len(found) - shown:,} more; --examples shows them")
    print(
        f"{verdict.usable:,} of {len(corpus.modules):,} modules can be trained on, "
        f"with {verdict.decisions:,} inlining decisions."
    )
    if broken := sum(finding.flaw.is_fatal for finding in verdict.findings):
        raise UserError(f"{broken:,} of the modules can't be trained on. The fixes are above.")
    if not verdict.usable:
        raise UserError("No module asks the inliner anything. Extract with --opt_level=Oz.")
