"""Runs the user's own test on a build of their program."""

import math
import os
import select
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import split_words
from mlcompopt.pool import CancellationManager
from mlcompopt.toolchains.process import Process, ToolError

PLACEHOLDER = "{program}"
_SHOWN_BYTES = 300
_POLL_SECONDS = 0.05


class CheckFailedError(ToolError):
    """The user's check didn't pass."""


@dataclass(frozen=True)
class Check:
    """A command that exits with 0 if the binary that `PLACEHOLDER` stands for works."""

    argv: tuple[str, ...]
    directory: str
    cutoff: float = math.inf
    """The driver's `time.monotonic()` after which a run gets little more than its usual time."""

    role: str = "check"
    """What messages call it."""
    record: str = ""
    """A folder that remembers the images which have failed it, for a run that is resumed."""

    @classmethod
    def parse(cls, command: str, role: str = "check") -> Self:
        """The command will run in the current folder, without a shell."""
        try:
            words = split_words(command)
        except UserError as error:
            raise UserError(f"The {role} command has an unclosed quote. Close it.") from error
        if not any(PLACEHOLDER in word for word in words):
            raise UserError(
                f"The {role} command doesn't say {PLACEHOLDER}, so it can't see the binary that "
                f"it is to run. Write it as in --{role}_command='./test.sh {PLACEHOLDER}'."
            )
        if operators := {"&&", "||", "|", ";", "<", ">", ">>"}.intersection(words):
            raise UserError(
                f"The {role} command has {min(operators)}, and runs without a shell. "
                f"Put it in a script that takes {PLACEHOLDER} as its argument."
            )
        return cls(tuple(words), os.getcwd(), role=role)


def run_check(check: Check, binary: Path, copy: Path, limit: float | None) -> float:
    """Checks a copy of `binary` within `limit` seconds, and returns those that it took."""
    shutil.copyfile(binary, copy)
    copy.chmod(0o755)
    argv = [word.replace(PLACEHOLDER, str(copy)) for word in check.argv]
    # On a cluster, the folder may be the driver's alone.
    folder = check.directory if os.path.isdir(check.directory) else copy.parent
    started = time.monotonic()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with CancellationManager.current().popen(argv, cwd=folder, **streams) as process:
            end = started + (math.inf if limit is None else limit)
            said = _last_words(process, end).decode(errors="replace").strip()
            status = process.wait(None if limit is None else max(end - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        raise CheckFailedError(f"the {check.role} was still running after {limit:.0f} s") from None
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise CheckFailedError(f"{argv[0]} can't be run: {error.strerror}") from None
    if status:
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        raise CheckFailedError(f"the {check.role} {how}: {said}".removesuffix(": "))
    return time.monotonic() - started


def _last_words(process: Process, end: float) -> bytes:
    """Reads the output for as long as the process runs, and keeps no more than is shown."""
    assert process.stdout is not None
    said = b""
    with process.stdout as output:
        while time.monotonic() < end:
            # A child of the check may keep the pipe open, and write to it for ever.
            has_ended = process.poll() is not None
            if select.select([output], [], [], 0 if has_ended else _POLL_SECONDS)[0]:
                if not (more := os.read(output.fileno(), 1 << 20)):
                    break
                said = (said + more[-_SHOWN_BYTES:])[-_SHOWN_BYTES:]
            if has_ended:
                break
    return said
