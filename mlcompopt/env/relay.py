"""A compile whose questions are answered by another process, one at a time.

    clang ── channel ──▶ worker ── FIFO ──▶ the environment

Clang spins for ever once its host has gone. Under a pool's worker it is killed instead, however
the learner's process ends.
"""

import contextlib
import os
import select
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.replay import Job
from mlcompopt.measure.worker.building import run_job
from mlcompopt.pool import WorkerPool
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.channel import Header
from mlcompopt.toolchains.llvm.embeddings import is_element
from mlcompopt.toolchains.llvm.inliner import Decide, obeying
from mlcompopt.toolchains.scripts import NetworkUse

Row = NDArray[np.float32]


class Relayer(Protocol):
    def relay(self, job: Job, vocabulary: str, features: tuple[str, ...], folder: Path) -> int:
        """Sends these features of each question, and returns the object's size."""
        ...

    def compile(self, job: Job) -> int:
        """The object's size without a policy."""
        ...


class RelayWorker:
    def relay(self, job: Job, vocabulary: str, features: tuple[str, ...], folder: Path) -> int:
        with (
            open(folder / "questions", "wb") as questions,
            open(folder / "answers", "rb", buffering=0) as answers,
        ):

            def decider(header: Header) -> Decide:
                is_float = np.array([*map(is_element, features)])
                starts = np.array([header.offsets[name] for name in features])
                integers, floats = starts[~is_float] // 8, starts[is_float] // 4
                row = np.empty(len(features), np.float32)

                def ask(raw: bytes) -> float:
                    row[~is_float] = np.frombuffer(raw, np.int64)[integers]
                    if len(floats):
                        row[is_float] = np.frombuffer(raw, np.float32)[floats]
                    questions.write(row.data)
                    questions.flush()
                    return 1.0 if answers.read(1) == b"\1" else -1.0

                logit = obeying(ask, header)
                return lambda raw: logit(raw) > 0

            made, _ = run_job(job, decider, NetworkUse(vocabulary=vocabulary))
        return object_size(*made.outputs.values())

    def compile(self, job: Job) -> int:
        return object_size(*run_job(job, None)[0].outputs.values())


class RelayedCompile:
    """The environment's end. Close it, whether or not the compile is over."""

    def __init__(
        self, pool: WorkerPool[Relayer], job: Job, vocabulary: str, features: tuple[str, ...]
    ) -> None:
        self._row_bytes = 4 * len(features)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch_folder())
            self._questions = _open_fifo(folder / "questions", stack)
            self._answers = _open_fifo(folder / "answers", stack)
            self._ended, ending = os.pipe()
            stack.callback(os.close, self._ended)
            self._call = pool.submit(Relayer.relay, job, vocabulary, features, folder)
            self._call.add_done_callback(lambda _: _announce_end(ending))
            stack.callback(self._call.cancel)
            self._stack = stack.pop_all()
        self._poller = select.poll()
        self._poller.register(self._questions, select.POLLIN)
        self._poller.register(self._ended, select.POLLIN)

    def question(self, timeout: float) -> Row | None:
        """The next one, or None once the compile is over. Raises `TimeoutError` if it hangs."""
        content = bytearray()
        while len(content) < self._row_bytes:
            ready = dict(self._poller.poll(1000 * timeout))
            if not ready:
                raise TimeoutError(f"clang was silent for {timeout:g} s")
            if self._questions not in ready:
                return None
            content += os.read(self._questions, self._row_bytes - len(content))
        return np.frombuffer(content, np.float32)

    def answer(self, inline: bool) -> None:
        os.write(self._answers, b"\1" if inline else b"\0")

    def size(self) -> int:
        """That of the object, once the compile is over. Raises whatever made it fail."""
        return self._call.result()

    def close(self) -> None:
        self._stack.close()


def _announce_end(pipe: int) -> None:
    """Closing it wouldn't do, since a fork of the learner may hold it too."""
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"\0")
    os.close(pipe)


def _open_fifo(path: Path, stack: contextlib.ExitStack) -> int:
    os.mkfifo(path, 0o600)
    # Opened for both reading and writing, a FIFO waits for no peer and never reads as ended.
    descriptor = os.open(path, os.O_RDWR)
    stack.callback(os.close, descriptor)
    return descriptor
