"""Policies that others have trained: a Python function, or a TFLite model.

They can be scored, but not trained further or exported. Workers run them, without TensorFlow.
"""

import json
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import cloudpickle
import msgspec
import numpy as np

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_bytes, read_json, write_atomically, write_json
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import FILE_NAME
from mlcompopt.toolchains.process import ToolError

MODEL_FILE, SPEC_FILE = "model.tflite", "output_spec.json"
DECISION = "inlining_decision"

_STEP_FILE, _STEP_VERSION = "round.json", 1
_FEED_PREFIX = "action_"
_UNFED = {
    "discount": np.float32,
    "reward": np.float32,
    "step_type": np.int32,
    "inlining_default": np.int64,
}
"""Inputs that models have for the sake of their training. LLVM leaves them at zero."""
_SPEC_ADVICE = f"Write it as LLVM reads it: a list whose first entry is for {DECISION}."

Function = Callable[[Mapping[str, float]], object]
"""From the features by name to whether to inline."""


@dataclass(frozen=True, eq=False)
class ForeignPolicy(Policy):
    """It lists no features and has no layers. Its logit is 1 or -1."""

    _TAG: ClassVar[str]
    content: bytes = b""
    output: str = ""
    """For a model, the name of the tensor that has the answer."""

    @property
    def has_network(self) -> bool:
        return True

    def to_bytes(self) -> bytes:
        """For digests and for workers. It is no stored format."""
        header = [self._TAG, self.step, self.vocabulary, self.output]
        return json.dumps(header).encode() + b"\n" + self.content


@dataclass(frozen=True, eq=False)
class FunctionPolicy(ForeignPolicy):
    """A function as it was when this was made. It can't be saved, since that would take pickle."""

    _TAG = "function"

    @classmethod
    def of(cls, function: Function, vocabulary: str = "") -> Self:
        try:
            content = cloudpickle.dumps(function)
        except Exception as error:
            raise UserError(
                f"The snapshot can't be pickled: {error}. Give a function that holds only plain "
                "data, such as a copy of your model's weights."
            ) from error
        return cls((), (), vocabulary=vocabulary, content=content)

    def function(self) -> Function:
        function: Function = pickle.loads(self.content)
        return function

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes], float]:
        names, layout = embeddings.layout_of(offsets, offsets)
        read = struct.Struct(layout).unpack_from
        try:
            function = self.function()
        except Exception as error:
            raise ToolError(
                f"A worker can't unpickle the snapshot: {error!r}. Install what it imports."
            ) from error

        def logit(raw: bytes) -> float:
            try:
                answer = function(dict(zip(names, read(raw), strict=True)))
                is_valid = answer in (False, True)
            except Exception as error:
                raise ToolError(f"The snapshot raised {error!r}") from error
            if not is_valid:
                raise ToolError(f"The snapshot answered {answer!r}. Return True or False.")
            return 1.0 if answer else -1.0

        return logit


class _TensorSpec(msgspec.Struct):
    name: str
    port: int


class _OutputSpec(msgspec.Struct):
    logging_name: str
    tensor_spec: _TensorSpec


class _StoredStep(msgspec.Struct):
    step: int


