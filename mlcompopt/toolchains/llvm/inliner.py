"""LLVM's inliner on the channel: the options that put it there, and the form of its replies."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mlcompopt.toolchains.llvm import costs
from mlcompopt.toolchains.llvm.channel import Header

DEFAULT_FEATURE = "inlining_default"
OVERWRITTEN_FEATURE = "callee_basic_block_count"
"""Where clang 19 puts that answer instead."""
INCLUDE_DEFAULT = ("-mllvm", "-inliner-interactive-include-default")
"""Makes clang add `DEFAULT_FEATURE`, the heuristic's own answer, to each observation."""

REPLIES = (struct.pack("=q", 0), struct.pack("=q", 1))
_CERTAIN = 30.0

Decide = Callable[[bytes], bool]
"""Given an observation's raw tensors, says whether to inline."""
Decider = Callable[[Header], Decide]
"""Called once for each module that clang compiles, before its first question."""


class Inliner(NamedTuple):
    """An `Advisor`."""

    decider: Decider

    @staticmethod
    def flags(base: Path) -> list[str]:
        return [
            *("-mllvm", "-enable-ml-inliner=release"),
            *("-mllvm", f"-inliner-interactive-channel-base={base}"),
        ]

    def responder(self, header: Header, function: str) -> Callable[[bytes], bytes]:
        decide = self.decider(header)
        return lambda raw: REPLIES[decide(raw)]


def greedy(bind: Callable[[dict[str, int]], Callable[[bytes], float]]) -> Decider:
    """Inlines where the logit is above zero. `bind` is a policy's, or its equivalent."""

    def decider(header: Header) -> Decide:
        logit = obeying(bind(header.offsets), header)
        return lambda raw: logit(raw) > 0

    return decider


def obeying(logit: Callable[[bytes], float], header: Header) -> Callable[[bytes], float]:
    """A network's logit, except where the policy has an answer for the callee."""
    if (at := header.offsets.get("cost_estimate")) is None:
        return logit
    cost_of = struct.Struct(f"={at}xq").unpack_from

    def overruled(raw: bytes) -> float:
        answer = costs.answer_for(cost_of(raw)[0])
        return logit(raw) if answer is None else _CERTAIN if answer else -_CERTAIN

    return overruled
