"""A policy: a small network that runs in numpy, and the flags and answers that go with it."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_RECORD_BYTES, read_json, write_atomically
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy_file import (
    FILE_NAME,
    StoredLayer,
    StoredNetwork,
    file_in,
    format_policy,
    parse_policy,
)
from mlcompopt.toolchains.scripts import NetworkUse

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Policy:
    """Inlines where the network's output, the logit, is above zero.

    The input is `arcsinh` of each named feature. Each layer computes `x @ weights + biases`, and
    all but the last are followed by ReLU. Standardisation is folded into the first layer.
    A policy without features and layers has no network, and leaves inlining to clang.
    """

    features: tuple[str, ...]
    layers: tuple[tuple[Floats, Floats], ...]
    """The weights, shaped (inputs, outputs), and the biases. The last layer has one output."""
    compiler: str = ""
    """The version of the compiler that it was trained with."""
    step: int = 0
    skips_c: bool = False
    """Whether C sources are left to clang's own inliner."""
    config: Configuration = field(default_factory=Configuration)
    cautious: bool = False
    """For a network that is used on code it was never measured on. It inlines no large stack
    frame, and steps aside where the code's `Traits` depend on inlining."""
    vocabulary: str = ""
    """The IR2Vec vocabulary that clang is given, if the network reads embeddings."""
    restrained: bool = False
    """Makes up for two things that no feature tells. A public function keeps its body, so it is
    inlined only where that costs nothing. A recursive function takes in no callee's variables."""

    def __post_init__(self) -> None:
        if self.config.build:  # Callers may name the kind by its string.
            object.__setattr__(self, "config", self.config._replace(build=Kind(self.config.build)))

    @property
    def has_network(self) -> bool:
        """Whether it answers the inliner's questions."""
        return bool(self.layers)

    @property
    def use(self) -> NetworkUse:
        return NetworkUse(self.cautious, self.vocabulary, self.restrained)

    def columns(self, offered: Iterable[str]) -> list[int]:
        """Where each of this policy's features stands among those that a compiler offers."""
        places = {name: place for place, name in enumerate(offered)}
        if missing := embeddings.tensors_of(name for name in self.features if name not in places):
            raise UserError(
                f"The policy needs features that this compiler lacks: {', '.join(missing)}. "
                f"Use the compiler that it was trained with ({self.compiler or 'not recorded'}), "
                "or train a policy with this one."
            )
        return [places[name] for name in self.features]

    def require(self, scalars: Sequence[str]) -> None:
        """Raises a `UserError` if it reads a feature other than these and its own embeddings."""
        self.columns([*scalars, *embeddings.features_under(self.vocabulary)])

    def logits(self, observations: NDArray[Any], names: Sequence[str]) -> Floats:
        """The logit for each row of `observations`, whose columns are the features `names`."""
        values: Floats = np.arcsinh(observations[:, self.columns(names)])
        for weights, biases in self.layers[:-1]:
            values = np.maximum(values @ weights + biases, 0.0)
        weights, biases = self.layers[-1]
        return (values @ weights + biases)[:, 0]

    def bind(self, offsets: dict[str, int]) -> Callable[[bytes], float]:
        """Returns a quick function from a raw observation to its logit, for one thread.

        `offsets` gives the first byte of each feature in an observation.
        """
        places = list(offsets.values())
        starts = np.array([places[column] for column in self.columns(offsets)])
        is_float = np.array([*map(embeddings.is_element, self.features)])
        picks = np.append(
            starts[~is_float, None] + np.arange(8), starts[is_float, None] + np.arange(4)
        )
        wholes = int(np.sum(~is_float))

        # The compiler waits for each answer, and numpy's cost is per call. So each layer is one
        # product into a kept buffer, whose last element stays 1 to bring in the next biases.
        matrices = [np.vstack(layer) for layer in self.layers]
        matrices[0][:-1] = matrices[0][np.argsort(is_float, kind="stable")]  # As they are picked.
        buffers = [np.ones(len(matrix)) for matrix in matrices]
        hidden = [
            (source, matrix, target[:-1], np.zeros(len(target) - 1))
            for source, matrix, target in zip(buffers, matrices, buffers[1:], strict=False)
        ]
        inputs, last, last_weights = buffers[0][:-1], buffers[-1], matrices[-1][:, 0].copy()
        picked = np.empty(len(picks), np.uint8)
        integers, floats = (
            picked[: 8 * wholes].view(np.int64),
            picked[8 * wholes :].view(np.float32),
        )
        int64, integer_inputs, float_inputs = integers.dtype, inputs[:wholes], inputs[wholes:]
        # Usually an observation is just the policy's features, in order, and needs no picking.
        is_plain = not is_float.any() and np.array_equal(picks, np.arange(len(picks)))
        plain_length = len(picks) if is_plain else -1

        def logit(raw: bytes) -> float:
            if len(raw) == plain_length:
                np.arcsinh(np.frombuffer(raw, int64), inputs)
            else:
                np.frombuffer(raw, np.uint8).take(picks, None, picked, "clip")
                integer_inputs[:], float_inputs[:] = integers, floats
                np.arcsinh(inputs, inputs)
            for source, matrix, target, zeros in hidden:
                source.dot(matrix, target)
                np.maximum(target, zeros, out=target)
            return float(last.dot(last_weights))

        return logit

    def without_network(self) -> "Policy":
        """Its options alone, in the passes that lld runs by itself."""
        return Policy((), (), self.compiler, self.step, config=self.config._replace(pipeline=""))

    @property
    def is_hosted(self) -> bool:
        """Whether a build needs the launcher, to answer the compiler's questions."""
        return self.has_network or self.config.allocates

    def start(self) -> "Policy":
        """Its extra flags alone. The guards compare its build with this one's."""
        return Policy((), (), self.compiler, config=self.config.without_choices())

    def to_bytes(self) -> bytes:
        """The content of the policy's file."""
        layers = [StoredLayer(weights.tolist(), biases.tolist()) for weights, biases in self.layers]
        network = StoredNetwork(
            self.compiler, int(self.step), self.features, layers, bool(self.skips_c), self.cautious
        )
        network.vocabulary = embeddings.parsed(self.vocabulary)
        network.restrained = self.restrained
        return format_policy(network, self.config)

    def save(self, folder: Path) -> None:
        """Stores the policy in `folder`, which at no moment exists without a whole policy."""
        if folder.is_dir():
            write_atomically(folder / FILE_NAME, self.to_bytes())
            return
        partial = folder.with_name(f".{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        write_atomically(partial / FILE_NAME, self.to_bytes())
        partial.rename(folder)

    @classmethod
    def load(cls, path: str | os.PathLike[str], kind: Kind = Kind.NO_LTO, triple: str = "") -> Self:
        """Reads a policy from its folder or file. `builtin` is the one for `kind` and `triple`."""
        if builtin.is_named(path):
            path = builtin.file_of(*builtin.chosen(path, Kind(kind), triple))
        file = file_in(path)
        return cls.from_stored(read_json(file, MAX_RECORD_BYTES), file)

    @classmethod
    def from_stored(cls, stored: Any, file: Path) -> Self:
        """Checks and takes the parsed content of `file`."""
        network, config = parse_policy(stored, file)
        layers = tuple((np.array(each.weights), np.array(each.biases)) for each in network.layers)
        about = network.compiler, network.step, network.skips_c
        return cls(network.features, layers, *about, config, *network.use())


def builtin_with_network(kind: Kind, target: builtin.Target) -> Policy:
    """What training starts from and a model is exported from, where a network ships for it."""
    policy = Policy.load(builtin.file_of(kind, target))
    if not Kind(kind).has_lto or target not in builtin.HOSTED:
        return policy
    network = Policy.load(builtin.file_of(kind, "network"))
    return replace(network, config=policy.config._replace(pipeline=network.config.pipeline))


def empty_policy(compiler: str, kind: Kind, exempt_files: tuple[str, ...] = ()) -> Policy:
    """The policy that makes no choice, and so gives the user's own build."""
    return Policy((), (), compiler, config=Configuration(kind, exempt_files=exempt_files))
