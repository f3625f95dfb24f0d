"""A fixed limit on what a policy may inline, built into its network as one more unit per layer.

Inlining a huge function, or a sizeable one with dozens of users, can save a few bytes or cost tens
of thousands. Such calls are too rare to learn from, and a network left to guess sometimes says yes.
"""

from collections.abc import Sequence

import numpy as np

from mlcompopt.policy import Floats

FEATURES = ("cost_estimate", "callee_users")

# The allowed cost falls as users ** -1.3: to a third at 5 users, and to a twentieth at 20.
_WEIGHTS = (1.0, 1.3)
_STRENGTH = 50.0

Layers = list[tuple[Floats, Floats]]


def with_veto(layers: Layers, features: Sequence[str], max_cost: float) -> Layers:
    """Lowers the logit steeply past `max_cost` for a callee with one call, and sooner for more."""
    (weights, biases), *hidden, (last_weights, last_biases) = layers
    unit = np.zeros((len(features), 1))
    unit[[features.index(name) for name in FEATURES], 0] = _WEIGHTS
    limit = np.arcsinh([max_cost, 2]) @ _WEIGHTS
    widened = [(np.hstack([weights, unit]), np.append(biases, -limit))]
    for weights, biases in hidden:
        passing = np.pad(weights, (0, 1))
        passing[-1, -1] = 1.0
        widened.append((passing, np.append(biases, 0.0)))
    return [*widened, (np.vstack([last_weights, [-_STRENGTH]]), last_biases)]
