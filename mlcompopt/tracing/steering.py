"""Changes to the system calls of a real build, which need no edit to the user's files."""

import itertools
import os
import shlex
from collections.abc import Mapping, Sequence

from mlcompopt.toolchains.invocation import Tool, real_name, tool_of
from mlcompopt.tracing.accesses import CHANGING_CALLS, KERNELS, accesses_of, changes_of, entry_of
from mlcompopt.tracing.journal import Journal
from mlcompopt.tracing.ptrace import Observer, SystemCall
from mlcompopt.tracing.routes import without_policy


class Steering(Observer):
    """Takes a policy that the build has out of its commands, and can relax its links.

    A linker gets `flags`, and in place of each of `scripts` the copy that this names.
    """

    def __init__(
        self, scratch: str, flags: Sequence[str] = (), scripts: Mapping[str, str] | None = None
    ) -> None:
        self.policies: list[str] = []
        """The paths of those that the build has. One that isn't stored has the empty one."""
        self._scratch, self._flags, self._scripts = scratch, flags, scripts or {}
        self.calls = ("execve", *(("open", "openat") if scripts else ()))
        self._numbers, self._steered = itertools.count(), set[int]()

    def command_for(self, pid: int, argv: list[str]) -> str | None:
        """A shell's command to run in place of `argv`. A cache would hide a compile."""
        if real_name(argv[0]) == "ccache":
            return f"CCACHE_DISABLE=1 exec {shlex.join(argv)}"
        if self._flags and tool_of(argv) is Tool.LINKER:
            return f"exec {shlex.join([*argv, *self._flags])}"
        return None

    def calling(self, call: SystemCall) -> None:
        if call.name != "execve":
            for access in accesses_of(call):
                copy = not access.writes and self._scripts.get(os.path.realpath(access.path))
                if copy and tool_of([f"/proc/{call.pid}/exe"]) is Tool.LINKER:
                    call.replace(access.argument, copy)
        elif call.pid in self._steered:
            self._steered.remove(call.pid)
        elif os.path.isfile(program := call.path(0)):
            self._steer(call, [program, *call.strings_at(call.arguments[1])[1:]])

    def exiting(self, pid: int, status: int) -> None:
        self._steered.discard(pid)

    def _steer(self, call: SystemCall, argv: list[str]) -> None:
        def setting() -> str:
            variables = (each.partition("=") for each in call.strings_at(call.arguments[2]))
            return next((v for name, _, v in variables if name == "MLCOMPOPT_POLICY"), "")

        own, policy = without_policy(argv, os.readlink(f"/proc/{call.pid}/cwd"), setting)
        if own != argv and policy not in self.policies:
            self.policies.append(policy)
        if own != argv:
            command: str | None = f"exec {shlex.join(own)}"
        elif command := self.command_for(call.pid, argv):
            self._steered.add(call.pid)
        if command:  # By way of a file, since the process may have little stack to spare.
            script = os.path.join(self._scratch, f"command-{os.getpid()}-{next(self._numbers)}")
            with open(script, "w", errors="surrogateescape") as file:
                print(command, file=file)
            call.replace(0, "/bin/sh")
            call.replace(1, ["sh", script])


class Undoing(Observer):
    """Enters each change to a file in a journal. Git's own files may be in use by others."""

    calls = CHANGING_CALLS

    def __init__(self, journal: Journal, scratch: str) -> None:
        self._journal, self._own = journal, (*KERNELS, os.path.join(scratch, ""))

    def calling(self, call: SystemCall) -> None:
        paths = [entry_of(access.path) for access in changes_of(call) if access.writes]
        if call.name.startswith("rename") and paths[1:] and os.path.isdir(paths[0]):
            self._journal.keep_place(*paths)
            return
        if call.name.startswith(("open", "creat", "truncate")):
            paths = [*map(os.path.realpath, paths)]
        for path in paths:
            if not path.startswith(self._own) and "/.git/" not in path:
                self._journal.keep(path)
