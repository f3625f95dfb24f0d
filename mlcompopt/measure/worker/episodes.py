"""Builds an `Episode` from object files, the program's link, and the inliner's remarks."""

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from mlcompopt.measure.worker.interface import Decisions, Episode
from mlcompopt.toolchains.elf import object_size, program_size
from mlcompopt.toolchains.functions import LinkedFunction, functions_of, places_of, weigh
from mlcompopt.toolchains.llvm.remarks import calls

EPISODE_PASSES = "inline-ml"
_MATCHED_FEATURES = ("cost_estimate", "edge_count", "callee_users")


def build_episode(
    objects: Sequence[bytes],
    binary: bytes | None,
    whole: bool,
    remarks: bytes,
    decisions: Decisions,
    logits: Sequence[float],
) -> Episode:
    """Functions count as in `binary`, if there is one. `whole` objects are all of its modules'."""
    tables = [functions_of(data) for data in objects]
    if binary is None:
        weights = {name: LinkedFunction(f.size, 1) for table in tables for name, f in table.items()}
    else:
        weights = weigh(tables, places_of(binary))
    shared = [] if whole else [n for table in tables for n, f in table.items() if f.mergeable]
    sites, inlined = _match(remarks, decisions)
    return Episode(
        size=program_size(binary) if whole and binary else sum(map(object_size, objects)),
        decisions=decisions,
        flipped=decisions.actions != (np.array(logits) > 0),
        sites=np.array(sites, np.int64).reshape(-1, 2),
        inlined=np.array(inlined, np.int64).reshape(-1, 2),
        functions={key_of(name): weight.size for name, weight in weights.items()},
        mergeable=frozenset(map(key_of, shared)),
        copies={key_of(name): w.copies for name, w in weights.items() if w.copies > 1},
        logits=np.array(logits, np.float32),
    )


def _match(
    remarks: bytes, decisions: Decisions
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The caller and the callee of each decision, and of each inlining.

    Forced inlinings leave a remark but ask no question, so a remark is matched to the next
    decision only if it repeats that decision's features and answer.
    """
    names = [name for name in _MATCHED_FEATURES if name in decisions.features]
    expected = decisions.observations[:, [decisions.features.index(n) for n in names]].tolist()
    actions = decisions.actions.tolist()
    sites: list[tuple[int, int]] = []
    inlined = []
    for remark in calls(remarks):
        site = key_of(remark.caller), key_of(remark.callee)
        if remark.inlined:
            inlined.append(site)
        at = len(sites)
        if (
            at < len(actions)
            and (b"true" in remark.text[-8:]) == actions[at]
            and [remark.value(name) for name in names] == expected[at]
        ):
            sites.append(site)
    if len(sites) < len(actions):
        sites = [(0, 0)] * len(actions)  # Out of step somewhere, so no name can be trusted.
    return sites, inlined


@functools.lru_cache(1 << 14)
def key_of(symbol: str) -> int:
    """What an episode calls a function."""
    digest = hashlib.blake2b(os.fsencode(symbol), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
