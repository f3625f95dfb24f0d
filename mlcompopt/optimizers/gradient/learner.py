"""Turns examples into policies: imitation first, then cost-sensitive classification."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlcompopt.optimizers.gradient.replay import Arrays
from mlcompopt.optimizers.gradient.rules import Layers, with_margin, with_veto, without_veto
from mlcompopt.optimizers.gradient.settings import Learning
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.embeddings import VECTORS, features_under, is_element, tensor_of
from mlcompopt.toolchains.policy import Policy

if TYPE_CHECKING:
    from mlcompopt.optimizers.gradient.network import Network

_IMITATION_STEPS = 1500
_IMITATION_RATE = 3e-3
# Keeps a feature that is nearly constant in the warm start from swamping the rest later.
_LEAST_SPREAD = 0.5
_ADOPTED_AGE = 30
"""The rounds that an adopted network counts as having had, so that the first few don't undo it."""
_MODULE_FEATURES = ("node_count", "edge_count")


class Learner:
    """Holds the network. TensorFlow is loaded when it is first needed."""

    def __init__(
        self, settings: Learning, toolchain: Clang, seed: int, vocabulary: str = ""
    ) -> None:
        self._settings = settings
        self._toolchain = toolchain
        self._seed = seed
        ignored = settings.ignored_features
        self.vocabulary = "" if {*VECTORS} <= {*ignored} else vocabulary
        self.offered = toolchain.features + features_under(self.vocabulary)
        """The columns of all observations."""
        self.features = tuple(name for name in self.offered if tensor_of(name) not in ignored)
        self._columns = [self.offered.index(name) for name in self.features]
        self._centre = np.zeros(len(self.features))
        self._spread = np.ones(len(self.features))
        self._averaged: Layers = []
        self._age = 0

    @functools.cached_property
    def network(self) -> "Network":
        from mlcompopt.optimizers.gradient.network import Network

        return Network(
            [len(self.features), *self._settings.hidden_layers], self._seed, self._settings.dropout
        )

    def imitate(self, observations: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        """Fixes the standardisation, and fits the network's logits to `targets`."""
        raw = self._calibrate(observations)
        inputs = self._standardise(raw)
        # Each decision appears twice, once for each answer, weighted by that answer's probability.
        chances = np.exp(-np.logaddexp(0, -targets))
        loss = self.network.fit(
            np.concatenate([inputs, inputs]),
            np.concatenate([chances, chances - 1]) * 2,
            np.zeros(2 * len(inputs)),
            self._batches(2 * len(inputs), min(_IMITATION_STEPS, 300 + len(inputs)), step=0),
            _IMITATION_RATE,
            self._settings.weight_decay,
            self._jitter(),
        )
        self._averaged = self.network.layers()
        logits = self.logits(raw)
        accuracy = float(np.mean((logits > 0) == (targets > 0)))
        return {"loss": loss, "entropy": _entropy(logits), "accuracy": accuracy}

    def adopt(self, policy: Policy, observations: NDArray[Any]) -> bool:
        """In place of `imitate`, goes on from a trained policy. False if its shape is another.

        If that policy reads no embeddings, they start without weight.
        """
        layers = without_veto(list(policy.layers)) if policy.layers else []
        widths = [len(biases) for _, biases in layers[:-1]]
        shared = self.features
        if policy.vocabulary != self.vocabulary:
            shared = tuple(name for name in self.features if not is_element(name))
        if policy.features != shared or widths != [*self._settings.hidden_layers]:
            return False
        self._calibrate(observations)
        (weights, biases), *rest = layers
        weights = np.pad(weights, ((0, len(self.features) - len(shared)), (0, 0)))
        self._averaged = [(weights * self._spread[:, None], biases + self._centre @ weights), *rest]
        self.network.start_from(self._averaged)
        self._age = _ADOPTED_AGE
        return True

    def update(self, raw: NDArray[Any], savings: NDArray[Any], step: int) -> dict[str, float]:
        """Fits the network to examples: each a decision, and the bytes that inlining there saved.

        Both answers' sizes are known, so this is classification: the label is the better answer,
        and its weight the difference. An example stops pulling once its label's probability has
        risen by the share `clip`.
        """
        settings = self._settings
        if not savings.any():
            return {}
        advantages = np.clip(savings, -settings.max_advantage, settings.max_advantage)
        advantages /= np.abs(advantages).mean()
        inputs = self._standardise(raw)
        logits = self.network.logits(inputs)
        ceilings = np.log1p(settings.clip) - np.logaddexp(0, -logits * np.sign(advantages))
        steps = int(np.ceil(settings.epochs * len(inputs) / settings.batch_size))
        loss = self.network.fit(
            inputs,
            advantages,
            ceilings,
            self._batches(len(inputs), min(steps, settings.max_steps), step),
            settings.learning_rate / (1 + (self._age + step) / settings.halving_rounds),
            settings.weight_decay,
            self._jitter(),
        )
        pull = 1 / (1 + settings.averaging * (self._age + step))
        self._averaged = [
            (old[0] + pull * (new[0] - old[0]), old[1] + pull * (new[1] - old[1]))
            for old, new in zip(self._averaged, self.network.layers(), strict=True)
        ]
        return {"loss": loss, "entropy": _entropy(logits)}

    def logits(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        """TensorFlow's logits, before any guard, for rows of `arcsinh` of all features."""
        return self.network.logits(self._standardise(raw))

    def policy(self, step: int, mostly_c: bool = False) -> Policy:
        """The network as workers run it, with the standardisation folded into its first layer."""
        (weights, biases), *rest = self._averaged
        weights = weights / self._spread[:, None]
        first = weights, biases - self._centre @ weights
        layers = with_veto([first, *rest], self.features, self._settings.max_cost)
        if mostly_c:
            layers = with_margin(layers, self.features, self._settings.c_margin)
        about = self._toolchain.version, step
        return Policy(self.features, tuple(layers), *about, vocabulary=self.vocabulary)

    def state(self) -> Arrays:
        own: Arrays = {"centre": self._centre, "spread": self._spread, "age": np.array(self._age)}
        for depth, layer in enumerate(self._averaged):
            own[f"weights{depth}"], own[f"biases{depth}"] = layer
        return own | self.network.state()

    def restore(self, state: Arrays) -> None:
        self._centre, self._spread = state["centre"], state["spread"]
        self._age = int(state.get("age", 0))
        self.network.restore(state)
        self._averaged = [
            (state.get(f"weights{depth}", weights), state.get(f"biases{depth}", biases))
            for depth, (weights, biases) in enumerate(self.network.layers())
        ]

    def _calibrate(self, observations: NDArray[Any]) -> NDArray[Any]:
        raw: NDArray[Any] = np.arcsinh(observations)
        self._centre = raw[:, self._columns].mean(axis=0)
        self._spread = np.maximum(raw[:, self._columns].std(axis=0), _LEAST_SPREAD)
        return raw

    def _standardise(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        inputs = raw[:, self._columns].astype(np.float32)
        inputs -= self._centre.astype(np.float32)
        inputs /= self._spread.astype(np.float32)
        return inputs

    def _jitter(self) -> NDArray[np.float64]:
        whole = np.isin(self.features, _MODULE_FEATURES)
        return whole * self._settings.module_jitter / self._spread

    def _batches(self, examples: int, steps: int, step: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self._seed, step])
        return rng.integers(examples, size=(steps, self._settings.batch_size))


def _entropy(logits: NDArray[np.float32]) -> float:
    margins = np.abs(logits)
    return float(np.mean(np.logaddexp(0, -margins) + margins * np.exp(-np.logaddexp(0, margins))))
