"""Searches for the smallest binary of one program that passes its test.

Give it a build (--compile_commands, with --program or --link_command) or a program's corpus
(--data_path). ROOT_DIR/best_policy is the result. Running the same command again goes on from it.
"""

import logging
import time

from absl import flags

from mlcompopt.base.errors import UserError
from mlcompopt.cli import extract, options, train
from mlcompopt.cli.options import FLAGS

_log = logging.getLogger(__name__)


def define_flags() -> None:
    flags.DEFINE_string("root_dir", None, "The run's folder. It is made if need be.")
    flags.DEFINE_string("data_path", None, "A program's corpus, in place of a build.")
    extract.define_build_flags()
    flags.DEFINE_string(
        "check_command", None, "A test that each best must pass; {program} stands for its binary."
    )
    flags.DEFINE_multi_string(
        "exempt_functions", [], "A pattern for functions whose code must stay as it is. Repeatable."
    )
    flags.DEFINE_multi_string("exempt_files", [], "The same for source files. Repeatable.")
    flags.DEFINE_bool(
        "experimental", False, "Also try options that LLVM leaves off. Needs --check_command."
    )
    flags.DEFINE_bool(
        "network", True, "With --nonetwork, the result is flags alone, and builds need no Python."
    )
    flags.DEFINE_string("policy_path", None, "A policy to start from.")
    train.define_run_flags(time_budget=600)
    options.define_clang_path()


def run() -> None:
    started = time.monotonic()
    root_dir = options.as_path(options.required("root_dir")).absolute()
    names_build = FLAGS.compile_commands and (FLAGS.program or FLAGS.link_command)
    if bool(FLAGS.data_path) == bool(FLAGS.compile_commands) or not (
        FLAGS.data_path or names_build
    ):
        raise UserError(
            "Name one program: --compile_commands with --program or --link_command, or --data_path."
        )

    from mlcompopt.api.resources import open_corpora
    from mlcompopt.cli import settings
    from mlcompopt.corpus.builds import toolchain_for
    from mlcompopt.measure.worker.checking import Check
    from mlcompopt.optimizers.search import Shrinking, shrink
    from mlcompopt.run.folder import RunFolder
    from mlcompopt.run.reporting import print_summary
    from mlcompopt.run.reporting.summary import print_build_lines, print_switches
    from mlcompopt.toolchains.policy import Policy

    settings.load_gin()
    check = None if FLAGS.check_command is None else Check.parse(FLAGS.check_command)
    start = FLAGS.policy_path and options.as_path(FLAGS.policy_path)
    if start:
        Policy.load(start)  # A wrong path is refused before the extraction.
    folder = RunFolder(root_dir)
    if names_build:
        with folder.claim():
            extract.extract_to(folder.corpus)
    (corpus,) = open_corpora([FLAGS.data_path or folder.corpus])
    toolchain = toolchain_for([corpus], FLAGS.clang_path)
    request = Shrinking(
        root_dir=root_dir,
        toolchain=toolchain,
        corpus=corpus,
        time_budget=FLAGS.time_budget,
        cpus=settings.workers().cpu_plan(),
        seed=FLAGS.seed,
        check=check,
        experimental=FLAGS.experimental,
        network=FLAGS.network,
        exempt_functions=FLAGS.exempt_functions,
        exempt_files=FLAGS.exempt_files,
        start=Policy.load(start, corpus.kind, corpus.triple) if start else None,
        started=started,
    )
    if not names_build:
        _log.info("Compiler: %s", toolchain)
    if check is None:
        _log.info("There is no --check_command, so test the result yourself.")
    try:
        shrink(request, settings.workers().pool_maker(toolchain), print_switches)
    except KeyboardInterrupt:
        _log.info("%s has the best so far. The same command resumes.", folder.best_policy)
        raise
    print_summary(root_dir)
    print_build_lines(root_dir)
