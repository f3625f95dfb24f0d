"""Runs compilers where a build ran its own, and keeps what they write out of the build."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mlcompopt.base.errors import MachineError
from mlcompopt.base.words import shortened
from mlcompopt.corpus.database import Invocation
from mlcompopt.toolchains.process import Process, Spawner, ToolError, run_tool

# The others that a command sets are for its launchers, or name files to write.
_VARIABLES = re.compile(r"C?PATH|\w+_INCLUDE_PATH|SDKROOT|\w+_DEPLOYMENT_TARGET|SOURCE_DATE_EPOCH")
_IN_SOURCE = re.compile(r":\d+:\d+: (fatal )?error: ")


class Failure(ToolError):
    """A compiler failed, through no fault of the machine's. The message is its first error."""


@dataclass(frozen=True)
class Runner:
    invocation: Invocation
    scratch: Path
    spawn: Spawner

    @property
    def environment(self) -> dict[str, str]:
        given = self.invocation.environment
        return {**os.environ, **{k: v for k, v in given.items() if _VARIABLES.fullmatch(k)}}

    def run(self, argv: Sequence[str]) -> str:
        """Returns all of the program's output, or raises `Failure` or `MachineError`."""
        logs: list[IO[bytes]] = []
        output = ""

        def in_build(argv: Sequence[str], **options: Any) -> AbstractContextManager[Process]:
            logs.append(options["stdout"])
            options.update(cwd=self.invocation.directory, env={**self.environment, "LC_ALL": "C"})
            return self.spawn(argv, **options)

        def read_all(process: Process) -> None:
            nonlocal output
            process.wait()
            logs[0].seek(0)
            output = os.fsdecode(logs[0].read())

        try:
            run_tool(shortened(argv, self.scratch / "flags"), self.scratch, in_build, read_all)
        except (ToolError, MachineError) as error:
            errors = (line.strip() for line in output.splitlines() if "error: " in line)
            first = next(errors, str(error))
            # An error in a source may well speak of `bad_alloc`, which is no shortage of memory.
            if isinstance(error, MachineError) and not _IN_SOURCE.search(first):
                raise
            raise Failure(first[:500], output) from None
        return output
