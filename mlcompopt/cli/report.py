"""Writes a run's report.html and prints its summary. The run may still be training."""

from absl import flags

REQUIRED = ("root_dir",)


def define_flags() -> None:
    flags.DEFINE_string("root_dir", None, "The folder of a training run.")
