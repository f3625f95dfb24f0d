"""IR2Vec: the two vectors of floats that clang 22 adds to the inliner's features.

A *vocabulary* gives a vector to each opcode, type and kind of operand. A function's *embedding* is
the sum of those over its instructions. Each element counts as a feature of its own, with a name
such as `callee_embedding[3]`. A vocabulary is passed around as its JSON text, or "" for none.
The launcher imports this, so it needs no numpy.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_RECORD_BYTES, read_json

VECTORS = ("callee_embedding", "caller_embedding")
FILE_NAME = "vocabulary.json"

_PATH_OPTION, _SWITCH_OPTION = "-ir2vec-vocab-path=", "-ml-inliner-ir2vec-vocab-file="
_ADVICE = "Give an IR2Vec vocabulary, with vectors of one length in Opcodes, Types and Arguments."
_Number = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Vector = Annotated[list[_Number], msgspec.Meta(min_length=1, max_length=1024)]
_Section = Annotated[dict[str, _Vector], msgspec.Meta(min_length=1)]


class StoredVocabulary(msgspec.Struct, rename="pascal"):
    """As LLVM reads it."""

    opcodes: _Section
    types: _Section
    arguments: _Section

    @property
    def lengths(self) -> set[int]:
        sections = self.opcodes, self.types, self.arguments
        return {len(vector) for section in sections for vector in section.values()}


def text_of(stored: StoredVocabulary | None) -> str:
    return json.dumps(msgspec.to_builtins(stored)) if stored else ""


def parsed(vocabulary: str) -> StoredVocabulary | None:
    return msgspec.json.decode(vocabulary, type=StoredVocabulary) if vocabulary else None


def read_vocabulary(path: Path) -> str:
    stored = records.parse(StoredVocabulary, read_json(path, MAX_RECORD_BYTES), path, _ADVICE)
    if len(stored.lengths) > 1:
        raise UserError(f"{path} has vectors of the lengths {sorted(stored.lengths)}. {_ADVICE}")
    return text_of(stored)


def vocabulary_named_in(arguments: Sequence[str]) -> str:
    """The vocabulary that a compiler's arguments give to the inliner, if they do."""
    options = ["-" + word.lstrip("-") for word in arguments]
    paths = [each.removeprefix(_PATH_OPTION) for each in options if each.startswith(_PATH_OPTION)]
    is_switched_on = any(each.startswith(_SWITCH_OPTION) for each in options)
    return read_vocabulary(Path(paths[-1])) if paths and is_switched_on else ""


def flags_for(path: str) -> list[str]:
    """LLVM reads the file that one option names, but only if the other is given too."""
    return ["-mllvm", _PATH_OPTION + path, "-mllvm", _SWITCH_OPTION + path]


@functools.lru_cache(4)
def length_of(vocabulary: str) -> int:
    """That of its vectors, or 0 if there is none."""
    stored = parsed(vocabulary)
    return max(stored.lengths) if stored else 0


def features_under(vocabulary: str) -> tuple[str, ...]:
    """The names of the features that the vocabulary adds."""
    length = length_of(vocabulary)
    return tuple(name for vector in VECTORS for name in elements_of(vector, length))


def elements_of(tensor: str, length: int) -> list[str]:
    return [f"{tensor}[{index}]" for index in range(length)]


def is_element(feature: str) -> bool:
    """Such a feature is a float32, and any other is an int64."""
    return feature.endswith("]")


def tensor_of(feature: str) -> str:
    return feature.partition("[")[0]


def tensors_of(features: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(map(tensor_of, features))]


def layout_of(features: Iterable[str], offsets: dict[str, int]) -> tuple[list[str], str]:
    """The features in the order of an observation, and the `struct` format that reads them."""
    ordered = sorted(features, key=offsets.__getitem__)
    fields, end = [], 0
    for name in ordered:
        code, size = ("f", 4) if is_element(name) else ("q", 8)
        fields.append(f"{offsets[name] - end}x{code}")
        end = offsets[name] + size
    return ordered, "=" + "".join(fields)
