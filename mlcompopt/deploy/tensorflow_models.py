"""A policy as the SavedModel that LLVM embeds, and as the TFLite model that it can interpret."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from mlcompopt.base.files import write_json
from mlcompopt.toolchains.policy import Policy

_SIGNATURE = "action"
_DECISION = "inlining_decision"


def write_saved_model(policy: Policy, folder: Path) -> None:
    """For LLVM's release mode. It computes in float64, as `Policy` does."""
    _save(policy, folder, tf.float64)


def write_tflite(policy: Policy, folder: Path) -> None:
    """For LLVM's development mode. It computes in float32, as TFLite's builtin operators do."""
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as saved:
        _save(policy, Path(saved), tf.float32)
        # The converter puts the signature's name before each input's, as LLVM expects.
        converter = tf.lite.TFLiteConverter.from_saved_model(saved, signature_keys=[_SIGNATURE])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        with contextlib.redirect_stdout(io.StringIO()):
            model = converter.convert()
    (folder / "model.tflite").write_bytes(model)
    name, _, port = _output_name(model).rpartition(":")
    spec = {"name": name, "port": int(port), "type": "int64_t", "shape": [1]}
    write_json(folder / "output_spec.json", [{"logging_name": _DECISION, "tensor_spec": spec}])


def _output_name(model: bytes) -> str:
    from tensorflow.lite.python.schema_py_generated import Model

    graph = Model.GetRootAs(model).Subgraphs(0)
    return str(graph.Tensors(graph.Outputs(0)).Name().decode())


def _save(policy: Policy, folder: Path, dtype: Any) -> None:
    def action(*features: Any) -> dict[str, Any]:
        values = _asinh(tf.cast(tf.stack(features, axis=1), dtype))
        for weights, biases in policy.layers:
            sums = tf.matmul(values, tf.constant(weights, dtype)) + tf.constant(biases, dtype)
            values = tf.nn.relu(sums)
        return {_DECISION: tf.cast(tf.reshape(sums, [1]) > 0, tf.int64)}

    inputs = [tf.TensorSpec([1], tf.int64, name) for name in policy.features]
    module = tf.Module()
    module.action = tf.function(action, input_signature=inputs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures={_SIGNATURE: module.action})


def _asinh(whole: Any) -> Any:
    """Arcsinh of whole numbers, from operators that every TFLite has."""
    size = tf.abs(whole)
    return whole / tf.maximum(size, 1) * tf.math.log(size + tf.sqrt(size * size + 1))
