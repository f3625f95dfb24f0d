"""Which of a policy's answers a training compile overrules."""

import hashlib
import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
_SITE = ("callsite_height", "caller_basic_block_count", "caller_conditionally_executed_blocks")
FEW_USERS = 5
"""The most users that a callee can have for all its calls to be overruled together."""
VETOED = -12.0
"""No call with a lower logit is planned to be inlined. It could take the compiler very long."""
_TWO_DRAWS = struct.Struct("<II")

CallKey = tuple[int, ...]


def keying(columns: Mapping[str, int]) -> Callable[[Sequence[int]], CallKey]:
    """What tells calls apart from one compile to the next, since the inliner sends no names.

    Most of inlining's gain comes when a callee's last call goes and its body with it, so calls to
    callees of one shape share a key. A callee with many users is the exception: its body matters
    little, and all of its calls reach so many functions that nothing else could be told apart.
    """
    shape = [[columns[name] for name in group if name in columns] for group in _SHAPE]
    site = shape + [[columns[name]] for name in _SITE if name in columns]
    users = columns["callee_users"]

    def key(values: Sequence[int]) -> CallKey:
        groups = site if values[users] > FEW_USERS else shape
        return tuple([int(sum([values[column] for column in group])) for group in groups])

    return key


@dataclass(frozen=True)
class Exploration:
    """Gives the `planned` answers, samples a `share` of the others, and is greedy for the rest."""

    seed: int = 0
    share: float = 0.0
    floor: float = 0.0
    """The least chance that a sampled answer differs from the greedy one."""
    temperature: float = 1.0
    """Below 1, sampling keeps closer to the greedy answer than the policy's own odds do."""
    planned: Mapping[CallKey, bool] = field(default_factory=dict, hash=False)

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes, float], bool]:
        """Returns a function from a raw observation and its logit to the answer."""
        if not self.share and not self.planned:
            return lambda _, logit: logit > 0
        key_of = keying({name: offset // 8 for name, offset in offsets.items()})
        users_at, positions = offsets["callee_users"] // 8, itertools.count()

        def answer(raw: bytes, logit: float) -> bool:
            key = key_of(values := memoryview(raw).cast("q"))
            if key in self.planned:
                return self.planned[key] and logit > VETOED
            if not self.share:
                return logit > 0
            if (users := values[users_at]) > FEW_USERS:
                return logit > self._cutoff((next(positions),), self.share * FEW_USERS / users / 2)
            return logit > self._cutoff(key, self.share)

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
