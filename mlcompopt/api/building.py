"""`run`, which imports as little as it can: its time is added to every build."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.deploy import running
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Kind


def run(command: Sequence[str], policy_path: str | os.PathLike[str]) -> int:
    """Runs a build under a policy, with this process's streams, and returns its exit status."""
    if isinstance(command, str) or not command:
        raise UserError("Give the build's command as words: mlcompopt run --policy_path=P -- make")
    setting = os.path.expanduser(policy_path)
    if builtin.is_named(setting):
        builtin.chosen(setting, Kind.NO_LTO, "")
    else:
        from mlcompopt.toolchains.policy_file import file_in, read_policy

        read_policy(file_in(setting))
        setting = str(Path(setting).absolute())
    return running.run(setting, f"{__package__}.verifying", command)
