"""Finds the lld that goes with a clang."""

import functools
import os
import shutil
import subprocess

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.llvm.clang import Clang


def program_linker(toolchain: Clang, kind: Kind) -> tuple[str, ...]:
    """The lld that belongs to this clang. Without LTO, the wheel's can stand in."""
    if toolchain.request == "wheel":
        return toolchain.linker
    if found := _own_lld(toolchain.clang[0]):
        return (found,)
    if kind.has_lto:
        raise UserError(
            f"An LTO link needs the lld that belongs to {toolchain}. Install it; on Debian, "
            "lld-22 goes with clang-22."
        )
    return toolchain.linker


@functools.cache
def _own_lld(clang: str) -> str | None:
    asked = subprocess.run([clang, "-print-prog-name=ld.lld"], capture_output=True)
    beside = os.path.join(os.path.dirname(os.path.realpath(clang)), "ld.lld")
    return shutil.which(beside) or shutil.which(os.fsdecode(asked.stdout.strip()))
