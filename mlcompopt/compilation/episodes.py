"""Builds an `Episode` from an object file and the inliner's optimisation remarks."""

import functools
import hashlib
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlcompopt.compilation.interface import Decisions, Episode
from mlcompopt.llvm import object_size
from mlcompopt.llvm.elf import function_sizes

# Clang writes some 1,500 bytes of YAML for each decision; a parser would outlast the compile.
_HEAD = re.compile(rb"\nName: +(\w+)\n.*?Function: +([^\n]*)\n.*?- Callee: +([^\n]*)\n", re.DOTALL)
_VALUE = re.compile(rb" +'?(-?\d+)")
_WITNESSES = ("cost_estimate", "edge_count", "callee_users")


def tracing_flags(remarks: Path, is_cc1: bool) -> list[str]:
    """Options that put each function in sections of its own and name each decision's functions."""
    flags = ["-ffunction-sections", "-opt-record-file", str(remarks)]
    flags += ["-opt-record-passes", "inline-ml", "-opt-record-format", "yaml"]
    return flags if is_cc1 else [part for flag in flags for part in ("-Xclang", flag)]


def build_episode(
    object_file: bytes, remarks: bytes, decisions: Decisions, flipped: NDArray[np.bool_]
) -> Episode:
    """Matches remarks to decisions.

    Forced inlinings leave a remark but ask no question, so a remark is matched to the next
    decision only if it repeats that decision's features and answer.
    """
    names = [name for name in _WITNESSES if name in decisions.features]
    labels = [f"- {name}:".encode() for name in names]
    expected = decisions.observations[:, [decisions.features.index(n) for n in names]].tolist()
    actions = decisions.actions.tolist()
    sites: list[tuple[int, int]] = []
    inlined = []
    for remark in remarks.split(b"\n...\n"):
        if not (head := _HEAD.search(remark)):
            continue
        site = _key(head[2]), _key(head[3])
        if head[1].startswith(b"InliningSuccess"):
            inlined.append(site)
        at = len(sites)
        if (
            at < len(actions)
            and (b"true" in remark[-8:]) == actions[at]
            and [_value(remark, label) for label in labels] == expected[at]
        ):
            sites.append(site)
    if len(sites) < len(actions):
        sites = [(0, 0)] * len(actions)  # Out of step somewhere, so no name can be trusted.
    functions = {_key(name): entry for name, entry in function_sizes(object_file).items()}
    return Episode(
        size=object_size(object_file),
        decisions=decisions,
        flipped=flipped,
        sites=np.array(sites, np.int64).reshape(-1, 2),
        inlined=np.array(inlined, np.int64).reshape(-1, 2),
        functions={key: entry.size for key, entry in functions.items()},
        mergeable=frozenset(key for key, entry in functions.items() if entry.mergeable),
    )


def _value(remark: bytes, label: bytes) -> int | None:
    found = _VALUE.match(remark, remark.rfind(label) + len(label))
    return int(found[1]) if found else None


@functools.lru_cache(1 << 14)
def _key(symbol: bytes) -> int:
    bare = symbol.strip(b"'\"").removeprefix(b"\\x01")
    return int.from_bytes(hashlib.blake2b(bare, digest_size=8).digest(), signed=True)
