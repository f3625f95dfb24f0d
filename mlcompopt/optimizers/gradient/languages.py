"""Decides whether a run is one on C, and whether it leaves C to clang's own inliner.

LLVM's features don't tell a template, whose body goes with its last call, from a C function, whose
body stays. So a policy that is bold enough for C++ makes C grow, and C has little to gain anyway.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, Module
from mlcompopt.optimizers.gradient.links import WholeProgram, in_link, kind_of
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Kind

# C++ gains over ten times what C does, so even a little of it is the better thing to learn.
_MOSTLY = 0.9

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """What a run learns from."""

    corpora: Sequence[Corpus]
    sizes: Mapping[Module, int]
    """The bytes of each module that could be read as the run started."""
    unreadable: Mapping[Module, Exception]
    mostly_c: bool
    skips_c: bool
    kind: Kind = Kind.NO_LTO

    @property
    def modules(self) -> list[Module]:
        return [module for corpus in self.corpora for module in corpus.modules]


def select_modules(corpora: Sequence[Corpus], skip_c: bool | None) -> TrainingSet:
    """A `skip_c` of None skips C unless the bitcode is mostly C."""
    kind = kind_of(corpora)
    if in_link(corpora):  # There the features do tell whether a body goes with its last call.
        links = [dataclasses.replace(c, modules=(WholeProgram.of(c),)) for c in corpora]
        lengths = {c.modules[0]: faults.retry(c.modules[0].byte_size) for c in links}
        return TrainingSet(links, lengths, {}, mostly_c=False, skips_c=False, kind=kind)
    found, unreadable = faults.read_each((m for c in corpora for m in c.modules), _inspect)
    sizes = {module: size for module, (size, _) in found.items()}
    in_c = {module for module, (_, c) in found.items() if c}
    mostly_c = sum(sizes[module] for module in in_c) > _MOSTLY * sum(sizes.values())
    if skip_c is False or (skip_c is None and mostly_c):
        return TrainingSet(corpora, sizes, unreadable, mostly_c, skips_c=False, kind=kind)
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
    return TrainingSet(rest, sizes, unreadable, mostly_c=False, skips_c=True, kind=kind)


def _inspect(module: Module) -> tuple[int, bool]:
    for path in filter(None, (module.command_file, module.thinlto_index)):
        path.stat()
    # `is_c` says no of a file that is away, so that is looked for both before and after.
    module.byte_size()
    in_c = module.is_c()
    return module.byte_size(), in_c
