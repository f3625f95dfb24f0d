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

import tensorflow as tf

from mlcompopt.base.files import write_json
from mlcompopt.deploy import allocator_models
from mlcompopt.toolchains.configuration import ANY_FUNCTION
from mlcompopt.toolchains.policy import Policy

_SIGNATURE = "action"
_Model = Callable[[Any], tuple[Any, list[Any]]]
"""From the type to compute in, to a function and its inputs."""


def write_saved_model(policy: Policy, folder: Path) -> None:
    """For LLVM's release mode. It computes in float64, as the launcher does."""
    for name, model in _models(policy):
        _save(model, folder / name, tf.float64)


def write_tflite(policy: Policy, folder: Path) -> None:
    """For LLVM's development mode. It computes in float32, as TFLite's builtin operators do."""
    for name, model in _models(policy):
        with tempfile.TemporaryDirectory(prefix="mlcompopt-") as saved:
            ((output, tensor),) = _save(model, Path(saved), tf.float32).items()
            # The converter puts the signature's name before each input's, as LLVM expects.
            converter = tf.lite.TFLiteConverter.from_saved_model(saved, signature_keys=[_SIGNATURE])
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
            with contextlib.redirect_stdout(io.StringIO()):
                content = converter.convert()
        (place := folder / name).mkdir(exist_ok=True)
        (place / "model.tflite").write_bytes(content)
        inner, _, port = _output_name(content).rpartition(":")
        kind = "float" if tensor.dtype == tf.float32 else "int64_t"
        spec = {"name": inner, "port": int(port), "type": kind, "shape": [1]}
        write_json(place / "output_spec.json", [{"logging_name": output, "tensor_spec": spec}])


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


def _save(model: _Model, folder: Path, dtype: Any) -> Any:
    """Returns its outputs, by name."""
    action, inputs = model(dtype)
    module = tf.Module()
    module.action = tf.function(action, input_signature=inputs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures={_SIGNATURE: module.action})
    return module.action.get_concrete_function().structured_outputs


def _inliner(policy: Policy, dtype: Any) -> tuple[Any, list[Any]]:
    def action(*features: Any) -> dict[str, Any]:
        values = _asinh(tf.cast(tf.stack(features, axis=1), dtype))
        for weights, biases in policy.layers:
            sums = tf.matmul(values, tf.constant(weights, dtype)) + tf.constant(biases, dtype)
            values = tf.nn.relu(sums)
        return {"inlining_decision": tf.cast(tf.reshape(sums, [1]) > 0, tf.int64)}

    return action, [tf.TensorSpec([1], tf.int64, name) for name in policy.features]


def _asinh(whole: Any) -> Any:
    """Arcsinh of whole numbers, from operators that every TFLite has."""
    size = tf.abs(whole)
    return whole / tf.maximum(size, 1) * tf.math.log(size + tf.sqrt(size * size + 1))
