"""A run's folder: its lock, its scratch space and its log of rounds."""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlcompopt.errors import UserError
from mlcompopt.files import write_atomically

SCRATCH = ".scratch"
_ROUNDS = "training.jsonl"


@contextlib.contextmanager
def claim(root_dir: Path) -> Iterator[None]:
    """Holds `root_dir` for one run. The kernel lets go of the lock however the run ends."""
    if root_dir.exists() and not root_dir.is_dir():
        raise UserError(f"{root_dir} is a file. Give --root_dir a folder, or a new name.")
    root_dir.mkdir(parents=True, exist_ok=True)
    with (root_dir / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is using {root_dir}. Wait for it to end, or use another --root_dir."
            ) from None
        for leftover in root_dir.glob(".*.*.*.partial"):
            leftover.unlink()
        scratch = root_dir / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def log_round(root_dir: Path, line: Mapping[str, object]) -> None:
    path = root_dir / _ROUNDS
    try:
        with path.open("a") as log:
            log.write(json.dumps(line) + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def forget_rounds_after(root_dir: Path, step: int) -> None:
    """Drops what a killed run logged past its checkpoint, and any line that it left torn."""
    path = root_dir / _ROUNDS
    if not path.exists():
        return
    kept = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if json.loads(line)["step"] <= step:
                kept.append(line + b"\n")
    write_atomically(path, b"".join(kept))
