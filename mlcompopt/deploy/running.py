"""Runs any build with the launcher in front of each compiler, however the build names that.

This is a program of its own, since following a build takes a whole process.
"""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.deploy.caches import ELSEWHERE
from mlcompopt.deploy.launcher import find_policy
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.gcc.driver import is_meant
from mlcompopt.toolchains.invocation import Tool, read, real_name, tool_of
from mlcompopt.toolchains.policy_file import read_policy
from mlcompopt.toolchains.tracing import ptrace
from mlcompopt.toolchains.tracing.steering import bypass_ccache, relax_link
from mlcompopt.toolchains.tuning import ForGcc, Kind

# A build may set Python's variables for a Python of its own.
_LAUNCH = "import sys; sys.path[:] = {!r}; import {} as launcher; sys.exit(launcher.main())"
_OPENS = ("open", "openat")


def command(
    policy: str, argv: Sequence[str], scripts: Mapping[str, str] | None = None
) -> list[str]:
    """`argv` under the policy at a path, or `builtin`. Linkers get the copies of `scripts`."""
    pairs = [word for pair in (scripts or {}).items() for word in pair]
    return [sys.executable, "-P", "-m", __name__, policy, *pairs, "--", *argv]


def launcher() -> list[str]:
    """The start of a command that is `mlcompopt-cc`, wherever that was installed."""
    return [sys.executable, "-I", "-c", _LAUNCH.format(sys.path, find_policy.__module__)]


class _Inserter:
    def __init__(self, policy: str, scripts: Mapping[str, str]) -> None:
        self.compiles = 0
        self._policy, self._gcc, self._takes_clang = policy, None, True
        if builtin.is_named(policy):  # A name without a target is for either compiler.
            parts = set(policy.split(":"))
            is_clangs = not parts.isdisjoint((*builtin.TARGETS, Kind.THIN))
            self._gcc = None if is_clangs else ForGcc(target="")
            self._takes_clang = builtin.GCC not in parts
        else:
            self._policy = find_policy(policy)
            self._gcc = read_policy(Path(self._policy))[1].gcc
            self._takes_clang = not self._gcc
        self._scripts = scripts
        self._launched: set[int] = set()
        """The launchers, and all that they start."""

    @property
    def compiler(self) -> str:
        gcc = [self._gcc.label] if self._gcc else []
        return " or ".join(["clang"] * self._takes_clang + gcc)

    def calling(self, call: ptrace.SystemCall) -> None:
        if call.name == "execve" and call.pid not in self._launched and self._launch(call):
            self._launched.add(call.pid)
        else:
            bypass_ccache(call)
            relax_link(call, self._scripts)

    def forked(self, parent: int, child: int) -> None:
        if parent in self._launched:
            self._launched.add(child)

    def executed(self, pid: int) -> None: ...

    def exiting(self, pid: int, status: int) -> None:
        self._launched.discard(pid)

    def _launch(self, call: ptrace.SystemCall) -> bool:
        path = call.path(0)
        if (name := real_name(path)) not in ("zig", *ELSEWHERE) and not tool_of([path]):
            return False
        words = call.pointers_at(call.arguments[1])[1:]
        argv = [path, *map(call.string_at, words)]
        if name not in ELSEWHERE and not self._is_meant(argv):
            return False
        self.compiles += any(word.startswith("@") for word in argv) or bool(read(argv).sources)
        call.replace(0, sys.executable)
        call.replace(1, [*launcher(), path, *words])
        call.replace(2, [f"MLCOMPOPT_POLICY={self._policy}", *call.pointers_at(call.arguments[2])])
        return True

    def _is_meant(self, argv: Sequence[str]) -> bool:
        """A build's other compilers, such as that for its own tools, are left alone."""
        with open(argv[0], "rb") as file:
            if file.read(2) == b"#!":  # The real compiler's turn comes next.
                return False
        tool = tool_of(argv)
        if tool is Tool.CLANG or (tool is Tool.LINKER and "lld" in real_name(argv[0])):
            return self._takes_clang
        return self._gcc is not None and is_meant(self._gcc, argv)


def _main(policy: str, *words: str) -> int:
    end = words.index("--")
    scripts, argv = dict(zip(words[:end:2], words[1:end:2], strict=True)), words[end + 1 :]
    ptrace.die_with_parent()
    os.environ["MLCOMPOPT_POLICY"] = "none"  # For a build that uses the launcher already.
    for number in (signal.SIGINT, signal.SIGQUIT):  # The build gets these too, and cleans up.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    try:
        inserter = _Inserter(policy, scripts)
        status = ptrace.follow(argv, ("execve", *(_OPENS if scripts else ())), inserter)
    except UserError as error:
        print(f"mlcompopt: {error}", file=sys.stderr)
        return 1
    if not (status or inserter.compiles):
        print(
            f"mlcompopt: warning: The build compiled nothing with {inserter.compiler}, which the "
            "policy is for. If it was up to date, clean it and run this again.",
            file=sys.stderr,
        )
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
