"""Keeps the line that a compiler prints for each of a policy's symbols out of a build's output."""

import os
import re
import signal
from collections.abc import Sequence

from mlcompopt.deploy.command_line import with_flags


def hide_noise(argv: Sequence[str], line: bytes) -> list[str]:
    """Puts a filter on this process's standard error, and returns the command to run under it.

    The filter is a child that ends with the last writer, so the launcher can still become clang.
    """
    asked = any("color" in word and word.startswith("-f") for word in argv)
    coloured = os.isatty(2) and not asked and "lld" not in os.path.basename(argv[0])
    source, sink = os.pipe()
    if os.fork() == 0:
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_IGN)  # Clang may have last words.
            os.close(sink)
            noise = re.compile(line + b"\n")
            with open(source, "rb") as lines, open(2, "wb", buffering=0) as shown:
                shown.writelines(each for each in lines if not noise.fullmatch(each))
        finally:
            os._exit(0)
    os.dup2(sink, 2)
    os.close(source)
    os.close(sink)
    return with_flags(argv, ["-fdiagnostics-color"] * coloured)
