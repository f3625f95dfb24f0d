"""Runs the user's check and their workload on builds of one program."""

import dataclasses
import time
from pathlib import Path

from mlcompopt.measure.speed import instructions_by_function
from mlcompopt.measure.store import digest
from mlcompopt.measure.trial import CHECK, WORKLOAD, Build, Measurement, Problem
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Builder
from mlcompopt.measure.worker.checking import Check
from mlcompopt.pool import Call, Worker
from mlcompopt.toolchains.elf import program_digest

SLOWEST = 10
"""How many times as long as on the user's own build a run may take, with a second to spare."""
_SLOWEST_WHEN_LATE = 2


class Checker:
    """The first build that it is given must be the user's own.

    Any other image that has failed the check is never run again: a pass would prove nothing.
    """

    def __init__(self, corpus: str, program: str) -> None:
        self._corpus, self._program = corpus, program
        self._usual_seconds: dict[str, float] = {}
        self._own = ""
        self._failed: set[str] = set()

    def check(self, check: Check, build: Build, result: Measurement) -> Plan[None]:
        assert build.image is not None
        image, key = build.image, _key(check, build.image.path.read_bytes())
        self._own = self._own or key

        def start(worker: Worker) -> Call[float]:
            return worker.submit(Builder.check, check, image, self._program, self._limit(check))

        failure = "this very binary has failed the check before"
        if key == self._own or not self._has_failed(check, key):
            (call,) = yield [Work(start, is_unpaused=True, lock=lock_of(check))]
            failure = str(call.exception() or "")
        if not failure and key != self._own and self._has_failed(check, key):
            failure = "this very binary has failed the check meanwhile"
        if failure:
            self._failed.add(key)
            note_failure(check, image.path.read_bytes())
            result.failures.append(Problem(self._corpus, CHECK, failure[:400]))
        else:
            result.check_seconds = float(call.timing.running_seconds)
            self._usual_seconds.setdefault(check.role, result.check_seconds)

    def count(self, workload: Check, build: Build, result: Measurement) -> Plan[None]:
        assert build.image is not None
        limit = self._limit(dataclasses.replace(workload, cutoff=float("inf")))
        start = task(Builder.count, workload, build.image, self._program, limit)
        (call,) = yield [Work(start, is_unpaused=True)]
        result.cpu_seconds += call.timing.cpu_seconds
        if error := call.exception():
            result.failures.append(Problem.of(self._corpus, WORKLOAD, error))
            result.build = None
        else:
            build.instructions[workload] = instructions_by_function(call.result(), build)
            self._usual_seconds.setdefault(workload.role, call.timing.running_seconds)

    def _has_failed(self, check: Check, key: str) -> bool:
        return key in self._failed or (bool(check.record) and Path(check.record, key).exists())

    def _limit(self, check: Check) -> float | None:
        """The seconds that a run may take, if it starts now."""
        if (usual := self._usual_seconds.get(check.role)) is None:
            return None
        least, most = (factor * (usual + 1) for factor in (_SLOWEST_WHEN_LATE, SLOWEST))
        return min(max(check.cutoff - time.monotonic(), least), most)


def lock_of(check: Check) -> str:
    return digest(check.argv, check.directory)


def note_failure(check: Check, image: bytes) -> None:
    if check.record:
        Path(check.record).mkdir(parents=True, exist_ok=True)
        Path(check.record, _key(check, image)).touch()


def _key(check: Check, image: bytes) -> str:
    """A replay and the real build may differ in their symbols and debug information."""
    return digest(check.argv, program_digest(image) if image.startswith(b"\x7fELF") else image)
