"""What `run` remembers of a tree: how each object was made, and which programs were verified.

It is kept in the user's cache. Between runs, all that a policy made looks older than its sources,
so that a plain build makes it again. The ledger has the true times.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Self

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES, PRIVATE, file_digest
from mlcompopt.base.folders import working_cache
from mlcompopt.tracing.commands import Listed

_VERSION = 1


class Output(msgspec.Struct):
    """A file that a compiler or a linker wrote."""

    command: Listed
    key: str
    """Stands for all that a policy did to that command. Empty if that was nothing."""
    policy: str
    """The file of the policy that it, or any of its inputs, was made under."""
    is_link: bool = False
    digest: str = ""
    modified: int = 0


class Ledger(msgspec.Struct):
    policy: str = ""
    """The digest of the policy that the other fields are for."""
    entries: dict[str, Output] = {}
    verified: dict[str, str] = {}
    """The digest of each program that has been verified here."""
    amended: dict[str, tuple[str, str]] = {}
    """For some outputs: the program whose guards have changed their policy, and its new file."""
    spared: set[str] = msgspec.field(default_factory=set)
    """The outputs that go without a policy, since programs that differ on it share them."""
    prebuilt: dict[str, str] = {}
    """The digests of a link's inputs that the build has no way to make."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        with contextlib.suppress(UserError):
            return records.load(cls, folder / "ledger.json", _VERSION, "", MAX_TEXT_BYTES)
        return cls()

    def save(self, folder: Path) -> None:
        self.entries = {path: each for path, each in self.entries.items() if each.digest}
        records.save(self, folder / "ledger.json", _VERSION, PRIVATE)
        for path in {*folder.glob("policy-*")} - {Path(file) for _, file in self.amended.values()}:
            path.unlink()


def folder_for(tree: str) -> Path:
    folder = working_cache("trees") / hashlib.sha256(os.fsencode(tree)).hexdigest()[:24]
    folder.mkdir(0o700, exist_ok=True)
    return folder


def digest_of(path: str) -> str:
    """Empty if there is no such file."""
    try:
        return file_digest(path).hex()[:32] if os.path.isfile(path) else ""
    except OSError:
        return ""
