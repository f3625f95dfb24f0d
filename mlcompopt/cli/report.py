"""Writes a run's report.html and prints its summary. The run may still be training.

Of several runs, it prints the best policies side by side, each with its lead over the first.
"""

from absl import flags

REQUIRED = ("root_dir",)


def define_flags() -> None:
    flags.DEFINE_multi_string("root_dir", [], "The folder of a run. Repeatable.")
