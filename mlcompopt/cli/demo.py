"""Trains on the C++ libraries whose sources come with the ziglang wheel.

Every fourth module is held out, and the closing table shows its size under -Oz and under the best
policy. The corpus is built once, and kept in the user's cache folder.
"""

from absl import flags

from mlcompopt.cli import options, train
from mlcompopt.cli.options import FLAGS
from mlcompopt.toolchains.llvm.clang import find_toolchain


def define_flags() -> None:
    flags.DEFINE_string("root_dir", "mlcompopt-demo", "The run's folder. It is made if need be.")
    train.define_run_flags(time_budget=180)
    options.define_clang_path("wheel")


def run() -> None:
    from mlcompopt.cli import settings
    from mlcompopt.corpus.demo import demo_corpora
    from mlcompopt.run.reporting import Progress

    root_dir = options.as_path(FLAGS.root_dir)
    settings.load_gin()
    toolchain = find_toolchain(FLAGS.clang_path)
    with Progress.counter("Building the corpus") as tick:
        corpus, held_out = demo_corpora(toolchain, tick)
    train.train_on(root_dir, toolchain, [corpus], [held_out], [])
