"""All that a run needs to go on from a round, in one file that is replaced atomically.

The file is a numpy `.npz` archive without pickles. Its entry `header` is JSON, and the others are
arrays named `PART/NAME`.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically
from mlcompopt.optimizers.gradient.replay import Arrays
from mlcompopt.toolchains.policy_file import StoredConfiguration

FILE_NAME = "checkpoint.npz"
FORMAT_VERSION = 3
"""Version 1 has arrays that are no longer read, and lacks the averaged weights. Only version 3 can
have imitation's examples in place of the replay window."""


_ADVICE = (
    "Restore it from a backup, or train in a new --root_dir; best_policy/ doesn't depend on it."
)


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint says besides its arrays."""

    step: int
    compiles: int
    elapsed_seconds: float
    features: list[str]
    hidden_layers: list[int]
    thresholds: dict[int, float]
    """The linked reduction of each threshold that the warm start tried."""
    origin: str
    """Stands for the compiler and the modules that the collected examples came from."""
    tuning: StoredConfiguration | None = None
    """What the run took from the builtin policy besides the network, as a policy stores it."""
    vocabulary: str = ""


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    parts: dict[str, Arrays]

    def save(self, root_dir: Path) -> None:
        arrays: dict[str, Any] = {
            f"{p}/{name}": a for p, part in self.parts.items() for name, a in part.items()
        }
        header = {"version": FORMAT_VERSION, **msgspec.to_builtins(self.manifest)}
        arrays["header"] = np.array(json.dumps(header))
        content = io.BytesIO()
        np.savez(content, **arrays)
        write_atomically(root_dir / FILE_NAME, content.getvalue())

    @classmethod
    def load(cls, root_dir: Path) -> Self | None:
        """The checkpoint of the run, if it has one."""
        if not (path := root_dir / FILE_NAME).exists():
            return None
        try:
            with np.load(path, allow_pickle=False) as archive:
                arrays = dict(archive)
            arrays.pop("allow_pickle", None)  # numpy before 2.2 stored that argument of `savez`.
            header = json.loads(str(arrays.pop("header")))
            records.version_of(header, FORMAT_VERSION, path, _ADVICE)
            parts: dict[str, Arrays] = {}
            for key, array in arrays.items():
                part, name = key.split("/")
                parts.setdefault(part, {})[name] = array
            return cls(records.parse(Manifest, header, path, _ADVICE), parts)
        except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged. {_ADVICE}") from error

    def check_fits(self, features: list[str], hidden_layers: list[int]) -> None:
        """Refuses to go on with a network other than the one that was trained."""
        manifest = self.manifest
        if manifest.hidden_layers != hidden_layers:
            raise UserError(
                f"The run in --root_dir has Learning.hidden_layers = {manifest.hidden_layers}, "
                f"not {hidden_layers}. Bind the same value to resume it, or use a new --root_dir."
            )
        if manifest.features != features:
            difference = ", ".join(sorted({*manifest.features} ^ {*features})) or "their order"
            raise UserError(
                f"The run in --root_dir has other features (they differ in {difference}). "
                "Resume it with its own compiler and Learning.ignored_features, or use a new "
                "--root_dir."
            )
