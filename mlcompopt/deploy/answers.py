"""A policy's answers for the launcher, which can't afford to import numpy for a small file.

The first questions are answered in plain Python. Once that has cost about as much as the import
would, `Policy` takes over. It also words every complaint about the file or the compiler.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from operator import mul
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlcompopt.files import read_json
from mlcompopt.llvm.channel import Advisor, Decide, Header

if TYPE_CHECKING:
    from mlcompopt.policy import Policy

PLAIN_QUESTIONS = 1000
_PLAIN_VERSION = 1

Matrix = Sequence[Sequence[float]]
"""A row of weights for each input, and then the biases."""


def load_advisor(file: Path) -> Advisor:
    """The greedy advisor of the policy in `file`. Raises `UserError` if it is no policy."""
    # Read only once, since a run that is still training may replace it.
    stored = read_json(file)

    @functools.cache
    def whole() -> "Policy":
        from mlcompopt.policy import Policy

        return Policy.from_stored(stored, file)

    matrices = _plain_matrices(stored)
    if matrices is None:
        whole()

    def advisor(header: Header) -> Decide:
        if matrices is None or not header.offsets.keys() >= set(stored["features"]):
            logit = whole().bind(header.offsets)
        else:
            logit = _bind(matrices, [header.offsets[name] for name in stored["features"]])
        asked = 0

        def decide(raw: bytes) -> bool:
            nonlocal asked, logit
            asked += 1
            if asked == PLAIN_QUESTIONS + 1:
                logit = whole().bind(header.offsets)
            return logit(raw) > 0

        return decide

    return advisor


def _plain_matrices(stored: Any) -> list[Matrix] | None:
    """The layers, or None at any doubt about the file."""
    try:
        features, width = stored["features"], len(stored["features"])
        sound = (
            stored["version"] == _PLAIN_VERSION
            and "compiler" in stored
            and isinstance(stored["step"], int)
            and isinstance(features, list)
            and 0 < width == len({name for name in features if isinstance(name, str)})
        )
        matrices: list[Matrix] = [[*each["weights"], each["biases"]] for each in stored["layers"]]
        for matrix in matrices:
            sound = sound and len(matrix) == width + 1 and math.isfinite(sum(map(sum, matrix)))
            (width,) = set(map(len, matrix))
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return matrices if sound and matrices and width == 1 else None


def _bind(matrices: Sequence[Matrix], offsets: Sequence[int]) -> Callable[[bytes], float]:
    read = struct.Struct("=q").unpack_from

    def logit(raw: bytes) -> float:
        values = [math.asinh(read(raw, at)[0]) for at in offsets]
        for matrix in matrices:
            values.append(1.0)
            # Half of the features and of the ReLUs' outputs are zero, and their rows are skipped.
            live = list(filter(None, values))
            columns = zip(*compress(matrix, values), strict=False)
            sums: list[float] = [sum(map(mul, live, column)) for column in columns]
            values = [total if total > 0 else 0.0 for total in sums]
        return sums[0]

    return logit
