"""Trains on the C++ libraries whose sources come with the ziglang wheel.

Every fourth module is held out, and the closing table shows its size under -Oz and under the best
policy. The corpus is built once, and kept in the user's cache folder.
"""

from mlcompopt.cli import options

REQUIRED = ()


def define_flags() -> None:
    options.define_run_flags(time_budget=180, root_dir="mlcompopt-demo")
    options.define_clang_path("wheel")
