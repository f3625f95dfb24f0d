"""Turns values into parts for the wire and back. Errors name types and never format a value."""

import io
import mmap
import pickle
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from mlcompopt.pool.errors import SerializationError
from mlcompopt.pool.shared_file import SharedFile

Part = bytes | bytearray | memoryview | mmap.mmap

_OUT_OF_BAND_BYTES = 1 << 16

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""Types whose pickling can't fail and needs none of cloudpickle's slower machinery."""


class Pickled(NamedTuple):
    """The pickle, then its large buffers, which still share memory with the value."""

    parts: Sequence[Part]
    files: Sequence[str]
    seconds: float


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    latest: type | None = None
    files: tuple[str, ...] = ()

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, SharedFile):
            self.files += (value.origin,)
        self.latest = type(value)
        return super().reducer_override(value)


def dump(value: object, what: str) -> Pickled:
    """`what` says which value this is and where it was going."""
    started = time.perf_counter()
    buffers: list[Part] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < _OUT_OF_BAND_BYTES:
            return True
        buffers.append(view)
        return False

    stream = io.BytesIO()
    pickler = _Pickler(stream, protocol=5, buffer_callback=keep_in_band)
    try:
        pickler.dump(value)
    except Exception as error:
        culprit = type_name(pickler.latest or type(value))
        raise SerializationError(
            f"can't pickle {what}, at an object of type {culprit}: {describe(error)}"
        ) from error
    return Pickled([stream.getvalue(), *buffers], pickler.files, time.perf_counter() - started)


def dump_atoms(value: object) -> Pickled:
    """For a value made of ATOMS alone."""
    started = time.perf_counter()
    return Pickled([pickle.dumps(value, 5)], (), time.perf_counter() - started)


def load(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def size(parts: Sequence[Part]) -> int:
    return sum(map(len, parts))


def type_name(kind: type) -> str:
    module = kind.__module__
    return kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}"


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
