"""Which of a policy's answers a training compile overrules."""

import hashlib
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

# Features that describe the callee and hardly depend on the call site. The names in a group are
# added up: an instruction counts under one or the other, depending on the arguments.
_SHAPE = (
    ("callee_basic_block_count",),
    ("callee_conditionally_executed_blocks",),
    ("call_penalty",),
    ("lowered_call_arg_setup",),
    ("callsite_cost",),
    ("unsimplified_common_instructions", "sroa_savings"),
)
FEW_USERS = 5
"""The most users that a callee can have for all its calls to share a draw."""
_TWO_DRAWS = struct.Struct("<II")


@dataclass(frozen=True)
class Exploration:
    """Samples the answers for a share of the callees, and takes the greedy ones for the rest.

    Most of inlining's gain comes when a callee's last call goes and its body with it, which
    independent draws seldom reach. So all calls to callees of one shape share one draw. A callee
    with many users is the exception: its body matters little, and overruling all of its calls would
    change so many functions that nothing else could be told apart. It gets a draw for each call.
    """

    seed: int = 0
    share: float = 0.0
    floor: float = 0.0
    """The least chance that a sampled answer differs from the greedy one."""
    temperature: float = 1.0
    """Below 1, sampling keeps closer to the greedy answer than the policy's own odds do."""

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes, float], bool]:
        """Returns a function from a raw observation and its logit to the answer."""
        if not self.share:
            return lambda _, logit: logit > 0
        groups = [[offsets[name] // 8 for name in group if name in offsets] for group in _SHAPE]
        users_at = offsets["callee_users"] // 8
        cutoffs: dict[tuple[int, ...], float] = {}
        positions = itertools.count()

        def answer(raw: bytes, logit: float) -> bool:
            values = memoryview(raw).cast("q")
            if (users := values[users_at]) > FEW_USERS:
                return logit > self._cutoff((next(positions),), self.share * FEW_USERS / users / 2)
            shape = tuple([sum([values[column] for column in group]) for group in groups])
            if shape not in cutoffs:
                cutoffs[shape] = self._cutoff(shape, self.share)
            return logit > cutoffs[shape]

        return answer

    def _cutoff(self, key: tuple[int, ...], share: float) -> float:
        """The logit above which to inline. It is 0 for all but a `share` of the keys."""
        digest = hashlib.blake2b(repr((self.seed, key)).encode(), digest_size=8).digest()
        chosen, draw = _TWO_DRAWS.unpack(digest)
        if chosen >= share * 2**32:
            return 0.0
        draw = (draw + 0.5) / 2**32
        if min(draw, 1 - draw) < self.floor:
            return math.copysign(math.inf, draw - 0.5)
        return self.temperature * math.log(draw / (1 - draw))
