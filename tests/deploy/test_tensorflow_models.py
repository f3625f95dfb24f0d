"""The TensorFlow exports, read the way that LLVM's release and development modes read them."""

import json
import platform
import re

import numpy as np
import pytest

from mlcompopt.deploy.exporting import export
from tests import support


@pytest.fixture(scope="module")
def rows(recorded):
    """Real features, and some at the ends of int64."""
    limits = np.iinfo(np.int64)
    ends = np.random.default_rng(0).choice([limits.min, -1, 0, limits.max], (20, len(recorded.T)))
    return np.concatenate([recorded, ends])


@pytest.mark.filterwarnings("ignore")
def test_saved_model(policy, wheel, rows, tmp_path):
    import tensorflow as tf
    from tensorflow.python.tools import saved_model_aot_compile, saved_model_utils

    folder = tmp_path / "model"
    export(policy, "saved_model", folder)
    loaded = tf.saved_model.load(str(folder), tags=["serve"])
    action = loaded.signatures["action"]
    specs = action.structured_input_signature[1]
    assert specs == {name: tf.TensorSpec([1], tf.int64, name) for name in policy.features}
    answers = []
    for row in rows:
        offered = dict(zip(wheel.features, row, strict=True))
        result = action(**{name: tf.constant([offered[name]], tf.int64) for name in specs})
        assert result["inlining_decision"].dtype == tf.int64
        answers += result["inlining_decision"].numpy().tolist()
    np.testing.assert_array_equal(answers, policy.logits(rows, wheel.features) > 0)

    # What `saved_model_cli aot_compile_cpu` does in LLVM's build.
    saved_model_aot_compile.aot_compile_cpu_meta_graph_def(
        checkpoint_path=str(folder / "variables" / "variables"),
        meta_graph_def=saved_model_utils.get_meta_graph_def(str(folder), "serve"),
        output_prefix=str(tmp_path / "aot" / "model"),
        signature_def_key="action",
        cpp_class="llvm::InlinerSizeModel",
        target_triple=f"{platform.machine()}-unknown-linux-gnu",
        target_cpu="",
    )
    names = set(re.findall(r'"((?:feed|fetch)_\w+)"', (tmp_path / "aot" / "model.h").read_text()))
    assert names == {"fetch_inlining_decision", *(f"feed_{name}" for name in policy.features)}


@pytest.mark.filterwarnings("ignore")
def test_tflite(policy, policy_path, wheel, rows, tmp_path):
    import tensorflow as tf

    folder = tmp_path / "a model é"
    arguments = [f"--policy_path={policy_path}", f"--output_dir={folder}"]
    done = support.mlcompopt("export", "--format=tflite", *arguments)
    assert "-ml-inliner-model-under-training=" in done.stdout
    model = (folder / "model.tflite").read_bytes()
    assert b"Flex" not in model  # LLVM has the builtin operators only.
    interpreter = tf.lite.Interpreter(model_content=model)
    interpreter.allocate_tensors()

    # LLVM refuses a model that has an input which it doesn't feed.
    inputs = {each["name"]: each for each in interpreter.get_input_details()}
    assert set(inputs) == {f"action_{name}:0" for name in policy.features}
    (output,) = interpreter.get_output_details()
    for tensor in (*inputs.values(), output):
        assert (tensor["dtype"], tensor["shape"].tolist()) == (np.int64, [1])
    (entry,) = json.loads((folder / "output_spec.json").read_text())
    spec = entry["tensor_spec"]
    assert (entry["logging_name"], spec["type"]) == ("inlining_decision", "int64_t")
    assert (f"{spec['name']}:{spec['port']}", spec["shape"]) == (output["name"], [1])

    answers = []
    for row in rows:
        for name, value in zip(wheel.features, row, strict=True):
            if tensor := inputs.get(f"action_{name}:0"):
                interpreter.set_tensor(tensor["index"], np.array([value]))
        interpreter.invoke()
        answers += interpreter.get_tensor(output["index"]).tolist()
    np.testing.assert_array_equal(answers, policy.logits(rows, wheel.features) > 0)
