"""Runs a replayed step, and stops it before it touches one of the real build's files.

A script that has such a path written into it would read a stale file, or change the user's tree.
"""

import os
import sys
from pathlib import Path

from mlcompopt.tracing import ptrace
from mlcompopt.tracing.accesses import CALLS, REMOVALS, accesses_of

REFUSAL = "it reaches outside its copy of the build, for "


class _Fence(ptrace.Observer):
    calls = (*CALLS, *REMOVALS)

    def __init__(self, products: set[str], root: str) -> None:
        self._products, self._root = products, os.path.join(root, "")

    def calling(self, call: ptrace.SystemCall) -> None:
        touched = [(access.path, access.writes) for access in accesses_of(call)]
        touched += [(call.path(*REMOVALS[call.name]), True)] if call.name in REMOVALS else []
        for path, writes in touched:
            path = os.path.realpath(path)
            changes_tree = writes and path.startswith(self._root) and not path.startswith(self._own)
            if path in self._products or changes_tree:
                sys.exit(REFUSAL + path)

    @property
    def _own(self) -> str:
        return os.path.dirname(os.environ["TMPDIR"])


def command(listing: Path) -> list[str]:
    """What to put before a step. The file has the build's folder and its products, with NULs."""
    return [sys.executable, "-P", "-m", __name__, str(listing)]


if __name__ == "__main__":
    root, *products = os.fsdecode(Path(sys.argv[1]).read_bytes()).split("\0")
    sys.exit(ptrace.Tracer(sys.argv[2:], [_Fence(set(products), root)]).wait())
