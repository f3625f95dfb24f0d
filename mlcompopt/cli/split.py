"""Divides a corpus into disjoint train/, validation/ and test/ corpora.

Each gets a like mix of small and large modules, and identical modules stay together.
"""

from absl import flags

REQUIRED = ("data_path", "output_dir")


def define_flags() -> None:
    flags.DEFINE_string("data_path", None, "The corpus to divide.")
    flags.DEFINE_string(
        "output_dir", None, "Where the parts go: a new or empty folder, or an earlier split."
    )
    flags.DEFINE_float("validation_fraction", 0.15, "The share of modules for validation, or 0.")
    flags.DEFINE_float("test_fraction", 0.15, "The share of modules for the final test, or 0.")
    flags.DEFINE_integer("seed", 0, "The same seed and corpus give the same parts.")
