"""The last word on a policy: the user's own build under it."""

import logging
import os
import tempfile
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.freshness import staleness
from mlcompopt.corpus.watching.capture import unrepeatable_step
from mlcompopt.corpus.watching.steps import describe
from mlcompopt.measure import real_build
from mlcompopt.measure.report import Report
from mlcompopt.measure.steps import SLOWEST_CHECK
from mlcompopt.measure.worker.checking import Check, CheckFailedError, run_check
from mlcompopt.toolchains.memory import footprint

_log = logging.getLogger(__name__)


def obstacle_to_confirming(corpus: Corpus) -> str | None:
    """Why the build that `corpus` was watched from can't be run again here."""
    assert corpus.watched is not None
    if not os.path.isdir(folder := corpus.watched.commands.directory):
        return f"Its folder, {folder}, is not on this machine."
    return staleness(corpus)


def confirm(corpus: Corpus, policy: Path, report: Report, check: Check | None) -> str:
    """Says what that build gave, or raises if that isn't what `report` promises."""
    assert corpus.watched is not None
    build, (program,) = corpus.watched, report.programs.values()
    command = describe([*build.commands.build])
    _log.info("Running %s under the best policy, to confirm it.", command)
    built = real_build.build_under(policy, build, corpus.path)
    size, promised = len(built.image), program.image_size
    if built.binary:
        size = footprint(built.binary, build.layout, built.relaxation).size
        promised = report.sizes.policy_linked_size
    if size != promised:
        cause = unrepeatable_step(build) or "A step may read a file in a way that wasn't seen."
        raise UserError(
            f"Under the policy, {command} gives {size:,} bytes, where the search measured "
            f"{promised:,}. {cause} Trust only that first figure."
        )
    said = f"Confirmed: under the policy, your own {command} gives {size:,} bytes"
    said += ", once its linker script has more room" * bool(built.relaxation)
    if check is None:
        return f"{said}."
    limit = SLOWEST_CHECK * ((program.default_check_seconds or 0) + 1)
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
        (stored := Path(folder, ".built")).write_bytes(built.image)
        try:
            run_check(check, stored, Path(folder, program.name), limit)
        except CheckFailedError as error:
            raise UserError(
                f"Don't use the policy: on the {program.name} that {command} made under it, {error}"
            ) from error
    return f"{said}, and that {program.name} passed the check."
