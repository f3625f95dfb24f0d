"""Reads and compiles each module of a corpus, and reports what would spoil training.

The exit status is 1 if a module can't be compiled to ELF, or if none asks the inliner anything.
"""

from absl import flags

from mlcompopt.cli import options

REQUIRED = ("data_path",)


def define_flags() -> None:
    flags.DEFINE_string("data_path", None, "The corpus to check.")
    flags.DEFINE_integer("examples", 5, "Modules to name for each kind of problem.", lower_bound=0)
    options.define_clang_path()
    options.define_worker_flags(ray=False)
    options.define_gin_flags()
