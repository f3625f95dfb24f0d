"""Training on real programs. With LTO, the link takes the place of the program's modules."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, Module
from mlcompopt.corpus.command import Command
from mlcompopt.measure.trial import Trial
from mlcompopt.toolchains.configuration import Kind


@dataclasses.dataclass(frozen=True)
class WholeProgram(Module):
    """An LTO link, as training's one module for its corpus."""

    members: Sequence[Module] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        return cls(f"the link of {corpus.program_name}", corpus.storage, members=corpus.modules)

    def command(self) -> Command:
        return Command((), is_cc1=False)

    def digest(self) -> str:
        return ""  # The link's own stands for all.

    def byte_size(self) -> int:
        return sum(module.byte_size() for module in self.members)


def trial_of(modules: Sequence[Module], **settings: Any) -> Trial:
    """A trial of these modules of one corpus, or of the LTO link that stands for its modules."""
    is_link = isinstance(modules[0], WholeProgram)
    return Trial(modules[0].storage.path, modules=None if is_link else modules, **settings)


def in_link(corpora: Sequence[Corpus]) -> bool:
    """Whether a policy for these corpora decides in the link."""
    return any(corpus.program and corpus.kind.has_lto for corpus in corpora)


def kind_of(corpora: Sequence[Corpus]) -> Kind:
    """The kind of build that a policy from these corpora is for."""
    first = corpora[0]
    for other in corpora if in_link(corpora) else ():
        if other.kind != first.kind or not other.program:
            kinds = ", ".join(
                f"{c.path} has {c.kind.label if c.program else 'no link'}" for c in corpora
            )
            raise UserError(f"A policy is for one kind of build, but {kinds}. Train one for each.")
    return first.kind if all(other.kind == first.kind for other in corpora) else Kind.NO_LTO
