"""The user's own build under a policy, in their own tree."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.watching import building
from mlcompopt.corpus.watching.steps import CONTENTS, WatchedBuild, describe
from mlcompopt.deploy import running
from mlcompopt.toolchains import linker_script
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.process import ToolError

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    image: bytes
    """The program."""
    binary: bytes | None
    """The ELF file that it is or was made from, unless the build has deleted that."""
    relaxation: Relaxation


def build_under(policy: Path, build: WatchedBuild, corpus: Path) -> Built:
    """Cleans and builds. An image that overflows is linked with relaxed scripts, as in a replay."""
    commands, relaxation = build.commands, Relaxation()
    scripts = building.scripts_among(
        {e.path: e.digest for step in build.steps if step.links for e in step.inputs},
        corpus / CONTENTS,
    )
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
        log = Path(folder, "log")
        building.clean(commands, log)
        for _ in range(linker_script.MAX_LINKS):
            copies = building.write_relaxed(scripts, relaxation, log.parent)
            status = building.run(
                commands, running.command(str(policy), commands.build, copies), log
            )
            output = log.read_text(errors="replace")
            if (wider := linker_script.widened(relaxation, output, scripts.values())) is None:
                break
            relaxation = wider
        if status or not Path(build.program).is_file():
            how = f"exited with {status}" if status else f"didn't make {build.program}"
            raise ToolError(
                f"Under the policy, {describe([*commands.build])} {how}.{building.ending_of(log)}"
            )
    image, linked = Path(build.program).read_bytes(), Path(build.linked[1])
    binary = linked.read_bytes() if linked.is_file() else image
    return Built(image, binary if binary.startswith(b"\x7fELF") else None, relaxation)


@contextlib.contextmanager
def restoring(build: WatchedBuild) -> Iterator[None]:
    """However the block ends, the tree is then as a build without a policy leaves it."""
    try:
        yield
    finally:
        _log.info("Building again without the policy, to leave the tree as it was.")
        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
            _restore(build, Path(folder, "log"))


def _restore(build: WatchedBuild, log: Path) -> None:
    commands = build.commands
    try:
        building.clean(commands, log)
        status = building.run(commands, commands.build, log)
    except (KeyboardInterrupt, UserError):
        building.remove_products(commands)
        _log.warning("The tree is not built now, but holds nothing that the policy made.")
        raise
    if status and not build.relaxation:  # Without the policy, an image that overflowed still does.
        _log.warning("That build exited with %s.%s", status, building.ending_of(log))
