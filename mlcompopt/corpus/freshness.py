"""Tells whether the files that a corpus was made from have changed since."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.files import MAX_TEXT_BYTES, PRIVATE, file_digest
from mlcompopt.corpus.reader import Corpus

FILE_NAME = "sources.json"
_VERSION = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sources:
    files: dict[str, tuple[int, str]]
    """The time of each one's last change, and its digest."""


def record_sources(folder: Path, digests: Mapping[str, str]) -> None:
    """Takes the digest that each file had when it was read, or "" for the one that it has now."""
    files = {}
    for path, digest in sorted(digests.items()):
        with contextlib.suppress(OSError):
            # A file that the build itself has since rewritten says nothing of the user's edits.
            if (now := _digest(path)) == (digest or now):
                files[path] = os.stat(path).st_mtime_ns, now
    records.save(_Sources(files), folder / FILE_NAME, _VERSION, PRIVATE)


def changed_sources(corpus: Corpus) -> list[str]:
    """A file that is absent doesn't count, since the corpus may have moved to another machine."""
    record = corpus.path / FILE_NAME
    if not record.exists():
        return []
    changed = []
    stored = records.load(
        _Sources, record, _VERSION, "Delete it, or extract again.", MAX_TEXT_BYTES
    )
    for path, (modified, digest) in stored.files.items():
        with contextlib.suppress(OSError, ValueError):
            if os.stat(path).st_mtime_ns != modified and _digest(path) != digest:
                changed.append(path)
    return changed


def staleness(corpus: Corpus) -> str | None:
    """A sentence that says how the corpus is stale, if it is."""
    if not (changed := changed_sources(corpus)):
        return None
    more = f" and {len(changed) - 1:,} more have" if changed[1:] else " has"
    return f"{corpus.path} is stale: {changed[0]}{more} changed. Extract it again."


def warn_if_stale(corpora: Sequence[Corpus]) -> None:
    for sentence in filter(None, map(staleness, corpora)):
        _log.warning("%s", sentence)


def _digest(path: str) -> str:
    return file_digest(path).hex()[:32]
