"""The policy network in TensorFlow, and its gradient steps."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcompopt.optimizers.gradient.quiet import load_tensorflow
from mlcompopt.optimizers.gradient.replay import Arrays
from mlcompopt.toolchains.policy import Floats

tf = load_tensorflow()

_BETA1, _BETA2 = 0.9, 0.99
_ROWS_AT_ONCE = 4096


class Network:
    """ReLU layers that end in one logit, with Adam's state."""

    def __init__(self, sizes: Sequence[int], seed: int, dropout: float) -> None:
        self._dropout = dropout
        rng = np.random.default_rng(seed)
        self._weights = []
        for inputs, outputs in itertools.pairwise([*sizes, 1]):
            matrix = rng.normal(0, inputs**-0.5, (inputs, outputs))
            self._weights += [_variable(matrix), _variable(np.zeros(outputs))]
        self._means = [_variable(np.zeros(weight.shape)) for weight in self._weights]
        self._squares = [_variable(np.zeros(weight.shape)) for weight in self._weights]
        self._steps = _variable(0.0)
        self._anchors = [_variable(np.zeros(weight.shape)) for weight in self._weights]
        table, column, number = (tf.TensorSpec(s) for s in ([None, sizes[0]], [None], []))
        batches = tf.TensorSpec([None, None], tf.int32)
        self._fit = tf.function(
            self._descend,
            input_signature=[table, column, column, batches, number, number, column],
            autograph=False,
        )

    def logits(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        # A whole window at once would take several times its own memory for the hidden layers.
        parts = np.split(inputs, range(_ROWS_AT_ONCE, len(inputs), _ROWS_AT_ONCE))
        return np.concatenate([self._forward(tf.constant(part, tf.float32)) for part in parts])

    def fit(
        self,
        inputs: NDArray[Any],
        advantages: NDArray[Any],
        ceilings: NDArray[Any],
        batches: NDArray[Any],
        rate: float,
        decay: float,
        jitter: NDArray[Any],
    ) -> float:
        """Takes a step for each row of `batches`, and returns the mean loss.

        An advantage's sign says whether inlining was the better answer. That answer's log
        probability is raised, weighted by the advantage's size, until it reaches its ceiling.
        The rate falls to zero over the steps, so that the last batches don't jolt the result.
        """
        columns = [np.asarray(array, np.float32) for array in (inputs, advantages, ceilings)]
        return float(
            self._fit(*columns, batches.astype(np.int32), rate, decay, jitter.astype(np.float32))
        )

    def layers(self) -> list[tuple[Floats, Floats]]:
        values = [weight.numpy().astype(np.float64) for weight in self._weights]
        return list(zip(values[::2], values[1::2], strict=True))

    def start_from(self, layers: Sequence[tuple[Floats, Floats]]) -> None:
        """From then on the weights decay towards these, and not towards zero."""
        for variables in (self._weights, self._anchors):
            for variable, value in zip(variables, itertools.chain(*layers), strict=True):
                variable.assign(value.astype(np.float32))

    def state(self) -> Arrays:
        named = {str(number): each for number, each in enumerate(self._variables())}
        named |= {f"anchor{number}": each for number, each in enumerate(self._anchors)}
        return {name: np.asarray(each.numpy()) for name, each in named.items()}

    def restore(self, state: Arrays) -> None:
        for number, variable in enumerate(self._variables()):
            variable.assign(state[str(number)])
        for number, anchor in enumerate(self._anchors):  # The first checkpoints had none.
            anchor.assign(state.get(f"anchor{number}", np.zeros(anchor.shape, np.float32)))

    def _variables(self) -> list[Any]:
        return [*self._weights, *self._means, *self._squares, self._steps]

    def _forward(self, values: Any, draw: Any = None) -> Any:
        *hidden, last = zip(self._weights[::2], self._weights[1::2], strict=True)
        for depth, (matrix, biases) in enumerate(hidden, 1):
            values = tf.nn.relu(tf.nn.bias_add(values @ matrix, biases))
            if draw is not None and self._dropout:
                values = tf.nn.experimental.stateless_dropout(values, self._dropout, [draw, depth])
        return tf.squeeze(values @ last[0] + last[1], 1)

    def _descend(
        self,
        inputs: Any,
        advantages: Any,
        ceilings: Any,
        batches: Any,
        rate: Any,
        decay: Any,
        jitter: Any,
    ) -> Any:
        def step(number: Any, total: Any) -> tuple[Any, Any]:
            rows = batches[number]
            advantage = tf.gather(advantages, rows)
            # The noise is seeded by the count of steps, so a resumed run repeats it.
            draw = tf.cast(self._steps, tf.int32)
            batch = tf.gather(inputs, rows)
            batch += jitter * tf.random.stateless_normal(tf.shape(batch), [draw, 0])
            with tf.GradientTape() as tape:
                margin = self._forward(batch, draw) * tf.sign(advantage)
                gain = tf.minimum(-tf.nn.softplus(-margin), tf.gather(ceilings, rows))
                loss = -tf.reduce_mean(tf.abs(advantage) * gain)
            left = tf.cast((count - number) / count, tf.float32)
            self._apply(tape.gradient(loss, self._weights), rate * left, decay)
            return number + 1, total + loss

        count = tf.shape(batches)[0]
        _, total = tf.while_loop(lambda n, _: n < count, step, (0, 0.0), parallel_iterations=1)
        return total / tf.cast(count, tf.float32)

    def _apply(self, gradients: list[Any], rate: Any, decay: Any) -> None:
        steps = self._steps.assign_add(1.0)
        for weight, anchor, mean, square, gradient in zip(
            self._weights, self._anchors, self._means, self._squares, gradients, strict=True
        ):
            if weight.shape.rank == 2:
                weight.assign_sub((weight - anchor) * (rate * decay))
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=mean.handle,
                v=square.handle,
                beta1_power=_BETA1**steps,
                beta2_power=_BETA2**steps,
                lr=rate,
                beta1=_BETA1,
                beta2=_BETA2,
                epsilon=1e-7,
                grad=gradient,
            )


def _variable(value: Any) -> Any:
    return tf.Variable(np.asarray(value, np.float32))
