"""A SavedModel that keeps to LLVM's contract, as a TFLite model that workers can run."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mlcompopt.base.errors import UserError
from mlcompopt.deploy.tensorflow_models import SIGNATURE, save_model, to_tflite
from mlcompopt.toolchains.foreign import DECISION, LitePolicy

_DOUBLE, _FLOAT = tf.float64.as_datatype_enum, tf.float32.as_datatype_enum


def converted(folder: Path) -> LitePolicy:
    """`LitePolicy.check` has yet to hold its inputs to the compiler's features."""
    from ai_edge_litert.interpreter import Interpreter

    try:
        loaded = tf.saved_model.load(str(folder), tags=["serve"])
    except Exception as error:  # TensorFlow has many ways to refuse a folder.
        raise UserError(
            f"{folder} is no SavedModel with the tag `serve`: {_gist(error)}. Save it again."
        ) from error
    if (action := loaded.signatures.get(SIGNATURE)) is None:
        raise UserError(
            f"{folder} has the signatures {[*loaded.signatures]}, and LLVM calls `{SIGNATURE}`. "
            "Save it with that one."
        )
    if DECISION not in action.structured_outputs:
        raise UserError(
            f"{folder} has the outputs {[*action.structured_outputs]}, and LLVM reads {DECISION}. "
            "Give the answer that name."
        )
    try:
        content = _convert(action, folder)
    except Exception as error:
        raise UserError(
            f"{folder} can't be converted to TFLite's builtin operators: {_gist(error)}. Leave "
            "out the operators that TFLite lacks."
        ) from error
    with contextlib.redirect_stderr(io.StringIO()):
        runner = Interpreter(model_content=content).get_signature_runner(SIGNATURE)
    return LitePolicy((), (), content=content, output=runner.get_output_details()[DECISION]["name"])


def _convert(action: Any, folder: Path) -> bytes:
    if not _has_doubles(action.graph.as_graph_def()):
        return to_tflite(folder)
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as single:
        save_model(functools.partial(_in_single_precision, action), Path(single), tf.float32)
        return to_tflite(Path(single))


def _has_doubles(graph: Any) -> bool:
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return any(value.type == _DOUBLE for node in nodes for value in node.attr.values())


def _in_single_precision(action: Any, _: Any) -> tuple[Any, list[Any]]:
    """TFLite computes nothing in float64, as our own SavedModels do."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(action)
    graph = frozen.graph.as_graph_def()
    for node in (each for each in graph.node if each.op != "Placeholder"):
        for value in node.attr.values():
            if value.type == _DOUBLE:
                value.type = _FLOAT
            elif value.tensor.dtype == _DOUBLE:
                array = tf.make_ndarray(value.tensor).astype(np.float32)
                value.tensor.CopyFrom(tf.make_tensor_proto(array))
    # Both lists are in the order in which `tf.nest` flattens them.
    inputs = tf.nest.flatten(action.structured_input_signature)
    answer = frozen.outputs[sorted(action.structured_outputs).index(DECISION)].name

    def single(*features: Any) -> dict[str, Any]:
        feeds = {own.name: given for own, given in zip(frozen.inputs, features, strict=True)}
        return {DECISION: tf.graph_util.import_graph_def(graph, feeds, [answer])[0]}

    return single, inputs


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
