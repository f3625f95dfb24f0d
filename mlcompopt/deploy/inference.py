"""A network's answers without numpy, whose import would double the launcher's cost."""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from operator import mul
from pathlib import Path

import msgspec

from mlcompopt.toolchains.llvm.embeddings import layout_of
from mlcompopt.toolchains.policy_file import StoredNetwork

# Within these limits, no layer's output can overflow.
_MAX_LAYERS = 16
_MAX_MAGNITUDE = 1e15

Matrix = Sequence[Sequence[float]]
"""A row of weights for each input, and then the biases."""


def bind(network: StoredNetwork, offsets: dict[str, int]) -> Callable[[bytes], float]:
    """The equivalent of `Policy.bind`, which is left the rare cases and their complaints."""
    matrices: list[Matrix] = [[*layer.weights, layer.biases] for layer in network.layers]
    magnitude = max(sum(sum(map(abs, row)) for row in matrix) for matrix in matrices)
    is_moderate = len(matrices) <= _MAX_LAYERS and magnitude < _MAX_MAGNITUDE
    if not (is_moderate and offsets.keys() >= set(network.features)):
        from mlcompopt.toolchains.policy import Policy

        return Policy.from_stored({"version": 1, **msgspec.to_builtins(network)}, Path()).bind(
            offsets
        )
    # The first layer's rows go in the order of the observation, which is then one unpack.
    *weights, biases = matrices[0]
    rows = dict(zip(network.features, weights, strict=True))
    ordered, layout = layout_of(rows, offsets)
    read = struct.Struct(layout).unpack_from
    first = [*(rows[name] for name in ordered), biases]
    *hidden, last = (first, *matrices[1:])
    layers = [_relu_layer(matrix) for matrix in hidden]
    *last_weights, last_bias = (row[0] for row in last)

    def logit(raw: bytes) -> float:
        values = list(map(math.asinh, read(raw)))
        for layer in layers:
            values = layer(values)
        return float(sum(map(mul, values, last_weights)) + last_bias)

    return logit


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
