"""The names of what validation keeps in a run's folder."""

from pathlib import Path


class ValidationFolder:
    """Making one touches nothing. docs/training.md says what each path holds."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.best_policy = root / "best_policy"
        self.earlier_best = root / "earlier_best"
        self.snapshots = root / "snapshots"
        self.validation_log = root / "validation.jsonl"
        self.validation_cache = root / "validation_cache"
