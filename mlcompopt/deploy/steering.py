"""Puts a policy into the commands of a build that is being followed."""

import hashlib
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import stored_by_content
from mlcompopt.deploy import caches
from mlcompopt.deploy.choosing import BuildCommand, Chooser
from mlcompopt.toolchains import scripts
from mlcompopt.toolchains.invocation import FOR_TOOLS, Tool, expanded, real_name, tool_of
from mlcompopt.tracing.ptrace import SystemCall
from mlcompopt.tracing.steering import Steering

# A build may set Python's variables for a Python of its own.
_LAUNCH = (
    "import sys; sys.path[:] = {!r}; import mlcompopt.deploy.launcher as m; sys.exit(m.main(True))"
)


class Rewritten(NamedTuple):
    line: str
    """For a shell."""
    key: str = ""
    """Stands for all that the policy does to the command. Empty if that is nothing."""
    policy: str = ""


class PolicySteering(Steering):
    """Each compiler and linker that the build itself starts goes through `started`.

    Whoever uses it has to verify the program, since every unit gets its own choices.
    """

    def __init__(
        self,
        setting: str,
        scratch: str,
        say: Callable[[str], None],
        flags: Sequence[str] = (),
        scripts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(scratch, flags, scripts)
        self.error: UserError | None = None
        self._chooser = Chooser(setting, say)
        self._within: set[int] = set()
        """The compilers and linkers, and all that they start."""
        self._behind_cache: dict[int, str] = {}
        """Ccache and what it starts, with the policy for the compiler among those."""
        self._environment: dict[str, str] = {}

    def started(self, pid: int, command: BuildCommand, environment: dict[str, str]) -> Rewritten:
        return self.rewritten(command)

    def rewritten(self, command: BuildCommand, policy: str = "") -> Rewritten:
        """`policy` is a file that takes the place of the setting's."""
        plain, request = shlex.join(command.argv), command.request
        chosen = (request.sources or request.links) and self._chooser.choose(command, policy)
        if not chosen:
            return Rewritten(plain)
        applied = chosen.apply(command, self._store)
        if applied.argv == [*command.argv] and not applied.is_hosted:
            return Rewritten(plain)
        line = shlex.join(applied.argv)
        hosted = (applied.allocator, applied.inlines and chosen.network.layers)
        key = _digest(line.replace(self._scratch, ""), applied.is_hosted and hosted)
        last = applied.argv[-1]
        if applied.is_hosted:
            launcher = [sys.executable, "-I", "-c", _LAUNCH.format(sys.path)]
            line = f"env {shlex.join([f'MLCOMPOPT_POLICY={chosen.file}', *launcher])} {plain}"
        elif last.startswith(f"@{self._scratch}"):
            script = self._store({"attempt": scripts.script("attempt.sh")})
            line = shlex.join(["/bin/sh", f"{script}/attempt", last, *applied.argv[:-1]])
        return Rewritten(line, key, chosen.file)

    def calling(self, call: SystemCall) -> None:
        if call.name == "execve" and call.pid in self._within and not self._flags:
            return
        if call.name == "execve" and _is_of_interest(call.path(0)):
            pairs = (each.partition("=")[::2] for each in call.strings_at(call.arguments[2]))
            self._environment = {
                n: v for n, v in pairs if FOR_TOOLS.fullmatch(n) and os.environ.get(n) != v
            }
        super().calling(call)

    def forked(self, parent: int, child: int) -> None:
        if parent in self._within:
            self._within.add(child)
        if parent in self._behind_cache:
            self._behind_cache[child] = self._behind_cache[parent]

    def exiting(self, pid: int, status: int) -> None:
        super().exiting(pid, status)
        self._within.discard(pid)
        self._behind_cache.pop(pid, None)

    def command_for(self, pid: int, argv: list[str]) -> str | None:
        if pid in self._within:
            return super().command_for(pid, argv) if real_name(argv[0]) != "ccache" else None
        if not _is_of_interest(argv[0]):
            return None
        try:
            return self._command_for(pid, argv, os.readlink(f"/proc/{pid}/cwd"))
        except UserError as error:
            self.error = error
            return "exit 1"

    def _command_for(self, pid: int, argv: list[str], directory: str) -> str | None:
        if (name := real_name(argv[0])) in caches.ELSEWHERE:
            caches.refuse_unsafe(name, "")
        if name == "ccache":
            return None if pid in self._behind_cache else self._through_cache(pid, argv, directory)
        if not (command := BuildCommand.of(argv, directory)).tool:
            return None
        self._within.add(pid)
        if pid in self._behind_cache:
            policy = self._behind_cache[pid]
            line = self.rewritten(command, policy).line if policy else shlex.join(argv)
        else:
            line = self.started(pid, command, self._environment).line
        if self._flags and command.tool is Tool.LINKER and line == shlex.join(argv):
            return super().command_for(pid, argv)
        return None if line == shlex.join(argv) else self.whole(pid, line)

    def whole(self, pid: int, line: str) -> str:
        """The shell's command for a process that is to run this line."""
        return f"exec {line}" if not self._flags else line

    def _through_cache(self, pid: int, argv: list[str], directory: str) -> str | None:
        """Ccache sees the build's own command, and hashes a file that stands for the policy's
        part.
        """
        compiler = caches.compiler_behind(argv, self._environment.get("PATH"))
        if not (compiler and tool_of(compiler)):
            return None
        command = BuildCommand.of([compiler[0], *expanded(compiler[1:], directory)], directory)
        if command.request.links:  # It caches no link.
            return None
        _, key, self._behind_cache[pid] = self.started(pid, command, self._environment)
        if not key:
            return None
        stamp = shlex.quote(caches.stamp_for(key))
        return f"CCACHE_EXTRAFILES={caches.OTHER_FILES}{stamp} exec {shlex.join(argv)}"

    def _store(self, files: Mapping[str, bytes]) -> str:
        return stored_by_content(Path(self._scratch), files)


def _is_of_interest(program: str) -> bool:
    """A script that goes by a compiler's name is passed over. The real one's turn comes next."""
    if not (real_name(program) in ("zig", "ccache", *caches.ELSEWHERE) or tool_of([program])):
        return False
    with open(program, "rb") as file:
        return file.read(2) != b"#!"


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
