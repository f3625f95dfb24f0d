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

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Material:
    """What a run learns from."""

    corpora: Sequence[Corpus]
    mostly_c: bool
    skips_c: bool


def choose_material(corpora: Sequence[Corpus], skip_c: bool | None) -> Material:
    """A `skip_c` of None skips C unless most of the bitcode is C."""
    in_c = set()
    c_lead = 0
    for module in (module for corpus in corpora for module in corpus.modules):
        with contextlib.suppress(UserError):  # Whoever compiles it reports that.
            size = module.byte_size()
            if is_c(module.bitcode):
                in_c.add(module)
            c_lead += size if module in in_c else -size
    if not (c_lead <= 0 if skip_c is None else skip_c):
        return Material(corpora, mostly_c=c_lead > 0, skips_c=False)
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