@dataclass(frozen=True, eq=False)
class LitePolicy(ForeignPolicy):
    """A TFLite model that keeps to the contract of LLVM's development mode."""

    _TAG = "tflite"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Takes the folder as it is. `check` holds it to the contract."""
        spec, vocabulary = folder / SPEC_FILE, folder / embeddings.FILE_NAME
        if not spec.exists():
            raise UserError(f"{folder} has no {SPEC_FILE}, which names the output. {_SPEC_ADVICE}")
        outputs = records.parse(list[_OutputSpec], read_json(spec), spec, _SPEC_ADVICE)
        if not outputs or outputs[0].logging_name != DECISION:
            raise UserError(f"{spec} doesn't start with {DECISION}. {_SPEC_ADVICE}")
        step = 0
        if (step_file := folder / _STEP_FILE).exists():
            step = records.load(_StoredStep, step_file, _STEP_VERSION, "Delete it.").step
        return cls(
            features=(),
            layers=(),
            step=step,
            vocabulary=embeddings.read_vocabulary(vocabulary) if vocabulary.exists() else "",
            content=read_bytes(folder / MODEL_FILE),
            output=f"{outputs[0].tensor_spec.name}:{outputs[0].tensor_spec.port}",
        )

    def check(self, scalars: Sequence[str], origin: object) -> None:
        """Raises a `UserError` that names the tensor, if LLVM couldn't run the model."""
        try:
            interpreter = self._interpreter()
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"{origin} is no TFLite model that LLVM can run: {str(error).strip()[:300]}\n"
                "Convert it again, with TFLite's builtin operators only."
            ) from error
        expected: dict[str, tuple[Any, int]] = dict.fromkeys(scalars, (np.int64, 1))
        expected |= {name: (dtype, 1) for name, dtype in _UNFED.items()}
        if length := embeddings.length_of(self.vocabulary):
            expected |= dict.fromkeys(embeddings.VECTORS, (np.float32, length))
        for tensor in interpreter.get_input_details():
            if (name := _feature_of(tensor)) not in expected:
                raise UserError(f"{origin}: {_unknown_input(tensor, expected)}")
            _check_type(tensor, *expected[name], origin)
        outputs = {tensor["name"]: tensor for tensor in interpreter.get_output_details()}
        if self.output not in outputs:
            raise UserError(
                f"{origin}: {SPEC_FILE} names the output {self.output}, and the model has only "
                f"{', '.join(outputs)}. Name the one that has {DECISION}."
            )
        _check_type(outputs[self.output], np.int64, 1, origin)

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes], float]:
        interpreter, feeds = self._interpreter(), []
        for tensor in interpreter.get_input_details():
            name, shape, dtype = _feature_of(tensor), tuple(tensor["shape"]), tensor["dtype"]
            if name in _UNFED:
                interpreter.set_tensor(tensor["index"], np.zeros(shape, dtype))
            elif (offset := offsets.get(name, offsets.get(f"{name}[0]"))) is not None:
                feeds.append((tensor["index"], shape, dtype, offset))
            else:
                raise ToolError(f"The model needs the feature {name}, which this compiler lacks.")
        outputs = {tensor["name"]: tensor["index"] for tensor in interpreter.get_output_details()}

        def logit(raw: bytes) -> float:
            for index, shape, dtype, offset in feeds:
                interpreter.set_tensor(index, np.ndarray(shape, dtype, raw, offset))
            try:
                interpreter.invoke()
            except RuntimeError as error:
                raise ToolError(f"The model failed: {error}") from error
            return 1.0 if interpreter.get_tensor(outputs[self.output]).item() else -1.0

        return logit

    def save(self, folder: Path) -> None:
        """`folder` must be new, since several files can't be replaced at once."""
        partial = folder.with_name(f".{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        write_atomically(partial / MODEL_FILE, self.content)
        write_output_spec(partial, DECISION, self.output, "int64_t")
        records.save(_StoredStep(self.step), partial / _STEP_FILE, _STEP_VERSION)
        if self.vocabulary:
            write_atomically(partial / embeddings.FILE_NAME, self.vocabulary.encode())
        partial.rename(folder)

    def _interpreter(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        interpreter = Interpreter(
            model_content=self.content,
            num_threads=1,
            # A delegate would announce itself on standard error, and gains nothing on one row.
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        interpreter.allocate_tensors()
        return interpreter


def write_output_spec(folder: Path, logging_name: str, tensor: str, kind: str) -> None:
    name, _, port = tensor.rpartition(":")
    spec = {"name": name, "port": int(port), "type": kind, "shape": [1]}
    write_json(folder / SPEC_FILE, [{"logging_name": logging_name, "tensor_spec": spec}])


def load_stored(folder: Path) -> Policy:
    """What `save` has written, for a policy of ours or a model."""
    is_model = (folder / MODEL_FILE).exists() and not (folder / FILE_NAME).exists()
    return LitePolicy.read(folder) if is_model else Policy.load(folder)


def load_for_worker(file: Path) -> Policy:
    """What `to_bytes` gave. It may hold a function, so the file must be the run's own."""
    with file.open("rb") as stream:
        if stream.peek(1)[:1] != b"[":
            return Policy.load(file)
        tag, step, vocabulary, output = json.loads(stream.readline())
        kind = FunctionPolicy if tag == FunctionPolicy._TAG else LitePolicy
        return kind((), (), step=step, vocabulary=vocabulary, content=stream.read(), output=output)


def _feature_of(tensor: Mapping[str, Any]) -> str:
    """Empty if the tensor's name is not of the form that LLVM looks for."""
    name: str = tensor["name"]
    is_fed = name.startswith(_FEED_PREFIX) and name.endswith(":0")
    return name.removeprefix(_FEED_PREFIX).removesuffix(":0") if is_fed else ""


def _unknown_input(tensor: Mapping[str, Any], known: Mapping[str, object]) -> str:
    import difflib

    name, start = _feature_of(tensor), f"its input {tensor['name']}"
    if not name:
        return f"{start} is not named as LLVM expects. Name each input {_FEED_PREFIX}FEATURE:0."
    if name in embeddings.VECTORS:
        return f"{start} needs a vocabulary. Put that beside the model, as {embeddings.FILE_NAME}."
    near = difflib.get_close_matches(name, known, 1)
    fix = f"Did you mean {near[0]}?" if near else "Use the compiler that the model was made for."
    return f"{start} is no feature of this compiler. {fix}"


def _check_type(tensor: Mapping[str, Any], dtype: Any, length: int, origin: object) -> None:
    if tensor["dtype"] != dtype or np.prod(tensor["shape"]) != length:
        raise UserError(
            f"{origin}: its tensor {tensor['name']} is {np.dtype(tensor['dtype'])} of shape "
            f"{tensor['shape'].tolist()}, and LLVM's is {np.dtype(dtype)} of shape [{length}]. "
            "Export the model with that type and shape."
        )
