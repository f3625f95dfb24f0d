"""Scores a stored policy against the build without one, with the same code as validation.

Several policies are also set side by side, each with its lead over the first.
It exits with an error if a module fails under the policy, after writing the figures.
With --max_size or --strict it can gate CI.
"""

from absl import flags

from mlcompopt.cli import options

REQUIRED = ("data_path", "policy_path")
FIXED = {"must_build": True}


def define_flags() -> None:
    flags.DEFINE_multi_string("data_path", [], "A corpus, linked on its own. Repeatable.")
    text = "A policy's folder, `builtin`, or the folder of a TFLite model or a SavedModel."
    flags.DEFINE_multi_string("policy_path", [], f"{text} Repeatable.")
    flags.DEFINE_string(
        "output_path",
        None,
        "A .json file for the totals, .csv for each module, or .md for a review.",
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
    options.define_limit_flags()
    options.define_clang_path()
    options.define_worker_flags()
    options.define_gin_flags()
