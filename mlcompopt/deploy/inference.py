"""A policy and its network's answers without numpy, whose import would double the launcher's cost.

`Policy` is imported only for a file or a compiler that is out of the ordinary. It then either
answers, or words the complaint.
"""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from operator import mul
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlcompopt.files import read_json
from mlcompopt.llvm.channel import Header
from mlcompopt.llvm.inliner import Decide
from mlcompopt.tuning import FORMAT_VERSION, Tuning

if TYPE_CHECKING:
    from mlcompopt.policy import Policy

# Within these limits, no layer's output can overflow.
_MAX_LAYERS = 16
_MAX_MAGNITUDE = 1e15

Matrix = Sequence[Sequence[float]]
"""A row of weights for each input, and then the biases."""


class LightPolicy:
    """The equivalent of `Policy.load(file)`. Raises `UserError` if that is no policy."""

    def __init__(self, file: Path) -> None:
        # Read only once, since a run that is still training may replace it.
        self._file, self._stored = file, read_json(file)
        self._matrices = _plain_matrices(self._stored)
        if self._matrices is None:
            self._whole()
        self.tuning = Tuning.from_stored(self._stored)
        self.compiler = str(self._stored["compiler"])
        self.skips_c = bool(self._stored.get("skips_c"))
        self.has_network = bool(self._stored["layers"])

    def advisor(self, header: Header) -> Decide:
        logit = self.bind(header.offsets)
        return lambda raw: logit(raw) > 0

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes], float]:
        matrices, features = self._matrices, self._stored["features"]
        if matrices is None or not offsets.keys() >= set(features):
            return self._whole().bind(offsets)
        # The first layer's rows go in the order of the observation, which is then one unpack.
        *weights, biases = matrices[0]
        rows = {offsets[name]: row for name, row in zip(features, weights, strict=True)}
        starts = sorted(rows)
        ends = [0, *(start + 8 for start in starts)]
        fields = (f"{start - end}xq" for start, end in zip(starts, ends, strict=False))
        read = struct.Struct("=" + "".join(fields)).unpack_from
        first = [*(rows[start] for start in starts), biases]
        *hidden, last = (first, *matrices[1:])
        layers = [_relu_layer(matrix) for matrix in hidden]
        *last_weights, last_bias = (row[0] for row in last)

        def logit(raw: bytes) -> float:
            values = list(map(math.asinh, read(raw)))
            for layer in layers:
                values = layer(values)
            return float(sum(map(mul, values, last_weights)) + last_bias)

        return logit

    def _whole(self) -> "Policy":
        from mlcompopt.policy import Policy

        return Policy.from_stored(self._stored, self._file)


def _relu_layer(matrix: Matrix) -> Callable[[list[float]], list[float]]:
    """A dense layer and its ReLU, several times as quick as a loop over the weights.

    Each row becomes one long integer, with a weight in fixed point in each 128-bit lane, so one
    product serves all outputs. Each factor keeps about 60 bits, more than a double has.
    """
    width = len(matrix[0])
    bits = (126 - len(matrix).bit_length()) // 2
    weight_shift = bits - math.frexp(max(1.0, *(max(map(abs, row)) for row in matrix)))[1]
    weight_scale = 2.0**weight_shift
    signs = int.from_bytes((bytes(15) + b"\x80") * width, "little")
    rows = []
    for row in matrix:
        lanes = ((int(each * weight_scale) + (1 << 127)).to_bytes(16, "little") for each in row)
        rows.append(int.from_bytes(b"".join(lanes), "little") - signs)
    upper_halves = struct.Struct("<" + "8xq" * width).unpack

    def layer(values: list[float]) -> list[float]:
        values.append(1.0)
        shift = bits - math.frexp(max(max(values), -min(values)))[1]
        scale, back = 2.0**shift, 2.0 ** (64 - shift - weight_shift)
        # Many features and ReLU outputs are zero, and their rows are skipped.
        factors = [int(value * scale) for value in values if value]
        # Adding `signs` keeps a negative lane from borrowing; flipping them restores its sign.
        total = sum(map(mul, factors, compress(rows, values)), signs) ^ signs
        sums = upper_halves(total.to_bytes(16 * width, "little"))
        return [each * back if each > 0 else 0.0 for each in sums]

    return layer


def _plain_matrices(stored: Any) -> list[Matrix] | None:
    """The layers, or None at any doubt about the file."""
    try:
        features, width = stored["features"], len(stored["features"])
        has_kind = Tuning.from_stored(stored).build is not None
        sound = (
            stored["version"] <= FORMAT_VERSION
            and "compiler" in stored
            and isinstance(stored["step"], int)
            and isinstance(stored.get("skips_c", False), bool)
            and isinstance(features, list)
            and width == len({name for name in features if isinstance(name, str)})
        )
        if sound and has_kind and not features and stored["layers"] == []:
            return []
        matrices: list[Matrix] = [[*each["weights"], each["biases"]] for each in stored["layers"]]
        for matrix in matrices:
            sound = sound and len(matrix) == width + 1 and _is_moderate(matrix)
            (width,) = set(map(len, matrix))
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return (
        matrices if sound and features and 0 < len(matrices) <= _MAX_LAYERS and width == 1 else None
    )


def _is_moderate(matrix: Matrix) -> bool:
    return sum(sum(map(abs, row)) for row in matrix) < _MAX_MAGNITUDE  # False for NaN too.
