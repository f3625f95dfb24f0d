"""LLVM's inliner on the channel: the options that put it there, and the form of its replies."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from mlcompopt.toolchains.llvm import costs
from mlcompopt.toolchains.llvm.channel import Channel, Header, Responder
from mlcompopt.toolchains.process import Spawner, run_tool, spawn

DEFAULT_FEATURE = "inlining_default"
INCLUDE_DEFAULT = ("-mllvm", "-inliner-interactive-include-default")
"""Makes clang add `DEFAULT_FEATURE`, the heuristic's own answer, to each observation."""

REPLIES = (struct.pack("=q", 0), struct.pack("=q", 1))
_CERTAIN = 30.0

Decide = Callable[[bytes], bool]
"""Given an observation's raw tensors, says whether to inline."""
Advisor = Callable[[Header], Decide]
"""Called once for each module that clang compiles, before its first question."""


def channel_flags(base: Path) -> list[str]:
    """The options, for the driver, `-cc1` or lld, that put the inliner on the channel at `base`."""
    return [
        *("-mllvm", "-enable-ml-inliner=release"),
        *("-mllvm", f"-inliner-interactive-channel-base={base}"),
    ]


def greedy(bind: Callable[[dict[str, int]], Callable[[bytes], float]]) -> Advisor:
    """Inlines where the logit is above zero. `bind` is a policy's, or its equivalent."""

    def advisor(header: Header) -> Decide:
        logit = obeying(bind(header.offsets), header)
        return lambda raw: logit(raw) > 0

    return advisor


def obeying(logit: Callable[[bytes], float], header: Header) -> Callable[[bytes], float]:
    """A network's logit, except where the policy has an answer for the callee."""
    if (at := header.offsets.get("cost_estimate")) is None:
        return logit
    cost_of = struct.Struct(f"={at}xq").unpack_from

    def overruled(raw: bytes) -> float:
        answer = costs.answer_for(cost_of(raw)[0])
        return logit(raw) if answer is None else _CERTAIN if answer else -_CERTAIN

    return overruled


def replying(advisor: Advisor) -> Responder:
    def responder(header: Header) -> Callable[[bytes], bytes]:
        decide = advisor(header)
        return lambda raw: REPLIES[decide(raw)]

    return responder


def advised_compile(
    argv: Sequence[str], advisor: Advisor, folder: Path, spawner: Spawner = spawn
) -> bytes:
    """Like `run_tool`, for a clang or lld command, with `advisor` as its inliner."""
    with Channel(folder) as channel:
        argv = [*argv, *channel_flags(channel.base)]
        return run_tool(argv, folder, spawner, lambda tool: channel.serve(tool, replying(advisor)))
