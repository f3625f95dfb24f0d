"""How clang's and lld's options are added to a command line."""

import os
from collections.abc import Sequence

from mlcompopt.toolchains.invocation import program_of


def for_compiler(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """`-cc1` options in a form for this command that reaches no linker and causes no warning."""
    if "-cc1" in argv[1:3] or not flags:
        return list(flags)
    wrapped = [word for flag in flags for word in ("-Xclang", flag)]
    return ["--start-no-unused-arguments", *wrapped, "--end-no-unused-arguments"]


def for_linker(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Lld's options in the form for this command."""
    if "lld" in os.path.basename(program_of(argv)[-1]):
        return list(flags)
    return [word for flag in flags for word in ("-Xlinker", flag)]


def with_flags(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    end = argv.index("--") if "--" in argv else len(argv)  # What follows it is all inputs.
    return [*argv[:end], *flags, *argv[end:]]
