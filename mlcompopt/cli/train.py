"""Trains LLVM's inliner or register allocator, or finds GCC's options, on one or more corpora.

With --validation_data_path, snapshots are scored on CPUs that training leaves idle, and
ROOT_DIR/best_policy is the best of them. Without it, a corpus that is a program is scored itself.
Running the same command again resumes.
"""

from absl import flags

from mlcompopt.cli import options

REQUIRED = ("root_dir", "data_path")


def define_flags() -> None:
    flags.DEFINE_multi_string("data_path", [], "A corpus to train on. Repeatable.")
    flags.DEFINE_multi_string(
        "validation_data_path", [], "A held-out corpus that picks the best policy. Repeatable."
    )
    flags.DEFINE_multi_string(
        "test_data_path", [], "A held-out corpus that is scored once, at the end. Repeatable."
    )
    flags.DEFINE_enum("advisor", "inliner", ["inliner", "eviction", "priority"], "What to train.")
    text = "How. Default: imitation for the inliner and size, or else evolution."
    flags.DEFINE_enum("optimizer", None, ["imitation", "gradient", "evolution", "search"], text)
    flags.DEFINE_string("policy_path", None, "A policy that the trained advisor is added to.")
    options.define_run_flags(time_budget=600)
    options.define_limit_flags()
    options.define_clang_path()
