"""TensorBoard scalars, written without importing TensorFlow."""

import logging
import numbers
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from mlcompopt.run.folder import RunFolder

_log = logging.getLogger(__name__)


class Scalars:
    """Writes a new event file under `root_dir`. If that fails, it warns and the run goes on."""

    def __init__(self, root_dir: Path) -> None:
        self._folder = RunFolder(root_dir).tensorboard
        self._lock = threading.Lock()
        self._writer: Any = None

    def __enter__(self) -> Self:
        # The package's EventFileWriter imports TensorFlow, and hides write errors in a thread.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer = RecordWriter(path.open("xb", buffering=0))
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def write(self, prefix: str, step: int, values: Mapping[str, object]) -> None:
        """Writes each number as `prefix/key`. Those of a nested mapping get longer paths."""
        event = self._event(wall_time=time.time(), step=step)
        own = {key: value for key, value in values.items() if key not in ("step", "version")}
        for tag, value in _numbers(prefix, own):
            event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
        self._append(event)

    def _append(self, event: Any) -> None:
        with self._lock:
            if self._writer is None:
                return
            try:
                self._writer.write(event.SerializeToString())
            except OSError as error:
                _log.warning("TensorBoard gets no more of this run: %s", error)
                self._writer.close()
                self._writer = None


def _numbers(prefix: str, values: Mapping[str, object]) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(f"{prefix}/{key}", value)
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            yield f"{prefix}/{key}", float(value)
