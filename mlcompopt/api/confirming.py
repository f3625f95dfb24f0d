"""The last word on a policy: the user's own build under it."""

import dataclasses
import logging
import os
from collections.abc import Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import held_lock, scratch_folder
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.freshness import staleness
from mlcompopt.corpus.steps import BuildGraph, describe
from mlcompopt.corpus.watching.capture import unrepeatable_step
from mlcompopt.measure import checker, real_build
from mlcompopt.measure.report import ProgramReport, Report
from mlcompopt.measure.worker.checking import Check, CheckFailedError, run_check
from mlcompopt.run.folder import RunFolder
from mlcompopt.toolchains.elf import program_digest, program_size
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy

_log = logging.getLogger(__name__)


def last_word(
    corpora: Sequence[Corpus], folder: RunFolder, best: Report | None, check: Check | None
) -> list[str]:
    """What the build says of the run's best policy, if it is known and can be run here."""
    graph = corpora[0].program
    if not (graph and graph.commands.build and best and best.gain > 0):
        return []
    reason = next(filter(None, map(staleness, corpora)), None)
    if not os.path.isdir(graph.commands.directory):
        reason = f"Its folder, {graph.commands.directory}, is not on this machine."
    elif any(corpus.storage.edits for corpus in corpora):
        reason = "It lacks the FlagEdits that the policy was made with."
    if reason:
        _log.warning("Your own build can't confirm the result. %s", reason)
        return []
    policy = Policy.load(folder.best_policy)
    check = check and dataclasses.replace(check, record=str(folder.failed_checks))
    try:
        return _confirm(corpora, policy, best, check)
    except _FailedCheckError:
        empty = policy.config.without_choices()._replace(build=graph.kind, extra=ExtraFlags())
        Policy((), (), policy.compiler, config=empty).save(folder.best_policy)
        raise


def _confirm(
    corpora: Sequence[Corpus], policy: Policy, report: Report, check: Check | None
) -> list[str]:
    """Says what that build gave, or raises if that isn't what `report` promises."""
    graphs = {corpus.program.name: corpus.program for corpus in corpora if corpus.program}
    command = describe([*next(iter(graphs.values())).commands.build])
    _log.info("Running %s under the best policy, to confirm it.", command)
    results, said = dict(zip(graphs, real_build.build_under(policy, corpora), strict=True)), []
    for name, program in report.programs.items():
        graph, built, size = (
            graphs[program.name],
            results[program.name],
            report.corpora[name].policy_linked_size,
        )
        _compare(graph, built, program, policy, command)
        sentence = f"Confirmed: under the policy, your own {command} gives {size:,} bytes"
        if graphs.keys() - {program.name}:
            sentence += f" for {program.name}"
        if built.is_relaxed:
            sentence += ", if its memory is taken to have room"
        if check:
            _check(check, built.image, program, command)
            sentence += f", and that {program.name} passed the check"
        said.append(f"{sentence}.")
    if late := next(iter(graphs.values())).late_failure:
        still = any(each.late_failure for each in results.values())
        said.append(f"The build {'still fails' if still else 'no longer fails'} in {late}.")
    return said


def _compare(
    graph: BuildGraph, built: real_build.Built, program: ProgramReport, policy: Policy, command: str
) -> None:
    verified = policy.config.verification.programs.get(program.name)
    if built.binary and verified and program_digest(built.binary) == verified.digest:
        return
    size, promised = len(built.image), program.image_size
    if built.binary:
        size, promised = program_size(built.binary), program.section_size
    if size != promised and not graph.obstacle:
        cause = unrepeatable_step(graph) or "A step may read a file in a way that wasn't seen."
        raise UserError(
            f"Under the policy, {command} gives {size:,} bytes, where the search measured "
            f"{promised:,}. {cause} Trust only that first figure."
        )


def _check(check: Check, image: bytes, program: ProgramReport, command: str) -> None:
    limit = checker.SLOWEST * ((program.default_check_seconds or 0) + 1)
    with scratch_folder() as folder, held_lock(checker.lock_of(check)):
        (stored := folder / ".built").write_bytes(image)
        try:
            run_check(check, stored, folder / os.path.basename(program.name), limit)
        except CheckFailedError as error:
            checker.note_failure(check, image)
            raise _FailedCheckError(
                f"On the {program.name} that {command} made under the best policy, {error}\n"
                "That policy is withdrawn. Run the same command again to search on without it."
            ) from error


class _FailedCheckError(UserError):
    """The program that the user's own build made has failed their check."""
