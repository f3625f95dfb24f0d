"""Changes to the system calls of a real build, which need no edit to the user's files."""

import os
from collections.abc import Mapping

from mlcompopt.toolchains.invocation import Tool, real_name, tool_of
from mlcompopt.toolchains.linker_script import LENIENT
from mlcompopt.toolchains.tracing.accesses import accesses_of
from mlcompopt.toolchains.tracing.ptrace import SystemCall


def bypass_ccache(call: SystemCall) -> None:
    """A cache would hide a compile, or keep one that a policy has changed."""
    if call.name == "execve" and real_name(call.path(0)) == "ccache":
        call.replace(2, ["CCACHE_DISABLE=1", *call.pointers_at(call.arguments[2])])


def relax_link(call: SystemCall, scripts: Mapping[str, str]) -> None:
    """Lets a link pass that overflows. A linker that opens one of `scripts` gets its copy."""
    if not scripts:
        return
    if call.name == "execve":
        if tool_of([call.path(0)]) is Tool.LINKER:
            call.replace(1, [*call.pointers_at(call.arguments[1]), LENIENT])
        return
    for access in accesses_of(call):
        copy = not access.writes and scripts.get(os.path.realpath(access.path))
        if copy and tool_of([f"/proc/{call.pid}/exe"]) is Tool.LINKER:
            call.replace(access.argument, copy)
