"""The register allocator's advisors as TensorFlow graphs, with LLVM's inputs and outputs.

They compute what `toolchains.llvm.allocator` does, for all columns at once.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mlcompopt.toolchains.llvm import allocator

_COLUMNS = 33
_WHOLE = ("mask", "is_hint", "is_local", "max_stage", "li_size", "stage")
_FAR = 1e30


def _spec(name: str, *shape: int) -> Any:
    return tf.TensorSpec(shape, tf.int64 if name in _WHOLE else tf.float32, name)


def eviction(weights: Sequence[float], dtype: Any) -> tuple[Any, list[Any]]:
    """The function and its inputs."""
    *factors, own_bias, hint_bias = weights
    names = ("mask", "use_def_density", "nr_broken_hints", "nr_urgent", "is_hint", "is_local")
    names += ("max_stage", *allocator.EVICTION_FEATURES)  # type: ignore[assignment]

    def action(*inputs: Any) -> dict[str, Any]:
        rows = [tf.cast(tf.reshape(each, [_COLUMNS]), dtype) for each in inputs]
        mask, density, broken, urgent, is_hint, is_local, stage, *features = rows
        worth = _log_weight(density) + tf.add_n([*map(tf.multiply, features, factors)])
        places, own = tf.constant([*range(_COLUMNS)], dtype), _COLUMNS - 1
        legal, breaks = (mask > 0) & (places < own), broken > 0

        def least(values: Any, among: Any) -> Any:
            return tf.reduce_min(tf.where(among, values, tf.constant(_FAR, dtype)))

        price = worth + (allocator.BROKEN_HINT + hint_bias) * tf.cast(breaks, dtype)
        cheap = legal & ((price < worth[own] + own_bias) | (mask[own] <= 0))
        seen = (places <= least(places, cheap)) | (is_local <= 0)
        hints = legal & seen & (is_hint > 0) & ~breaks & (stage < allocator.SPILL_STAGE)
        best = cheap & seen
        for cost in (urgent, broken, worth):
            best &= cost <= least(cost, best)
        hint, cheapest = least(places, hints), tf.minimum(least(places, best), own)
        index = tf.where(hint < own, hint, cheapest)
        return {"index_to_evict": tf.cast(tf.reshape(index, [1]), tf.int64)}

    return action, [_spec(name, 1, _COLUMNS) for name in names]


def priority(weights: Sequence[float], dtype: Any) -> tuple[Any, list[Any]]:
    by_length, by_weight, short, if_split, if_fixed, ripple, frequency = weights

    def action(*inputs: Any) -> dict[str, Any]:
        size, stage, weight = (tf.cast(each, dtype) for each in inputs)
        fixed = tf.cast(weight >= allocator.MOST_WEIGHT, dtype)
        rank = (
            (1 + by_length) * tf.math.log(tf.maximum(size, allocator.shortest(short)))
            + by_weight / 2 * _log_weight(weight) * (1 - fixed)
            + if_fixed * 2 * fixed
            + if_split * tf.cast(stage > allocator.SPLIT_STAGE, dtype)
            - allocator.SPLIT_DELAY * tf.cast(tf.equal(stage, allocator.SPLIT_STAGE), dtype)
            + ripple / 2 * tf.sin(size * (1 + frequency))
        )
        value = allocator.MIDDLE_PRIORITY + allocator.PRIORITY_STEP * rank
        value = tf.minimum(tf.maximum(value, 0), 2 * allocator.MIDDLE_PRIORITY)
        return {"priority": tf.cast(value, tf.float32)}

    return action, [_spec(name, 1) for name in ("li_size", "stage", "weight")]


def _log_weight(weight: Any) -> Any:
    most = tf.constant(allocator.MOST_WEIGHT, weight.dtype)
    return tf.math.log(tf.where(weight < most, tf.maximum(weight, allocator.LEAST_WEIGHT), most))
