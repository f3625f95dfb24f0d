"""Decides whether a run is one on C, and whether it leaves C to clang's own inliner.

LLVM's features don't tell a template, whose body goes with its last call, from a C function, whose
body stays. So a policy that is bold enough for C++ makes C grow, and C has little to gain anyway.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from mlcompopt.corpus import Corpus
from mlcompopt.errors import UserError
from mlcompopt.llvm.bitcode import is_c

# C++ gains over ten times what C does, so even a little of it is the better thing to learn.
_MOSTLY = 0.9

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Material:
    """What a run learns from."""

    corpora: Sequence[Corpus]
    mostly_c: bool
    skips_c: bool


def choose_material(corpora: Sequence[Corpus], skip_c: bool | None) -> Material:
    """A `skip_c` of None skips C unless the bitcode is mostly C."""
    in_c = set()
    total = c_bytes = 0
    for module in (module for corpus in corpora for module in corpus.modules):
        with contextlib.suppress(UserError):  # Whoever compiles it reports that.
            total += (size := module.byte_size())
            if is_c(module.bitcode):
                in_c.add(module)
                c_bytes += size
    mostly_c = c_bytes > _MOSTLY * total
    if skip_c is False or (skip_c is None and mostly_c):
        return Material(corpora, mostly_c, skips_c=False)
    rest = [
        dataclasses.replace(corpus, modules=kept)
        for corpus in corpora
        if (kept := tuple(module for module in corpus.modules if module not in in_c))
    ]
    if not rest:
        raise UserError("Learning.skip_c is True, and every module is C. Bind it to None.")
    if in_c:
        _log.info(
            "The policy leaves C to clang's own inliner, so training skips %d of the modules. "
            "Learning.skip_c=False takes them in.",
            len(in_c),
        )
    return Material(rest, mostly_c=False, skips_c=True)
