"""A run's folder: the name of everything in it, its lock, and its log of rounds."""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json, write_atomically
from mlcompopt.optimizers.evolution import optimizer as evolution
from mlcompopt.optimizers.gradient import checkpoint
from mlcompopt.optimizers.search import state
from mlcompopt.validation.folder import ValidationFolder

FORMAT_VERSION = 1
"""Of the run's description, its statistics and its log of rounds."""
OWN_LOOP = "api.Validation"
"""What stands for the command of a run whose loop is the user's own."""


@dataclass(frozen=True)
class LoggedRound:
    """What every line of training.jsonl has."""

    step: int
    compiles: int
    elapsed_seconds: float
    reduction: float | None = None


class RunFolder(ValidationFolder):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.latest_policy = root / "latest_policy"
        self.training_log = root / "training.jsonl"
        self.commands = root / "commands.jsonl"
        self.test = root / "test.json"
        self.description = root / "run.json"
        self.operative_config = root / "operative_config.gin"
        self.stats = root / "stats.json"
        self.timeline = root / "timeline.json"
        self.tensorboard = root / "tensorboard"
        self.report = root / "report.html"
        self.checkpoint = root / checkpoint.FILE_NAME
        self.search = root / state.FILE_NAME
        self.evolution = root / evolution.FILE_NAME
        self.front = root / "front"
        self.corpus = root / "corpus"
        self.scratch = root / ".scratch"
        self.failed_checks = root / ".failed_checks"
        self._is_claimed = False

    def __repr__(self) -> str:
        return f"RunFolder({str(self.root)!r})"

    @contextlib.contextmanager
    def claim(self) -> Iterator[Self]:
        """Holds the folder, with an empty `scratch`. The kernel unlocks it however the run ends."""
        if self._is_claimed:
            yield self
            return
        root = self.root
        if root.exists() and not root.is_dir():
            raise UserError(f"{root} is a file. Give --root_dir a folder, or a new name.")
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another run is using {root}. Wait for it to end, or use another --root_dir."
                ) from None
            for leftover in root.glob(".*.*.*.partial"):
                leftover.unlink()
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(0o700)
            try:
                self._is_claimed = True
                yield self
            finally:
                self._is_claimed = False
                shutil.rmtree(self.scratch, ignore_errors=True)

    def command(self) -> str:
        """`train`, `shrink` or `OWN_LOOP`, if the folder holds a run."""
        if self.checkpoint.exists() or self.evolution.exists():
            return "train"
        described = read_json(self.description).get("command") if self.description.exists() else ""
        if self.search.exists():
            return "train" if described == "train" else "shrink"
        return OWN_LOOP if described == OWN_LOOP else ""

    def log_round(self, line: Mapping[str, object]) -> None:
        try:
            with self.training_log.open("a") as log:
                log.write(json.dumps({"version": FORMAT_VERSION, **line}) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.training_log)) from error

    def forget_rounds_after(self, step: int) -> None:
        """Drops what a killed run logged past its checkpoint, and any line that it left torn."""
        if self.training_log.exists():
            kept = (line for logged, line in self.rounds() if logged.step <= step)
            write_atomically(self.training_log, b"".join(kept))

    def rounds(self) -> Iterator[tuple[LoggedRound, bytes]]:
        return records.read_lines(LoggedRound, self.training_log, FORMAT_VERSION)
