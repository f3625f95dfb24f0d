"""From whatever a user gives to be scored, to a policy that workers can run."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.api.resources import Place, as_path, load_policy, model_in
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.suitability import vocabulary_of
from mlcompopt.toolchains.foreign import MODEL_FILE, Function, FunctionPolicy, LitePolicy
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

Snapshot = Place | Policy | Function
"""A policy's path, the folder of a TFLite model or a SavedModel, or a function."""


def policy_for(
    snapshot: Snapshot, corpora: Sequence[Corpus], toolchain: Toolchain, vocabulary: str = ""
) -> Policy:
    """`vocabulary` is for a function, or a model that has none beside it."""
    if isinstance(snapshot, Policy):
        return snapshot
    is_path = isinstance(snapshot, str | os.PathLike)
    if not (is_path or callable(snapshot)):
        raise UserError(
            f"A snapshot is a path or a function, and this is of type {type(snapshot).__name__}. "
            "Give a function that takes the features by name, and returns whether to inline."
        )
    folder = None if callable(snapshot) else model_in(as_path(snapshot))
    if not (callable(snapshot) or folder):
        return load_policy(snapshot, corpora)
    if not toolchain.features:
        raise UserError(
            "A model or a function answers clang's inliner, and this code is built with GCC. "
            "Give a corpus of clang's."
        )
    vocabulary = vocabulary or vocabulary_of(corpora)
    if callable(snapshot):
        return FunctionPolicy.of(snapshot, vocabulary)
    assert folder is not None
    model = _model(folder)
    if (own := folder / embeddings.FILE_NAME).exists():
        vocabulary = embeddings.read_vocabulary(own)
    model = dataclasses.replace(model, vocabulary=vocabulary)
    model.check(toolchain.features, folder)
    return model


def _model(folder: Path) -> LitePolicy:
    if (folder / MODEL_FILE).exists():
        return LitePolicy.read(folder)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from mlcompopt.deploy.saved_models import converted

    return converted(folder)
