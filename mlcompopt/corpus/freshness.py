"""Tells whether the files that a corpus was made from have changed since."""

import contextlib
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest, read_json, write_json
from mlcompopt.corpus.reader import Corpus

FILE_NAME = "sources.json"

_log = logging.getLogger(__name__)


def record_sources(folder: Path, paths: Iterable[str]) -> None:
    files = {}
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            files[path] = [os.stat(path).st_mtime_ns, _digest(path)]
    write_json(folder / FILE_NAME, {"version": 1, "files": files})


def changed_sources(corpus: Corpus) -> list[str]:
    """A file that is absent doesn't count, since the corpus may have moved to another machine."""
    record = corpus.path / FILE_NAME
    if not record.exists():
        return []
    changed = []
    try:
        for path, (modified, digest) in read_json(record)["files"].items():
            with contextlib.suppress(OSError):
                if os.stat(path).st_mtime_ns != modified and _digest(path) != digest:
                    changed.append(path)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{record} is damaged. Delete it, or extract again.") from error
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
