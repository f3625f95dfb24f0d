"""What a run writes of itself as it goes: its description, its commands, its pools' statistics."""

import contextlib
import dataclasses
import datetime
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import gin

from mlcompopt.base import secrets
from mlcompopt.base.files import PRIVATE, write_atomically, write_json
from mlcompopt.measure.report import Report
from mlcompopt.pool import ResourceProfiler, WorkerPool
from mlcompopt.run.folder import FORMAT_VERSION, RunFolder
from mlcompopt.run.reporting import Scalars, findings
from mlcompopt.run.reporting.record import PoolUsage

_STATS_SECONDS = 20

_log = logging.getLogger(__name__)


class Journal:
    """Use it in a `with` block, on a folder that is claimed."""

    def __init__(
        self, folder: RunFolder, compiler: str, arguments: Mapping[str, object] | None = None
    ) -> None:
        """`arguments` are those of the command, as far as they can be written as JSON."""
        self.folder = folder
        self.facts: dict[str, Any] = {}
        self.pools: dict[str, WorkerPool] = {}
        self.profiler: ResourceProfiler | None = None
        self.timeline: Callable[[], object] | None = None
        self._compiler, self._arguments = compiler, arguments or {}
        self._step, self._stats_due = 0, 0.0

    def __enter__(self) -> Self:
        self._note_command()
        self._stack = contextlib.ExitStack()
        self._scalars = self._stack.enter_context(Scalars(self.folder.root))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind is KeyboardInterrupt and self.facts:
                self.describe(stop_reason="interrupted")

    def describe(self, **facts: object) -> None:
        """Adds to what the run says of itself, and stores the settings in use."""
        self.facts |= facts
        own = {
            "version": FORMAT_VERSION,
            "compiler": self._compiler,
            "validated": "validation" in self.pools,
            "stop_reason": None,
        }
        write_json(self.folder.description, own | self.facts)
        write_atomically(self.folder.operative_config, gin.operative_config_str().encode())

    def log_round(self, step: int, numbers: Mapping[str, object]) -> None:
        self.folder.log_round(numbers)
        self._scalars.write("training", step, numbers)
        self.reach(step)

    def log_report(self, report: Report) -> None:
        """Any thread may call this. A rival gets curves of its own."""
        prefix = "validation" if report.is_snapshot else f"rivals/{report.role}"
        self._scalars.write(prefix, report.step, report.to_json())
        _log.info("%s", findings.progress_line(report))

    def reach(self, step: int) -> None:
        """Notes how far training is, and writes the statistics if they are due."""
        self._step = step
        if time.monotonic() > self._stats_due:
            self.write_stats()

    def write_stats(self) -> None:
        phases = self.profiler.report() if self.profiler else {}
        pools = {name: pool.stats() for name, pool in self.pools.items()}
        stats = {
            "version": FORMAT_VERSION,
            "phases": {name: dataclasses.asdict(usage) for name, usage in phases.items()},
            "pools": {name: dataclasses.asdict(each) for name, each in pools.items()},
        }
        write_json(self.folder.stats, stats)
        usage = {name: dataclasses.asdict(PoolUsage.of(each.total)) for name, each in pools.items()}
        self._scalars.write("pools", self._step, usage)
        if self.timeline:
            write_json(self.folder.timeline, self.timeline())
        self._stats_due = time.monotonic() + _STATS_SECONDS

    def _note_command(self) -> None:
        """A line for each time that the run is started or resumed."""
        line = {
            "version": FORMAT_VERSION,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "after_round": max((each.step for each, _ in self.folder.rounds()), default=None),
            "argv": secrets.redacted(map(str, sys.argv)),
            "directory": os.getcwd(),
            "compiler": self._compiler,
            "arguments": self._arguments,
            "gin": secrets.redacted([gin.config_str()])[0],
        }
        path = self.folder.commands
        earlier = path.read_bytes() if path.exists() else b""
        write_atomically(path, earlier + json.dumps(line, default=str).encode() + b"\n", PRIVATE)
