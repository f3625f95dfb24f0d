"""The clang in the ziglang wheel."""

import importlib.util
import os
from pathlib import Path

from mlcompopt.base.errors import UserError


def wheel_dir() -> Path:
    """The folder of the ziglang package, which holds clang, lld, headers and sources."""
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise UserError("The ziglang package is missing. Reinstall mlcompopt with pip.")
    return Path(spec.origin).parent


def wheel_driver() -> tuple[str, ...]:
    """The start of a driver command line that compiles for this machine unless told otherwise."""
    folder = wheel_dir()
    host = ("-target", f"{os.uname().machine}-linux-gnu", "-resource-dir", str(folder / "lib"))
    return (str(folder / "zig"), "clang", *host)


def wheel_linker() -> tuple[str, ...]:
    return (str(wheel_dir() / "zig"), "ld.lld")


def with_wheel(argv: list[str]) -> list[str]:
    """Spells out the compiler names `wheel` and `wheel++`."""
    if argv[0] not in ("wheel", "wheel++"):
        return argv
    return [*wheel_driver(), *(["--driver-mode=g++"] if argv[0] == "wheel++" else []), *argv[1:]]
