"""search.json: what a search needs to go on, beside its policies."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mlcompopt.base import records
from mlcompopt.measure.ladder import MeasuredRung
from mlcompopt.optimizers.search.choices import Key
from mlcompopt.toolchains import faults

FILE_NAME = "search.json"
FORMAT_VERSION = 1
ADVICE = "Delete the file; the policies stay."


@dataclass(frozen=True)
class SearchState:
    basis: str = ""
    """Stands for the program, the check and the bounds."""
    round: int = 0
    builds: int = 0
    elapsed_seconds: float = 0.0
    switches: list[MeasuredRung] = field(default_factory=list)
    """The ladder."""
    gains: dict[str, int] = field(default_factory=dict)
    barred: list[tuple[Key, str | bool | tuple[float, ...] | None]] = field(default_factory=list)
    levers: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, root_dir: Path) -> Self:
        path = root_dir / FILE_NAME
        return records.load(cls, path, FORMAT_VERSION, ADVICE) if path.exists() else cls()

    def save(self, root_dir: Path) -> None:
        faults.retry(lambda: records.save(self, root_dir / FILE_NAME, FORMAT_VERSION))

    def valid_for(self, basis: str) -> "SearchState":
        """What still holds, now that the run has this program, check and bounds."""
        if basis == self.basis:
            return self
        return SearchState(basis, self.round, self.builds, self.elapsed_seconds)
