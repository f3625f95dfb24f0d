"""Flags that several commands share, and how flags become the arguments of `api`'s functions."""

import math
from collections.abc import Iterable
from typing import Any

from absl import flags

from mlcompopt.base.errors import UserError

WORKER_FLAGS = {
    "num_workers": "count",
    "compilation_timeout": "timeout",
    "ray_address": "ray_address",
}
"""These are the fields of the argument `workers`."""
RENAMED_FLAGS = {"gin_bindings": "gin"}


def arguments_of(names: Iterable[str], required: Iterable[str]) -> dict[str, Any]:
    """The parsed values of these flags, as keyword arguments."""
    for name in required:
        if not flags.FLAGS[name].value:
            raise UserError(f"--{name} is required. {flags.FLAGS[name].help.partition(';')[0]}")
    values = {RENAMED_FLAGS.get(name, name): flags.FLAGS[name].value for name in names}
    if own := {field: values.pop(flag) for flag, field in WORKER_FLAGS.items() if flag in values}:
        from mlcompopt.api import Workers

        values["workers"] = Workers(**own)
    return values


def define_clang_path(default: str | None = None) -> None:
    usual = " Default: a program's own, else clang 19 to 22 on PATH, else the wheel's."
    text = "The compiler: a path, a name on PATH, or `wheel` for the ziglang wheel's."
    flags.DEFINE_string("clang_path", default, text + usual * (default is None))


def define_limit_flags() -> None:
    text = "What is to fall: the bytes, or the instructions that --workload_command executes."
    flags.DEFINE_enum("objective", "size", ["size", "speed"], text)
    text = "A typical run of {program}, under which its executed instructions are counted."
    flags.DEFINE_string("workload_command", None, text)
    text = "The fraction by which that count may exceed your own build's: 0.01 allows 1%."
    flags.DEFINE_float("max_slowdown", None, text)
    text = "The bytes by which the stack under any entry point may exceed your own build's."
    flags.DEFINE_integer("max_stack_growth", None, text)


def define_gin_flags() -> None:
    flags.DEFINE_multi_string("gin_files", [], "A gin file, read after the defaults. Repeatable.")
    flags.DEFINE_multi_string("gin_bindings", [], "A gin binding, applied last. Repeatable.")


def define_num_workers() -> None:
    flags.DEFINE_integer(
        "num_workers", None, "Compiles at a time. Default: one for each usable CPU.", lower_bound=1
    )


def define_worker_flags(ray: bool = True) -> None:
    define_num_workers()
    text = "Seconds that one compile may run. Paused time doesn't count."
    flags.DEFINE_float("compilation_timeout", 120, text, lower_bound=0.001)
    if ray:
        text = "Compile on Ray: `local` starts it for this run, HOST:PORT joins a cluster."
        flags.DEFINE_string("ray_address", None, text)


def define_run_flags(
    time_budget: float,
    root_dir: str | None = None,
    seed: str = "The same seed and number of rounds give the same policy.",
) -> None:
    flags.DEFINE_string("root_dir", root_dir, "The run's folder. It is made if need be.")
    text = "Seconds to run for this time. The last validation and the test come on top."
    flags.DEFINE_float("time_budget", time_budget, text, lower_bound=0)
    flags.register_validator("time_budget", math.isfinite, "it must be a finite number")
    flags.DEFINE_integer("seed", 0, seed, lower_bound=0, upper_bound=2**63 - 1)
    define_worker_flags()
    define_gin_flags()
