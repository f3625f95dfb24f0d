"""What is said, before any scoring, of a policy or a build that doesn't suit its corpus."""

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.speed import WORKLOAD
from mlcompopt.measure.trial import Build, Measurement
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.tuning import ForGcc, Tuning


def mismatch(tuning: Tuning, corpus: Corpus) -> str | None:
    """Says what happens if the policy was not made for the corpus's kind of build."""
    target = corpus.triple if corpus.watched and corpus.watched.tool is Tool.GCC else None
    own = tuning.gcc
    if not (own.is_for(target) if own and target else not own and not target):
        theirs = own.label if own else "clang"
        ours = ForGcc(target).label if target else "clang"
        return f"The policy is for {theirs}, and {corpus.path} has {ours}, so it steps aside there."
    if not tuning.fits(corpus.kind) and not own and tuning.build:
        return (
            f"The policy is for a build with {tuning.build.label}, and {corpus.path} has "
            f"{corpus.kind.label}, so it steps aside there."
        )
    if tuning.build is None and corpus.program_name and corpus.kind.has_lto:
        return f"This policy of format 1 wasn't made for LTO, and may make {corpus.path} larger."
    return None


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
    if baseline.failures and corpus.program:
        raise UserError(
            f"Your own build of {corpus.program_name} doesn't pass as it leaves the link: "
            f"{baseline.failures[0].error}\nMend --check_command, which gets a copy of the binary "
            "in another folder. If the build has steps after the link, give --build_command."
        )
    if baseline.failures:
        raise UserError(
            f"Your own build of {corpus.program_name} doesn't pass: {baseline.failures[0].error}\n"
            "Mend --check_command. It gets a copy of the binary, in another folder."
        )
    return baseline.build
