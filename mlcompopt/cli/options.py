"""Flags that several commands share."""

from pathlib import Path
from typing import Any

from absl import flags

from mlcompopt.base.errors import UserError

FLAGS = flags.FLAGS


def define_clang_path(default: str | None = None) -> None:
    fallback = (
        ""
        if default
        else " Default: a program's own, else clang 19 to 22 on PATH, else the wheel's."
    )
    flags.DEFINE_string(
        "clang_path",
        default,
        f"The compiler: a path, a name on PATH, or `wheel` for the ziglang wheel's.{fallback}",
    )


def define_gin_flags() -> None:
    flags.DEFINE_multi_string("gin_files", [], "A gin file, read after the defaults. Repeatable.")
    flags.DEFINE_multi_string("gin_bindings", [], "A gin binding, applied last. Repeatable.")


def define_worker_flags() -> None:
    flags.DEFINE_integer(
        "num_workers", None, "Compiles at a time. Default: one for each usable CPU.", lower_bound=1
    )
    flags.DEFINE_float(
        "compilation_timeout",
        120,
        "Seconds that one compile may run. Paused time doesn't count.",
        lower_bound=0.001,
    )
    flags.DEFINE_string(
        "ray_address",
        None,
        "Compile on Ray: `local` starts it for this run, HOST:PORT joins a cluster.",
    )


def required(name: str) -> Any:
    """The value of a flag that must be given."""
    value = FLAGS[name].value
    if not value:
        raise UserError(f"--{name} is required. {FLAGS[name].help.partition(';')[0]}")
    return value


def as_path(value: str) -> Path:
    """A flag's value as a path. Shells leave the `~` in `--flag=~/x` to the program."""
    if not value:
        raise UserError("A path flag is empty. Give it a path, or leave it out.")
    return Path(value).expanduser()
