"""Fixed rules that are built into a policy's network, as a few more units in each layer."""

from collections.abc import Sequence

import numpy as np

from mlcompopt.toolchains.policy import Floats

FEATURES = ("cost_estimate", "callee_users")

# The allowed cost falls as users ** -1.3: to a third at 5 users, and to a twentieth at 20.
_VETO_WEIGHTS = (1.0, 1.3)
_STEEPNESS = 50.0
# Costs come in fives, and -Oz inlines those under 5.
_OZ_LIMIT = 2.5
_FLOOR = 4.5
_LIFT = 1000.0  # Outweighs the veto at a cost of 4, for any number of users.

Layers = list[tuple[Floats, Floats]]


def with_veto(layers: Layers, features: Sequence[str], max_cost: float) -> Layers:
    """Lowers the logit steeply past `max_cost` for a callee with one call, and sooner for more.

    Inlining a huge function, or a sizeable one with dozens of users, can save a few bytes or cost
    tens of thousands. Such calls are too rare to learn from, and a guess is sometimes yes.
    A call that is cheap enough for -Oz is never refused, however many users its callee has.
    """
    unit = np.zeros(len(features))
    unit[[features.index(name) for name in FEATURES]] = _VETO_WEIGHTS
    limit = float(np.arcsinh([max_cost, 2]) @ _VETO_WEIGHTS)
    cheap = np.zeros(len(features))
    cheap[features.index("cost_estimate")] = -1.0
    if len(layers) < 3:  # The floor acts in a second hidden layer, which here only passes on.
        width = len(layers[0][1])
        layers = [layers[0], (np.eye(width), np.zeros(width)), *layers[1:]]
    vetoing = _plus_unit(layers, unit, -limit, -_STEEPNESS)
    (weights, biases), (second, second_biases), *rest = vetoing
    first = np.column_stack([weights, cheap]), np.append(biases, np.arcsinh(_FLOOR))
    second = np.pad(second, ((0, 1), (0, 0)))
    second[-1, -1] = -_LIFT
    return [first, (second, second_biases), *rest]


def without_veto(layers: Layers) -> Layers:
    """Undoes `with_veto`, for a network of two hidden layers or more."""
    widths = [len(layers[0][0]), *(len(biases) - 1 for _, biases in layers[:-1]), 1]
    widths[1] -= 1
    return [
        (w[: widths[n], : widths[n + 1]], b[: widths[n + 1]]) for n, (w, b) in enumerate(layers)
    ]


def with_margin(layers: Layers, features: Sequence[str], margin: float) -> Layers:
    """Moves the logit by `margin` towards the answer of -Oz, which a sure network can overrule."""
    unit = np.zeros(len(features))
    unit[features.index("cost_estimate")] = -_STEEPNESS
    centre = _STEEPNESS * np.arcsinh(_OZ_LIMIT)
    # Two ramps that cancel make a step from 0 to 2.
    layers = _plus_unit(layers, unit, centre + 1, margin)
    *hidden, (weights, biases) = _plus_unit(layers, unit, centre - 1, -margin)
    return [*hidden, (weights, biases - margin)]


def _plus_unit(layers: Layers, unit: Floats, bias: float, gain: float) -> Layers:
    """Adds `gain * relu(inputs @ unit + bias)` to the logit."""
    (weights, biases), *hidden, (last_weights, last_biases) = layers
    widened = [(np.column_stack([weights, unit]), np.append(biases, bias))]
    for weights, biases in hidden:
        passing = np.pad(weights, (0, 1))
        passing[-1, -1] = 1.0
        widened.append((passing, np.append(biases, 0.0)))
    return [*widened, (np.vstack([last_weights, [gain]]), last_biases)]
