"""Trains an inlining policy on one or more corpora.

With --validation_data_path, snapshots are scored on CPUs that training leaves idle, and
ROOT_DIR/best_policy is the best of them. Without it, a corpus that is a program is scored itself.
Running the same command again resumes.
"""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from mlcompopt.cli import options
from mlcompopt.cli.options import FLAGS
from mlcompopt.toolchains.llvm.clang import Clang

_log = logging.getLogger(__name__)


def define_flags() -> None:
    flags.DEFINE_string("root_dir", None, "The run's folder. It is made if need be.")
    flags.DEFINE_multi_string("data_path", [], "A corpus to train on. Repeatable.")
    flags.DEFINE_multi_string(
        "validation_data_path", [], "A held-out corpus that picks the best policy. Repeatable."
    )
    flags.DEFINE_multi_string(
        "test_data_path", [], "A held-out corpus that is scored once, at the end. Repeatable."
    )
    define_run_flags(time_budget=600)
    options.define_clang_path()


def define_run_flags(time_budget: float) -> None:
    flags.DEFINE_float(
        "time_budget",
        time_budget,
        "Seconds to run for this time. The last validation and the test come on top.",
        lower_bound=0,
    )
    flags.register_validator("time_budget", math.isfinite, "it must be a finite number")
    flags.DEFINE_integer(
        "seed",
        0,
        "The same seed and number of rounds give the same policy.",
        lower_bound=0,
        upper_bound=2**63 - 1,
    )
    options.define_worker_flags()
    options.define_gin_flags()


def run() -> None:
    started = time.monotonic()
    root_dir = options.as_path(options.required("root_dir"))
    data = options.required("data_path")

    from mlcompopt.cli import settings

    settings.load_gin()
    train_on(root_dir, None, data, FLAGS.validation_data_path, FLAGS.test_data_path, started)


def train_on(
    root_dir: Path,
    toolchain: Clang | None,
    data: Sequence[str | Path],
    validation: Sequence[str | Path],
    test: Sequence[str | Path],
    started: float | None = None,
) -> None:
    """Runs the training that the flags and gin describe, and prints its summary."""
    from mlcompopt.api.resources import open_corpora
    from mlcompopt.cli import settings
    from mlcompopt.corpus.builds import toolchain_for
    from mlcompopt.optimizers.gradient import Run, train
    from mlcompopt.run.reporting import print_next_step, print_summary

    corpora = open_corpora(data)
    toolchain = toolchain or toolchain_for(corpora, FLAGS.clang_path)
    plan = Run(
        root_dir=root_dir.absolute(),
        toolchain=toolchain,
        corpora=corpora,
        validation_corpora=open_corpora(validation),
        test_corpora=open_corpora(test),
        time_budget=FLAGS.time_budget,
        seed=FLAGS.seed,
        cpus=settings.workers().cpu_plan(),
        started=started,
    )
    _log.info("Compiler: %s", toolchain)
    try:
        train(plan, settings.workers().pool_maker(toolchain))
    except KeyboardInterrupt:
        _log.info("Run the same command again to resume.")
        raise
    print_summary(root_dir)
    print_next_step(root_dir)
