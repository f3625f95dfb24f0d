"""The user's own build under a policy, in their own tree, which is then put back as it was."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import locked_tree, scratch_folder
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.freshness import changed_sources
from mlcompopt.corpus.steps import BuildGraph, describe
from mlcompopt.corpus.watching import building
from mlcompopt.deploy import trying
from mlcompopt.toolchains import relaxation
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import ToolError
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.tracing.journal import LONG_AGO, Journal, guarded

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    image: bytes
    """The program."""
    binary: bytes | None
    """The ELF file that it is or was made from, unless the build has deleted that."""
    is_relaxed: bool
    """Whether it is too large for its memory."""
    late_failure: bool
    """Whether the build failed once it had made the program, as it does without the policy."""


def build_under(policy: Policy, corpora: Sequence[Corpus]) -> list[Built]:
    """These are programs of one build. An image that overflows is linked as it is in a replay."""
    graphs = [corpus.program for corpus in corpora if corpus.program]
    commands = graphs[0].commands
    _require_fresh(corpora)
    with (
        scratch_folder() as scratch,
        locked_tree(commands.directory, _log.info) as locks,
        guarded(str(scratch.parent), locks) as (journal, guardian),
    ):
        policy.save(scratch / "policy")
        status, room = _build(scratch, corpora, journal, guardian)
        _require_fresh(corpora)
        for graph in graphs:
            is_made = os.path.isfile(graph.program) and os.stat(graph.program).st_mtime_ns
            if not is_made or (status and not graph.late_failure):
                how = f"exited with {status}" if status else f"didn't make {graph.program}"
                command, ending = describe([*commands.build]), building.ending_of(scratch / "log")
                raise ToolError(f"Under the policy, {command} {how}.{ending}")
        for path in (p for g in graphs for s in g.steps if s.module for p in s.outputs):
            if os.path.isfile(path) and os.stat(path).st_mtime_ns == LONG_AGO:
                raise UserError(
                    f"The build doesn't compile {path} again, so it can't show what the policy "
                    "gives. Give a --clean_command after which it does."
                )
        return [_read(graph, bool(room), bool(status)) for graph in graphs]


def _build(
    scratch: Path, corpora: Sequence[Corpus], journal: Journal, guardian: int
) -> tuple[int, Relaxation]:
    graphs = [corpus.program for corpus in corpora if corpus.program]
    commands, log, room = graphs[0].commands, scratch / "log", Relaxation()
    scripts: dict[str, str] = {}
    for corpus, graph in zip(corpora, graphs, strict=True):
        inputs = (each for step in graph.steps if step.links for each in step.inputs if each.digest)
        scripts |= building.scripts_among({e.path: corpus.storage.file(e.digest) for e in inputs})

    def run(argv: Sequence[str]) -> int:
        copies = building.write_relaxed(scripts, room, scratch)
        words = building.with_secrets(argv)
        order = trying.TrialBuild(
            words, str(scratch / "policy"), journal.folder, room.flags, copies
        )
        with log.open("wb") as file:
            return trying.run(order, scratch, building.options_for(commands, file, [guardian]))

    if commands.clean:
        building.check_cleaned(commands, run(commands.clean), log)
    for _ in range(relaxation.MAX_LINKS):
        due = (step for graph in graphs for step in graph.steps if step.links or not room)
        for path in (path for step in due for path in step.outputs):
            journal.backdate(path)
        status = run(commands.build)
        said = log.read_text(errors="surrogateescape")
        wider = relaxation.widened(room, said, scripts.values()) if status or room else None
        if wider is None:
            break
        room = wider
    return status, room


def _require_fresh(corpora: Sequence[Corpus]) -> None:
    """What an edit saves or costs must not be put down to a policy."""
    generated = {path for each in corpora if each.program for path in each.program.generated}
    for path in (p for corpus in corpora for p in changed_sources(corpus) if p not in generated):
        raise UserError(
            f"{path} has changed since the build was watched, so the build no longer makes what "
            "was measured. Run the same command again, and leave the sources alone meanwhile."
        )


def _read(graph: BuildGraph, is_relaxed: bool, has_failed: bool) -> Built:
    assert graph.linked is not None
    image, linked = Path(graph.program).read_bytes(), Path(graph.linked[1])
    binary = linked.read_bytes() if linked.is_file() else image
    return Built(image, binary if binary.startswith(b"\x7fELF") else None, is_relaxed, has_failed)
