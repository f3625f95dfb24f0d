"""What is said, before any scoring, of a policy or a build that doesn't suit its corpus."""

from collections.abc import Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.trial import WORKLOAD, Build, Measurement
from mlcompopt.toolchains.configuration import Configuration, ForGcc
from mlcompopt.toolchains.llvm.embeddings import vocabulary_named_in


def mismatch(config: Configuration, corpus: Corpus) -> str | None:
    """Says why the policy steps aside on this corpus, if it does."""
    own, graph = config.gcc, corpus.graph
    ours = ForGcc(corpus.triple) if graph and graph.is_gccs else None
    if not (own.is_for(ours.target) if own and ours else own == ours):
        theirs, has = (each.label if each else "clang" for each in (own, ours))
    elif not config.fits(corpus.kind) and config.build and (not own or config.is_fitted):
        theirs, has = f"a build with {config.build.label}", corpus.kind.label
    elif graph and graph.linked and not config.reaches_link(f"{graph.linked[1]}"):
        theirs, has = ", ".join(config.verification.programs), graph.name
        if {*graph.links[-1:]} & {p.links[-1] for p in config.verification.programs.values()}:
            return None
    else:
        return None
    return f"The policy is for {theirs}, and {corpus.path} has {has}, so it steps aside there."


def vocabulary_of(corpora: Sequence[Corpus]) -> str:
    """The IR2Vec vocabulary that their commands name, going by each corpus's first module."""
    for corpus in corpora:
        try:
            arguments = corpus.modules[0].flags() if corpus.modules else ()
        except UserError:
            continue  # Whoever compiles that module reports it.
        if vocabulary := vocabulary_named_in(arguments):
            return vocabulary
    return ""


def own_build(corpus: Corpus, baseline: Measurement) -> Build:
    """The user's own build of a program, which must link and pass the check."""
    if baseline.failures and baseline.failures[-1].module == WORKLOAD:
        raise UserError(
            f"On your own build of {corpus.program_name}, {baseline.failures[-1].error}\n"
            "Mend --workload_command. It must run {program}, which has to be an executable or an "
            "image, and exit with 0."
        )
    if baseline.build is None:
        raise UserError(
            f"{baseline.failures[0].subject} fails without a policy: {baseline.failures[0].error}\n"
            "Use the compiler that it was extracted with, or extract it again."
        )
    if baseline.failures:
        fix = "Mend --check_command. It gets a copy of the binary, in another folder."
        if corpus.program and not corpus.program.commands.build:
            fix += " If the build has steps after the link, give --build_command."
        raise UserError(
            f"Your own build of {corpus.program_name} doesn't pass: {baseline.failures[0].error}"
            f"\n{fix}"
        )
    return baseline.build
