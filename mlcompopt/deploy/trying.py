"""The process that runs a build under a policy, and enters all that it changes in a journal."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mlcompopt.base import records
from mlcompopt.deploy.steering import PolicySteering
from mlcompopt.tracing import following
from mlcompopt.tracing.journal import Journal
from mlcompopt.tracing.steering import Undoing


class TrialBuild(msgspec.Struct):
    argv: list[str]
    policy: str
    journal: str
    flags: tuple[str, ...]
    """For linkers, which are to let an image pass that is too large."""
    scripts: dict[str, str]


def run(order: TrialBuild, scratch: Path, options: Mapping[str, Any]) -> int:
    """`options` are `Popen`'s."""
    records.save(order, scratch / "order.json", 1)
    return following.follow(__name__, [str(scratch / "order.json")], **options)


def _main(follower: following.Follower, paths: Sequence[str]) -> int:
    order, scratch = records.load(TrialBuild, Path(paths[0]), 1, ""), str(Path(paths[0]).parent)
    steering = PolicySteering(order.policy, scratch, _say, order.flags, order.scripts)
    status = follower.run(order.argv, [Undoing(Journal(order.journal), scratch), steering])
    follower.end()  # What a background job went on to write would stay.
    follower.wait_for_the_rest()
    if steering.error:
        raise steering.error
    return status


def _say(message: str) -> None:
    print(f"mlcompopt: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    following.serve(_main)
