"""A policy as the SavedModels that LLVM embeds, and as the TFLite models that it can interpret.

The inliner's is in the folder itself, and each of the register allocator's in one of its name.
"""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mlcompopt.deploy import allocator_models
from mlcompopt.toolchains.configuration import ANY_FUNCTION
from mlcompopt.toolchains.foreign import DECISION, MODEL_FILE, write_output_spec
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy import Policy

SIGNATURE = "action"
_Model = Callable[[Any], tuple[Any, list[Any]]]
"""From the type to compute in, to a function and its inputs."""


def write_saved_model(policy: Policy, folder: Path) -> None:
    """For LLVM's release mode. It computes in float64, as the launcher does."""
    for name, model in _models(policy):
        save_model(model, folder / name, tf.float64)
    _write_vocabulary(policy, folder)


def write_tflite(policy: Policy, folder: Path) -> None:
    """For LLVM's development mode. It computes in float32, as TFLite's builtin operators do."""
    for name, model in _models(policy):
        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as saved:
            ((output, tensor),) = save_model(model, Path(saved), tf.float32).items()
            content = to_tflite(Path(saved))
        (place := folder / name).mkdir(exist_ok=True)
        (place / MODEL_FILE).write_bytes(content)
        kind = "float" if tensor.dtype == tf.float32 else "int64_t"
        write_output_spec(place, output, _output_name(content), kind)
    _write_vocabulary(policy, folder)


def to_tflite(saved_model: Path) -> bytes:
    """The converter puts the signature's name before each input's, as LLVM expects."""
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(saved_model), signature_keys=[SIGNATURE]
    )
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    with contextlib.redirect_stdout(io.StringIO()):
        return bytes(converter.convert())


def _write_vocabulary(policy: Policy, folder: Path) -> None:
    if policy.vocabulary:
        (folder / embeddings.FILE_NAME).write_text(policy.vocabulary)


def _models(policy: Policy) -> Iterator[tuple[str, _Model]]:
    if policy.layers:
        yield "", functools.partial(_inliner, policy)
    if weights := policy.config.eviction.get(ANY_FUNCTION):
        yield "eviction", functools.partial(allocator_models.eviction, weights)
    if weights := policy.config.priority.get(ANY_FUNCTION):
        yield "priority", functools.partial(allocator_models.priority, weights)


def _output_name(model: bytes) -> str:
    from tensorflow.lite.python.schema_py_generated import Model

    graph = Model.GetRootAs(model).Subgraphs(0)
    return str(graph.Tensors(graph.Outputs(0)).Name().decode())


def save_model(model: _Model, folder: Path, dtype: Any) -> Any:
    """Returns its outputs, by name."""
    action, inputs = model(dtype)
    module = tf.Module()
    module.action = tf.function(action, input_signature=inputs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures={SIGNATURE: module.action})
    return module.action.get_concrete_function().structured_outputs


def _inliner(policy: Policy, dtype: Any) -> tuple[Any, list[Any]]:
    """An embedding is one input, as LLVM gives it."""
    tensors = embeddings.tensors_of(policy.features)
    length = embeddings.length_of(policy.vocabulary)
    specs, columns = [], []
    for name in tensors:
        is_vector = name in embeddings.VECTORS
        shape, kind = ([length], tf.float32) if is_vector else ([1], tf.int64)
        specs.append(tf.TensorSpec(shape, kind, name))
        columns += embeddings.elements_of(name, length) if is_vector else [name]
    (given, first_biases), *rest = policy.layers
    first_weights = np.zeros((len(columns), len(first_biases)))
    first_weights[policy.columns(columns)] = given

    def action(*features: Any) -> dict[str, Any]:
        values = _asinh(tf.concat([tf.cast(each, dtype) for each in features], 0))[None]
        for weights, biases in ((first_weights, first_biases), *rest):
            sums = tf.matmul(values, tf.constant(weights, dtype)) + tf.constant(biases, dtype)
            values = tf.nn.relu(sums)
        return {DECISION: tf.cast(tf.reshape(sums, [1]) > 0, tf.int64)}

    return action, specs


def _asinh(values: Any) -> Any:
    """From operators that every TFLite has."""
    size = tf.abs(values)
    return values / tf.maximum(size, 1e-20) * tf.math.log(size + tf.sqrt(size * size + 1))
