"""What surrounds any search for a policy: workers, validation, progress and the run's records.

with RunFolder(root).claim() as folder, RunFrame(folder, ...) as frame:
    while there is time:
        frame.run(tasks), frame.log_round(...), frame.publish(policy), frame.poll()
    frame.finish(stop_reason)
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Self, TypeVar

import gin

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically, write_json
from mlcompopt.corpus import Corpus
from mlcompopt.measure.explanation import explain
from mlcompopt.measure.program_scoring import ProgramScorer
from mlcompopt.measure.programs import ProgramBuilder, Settle
from mlcompopt.measure.report import Report
from mlcompopt.measure.scoring import evaluate
from mlcompopt.pool import Call, CpuPlan, PoolError, ResourceProfiler, WorkerPool
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.history import set_aside_best
from mlcompopt.run.lending import Scheduler, Task
from mlcompopt.run.reporting import Progress, Scalars, findings, write_report
from mlcompopt.run.validation import ValidationRunner
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy

T = TypeVar("T")
PoolMaker = Callable[[int | None, WorkerPool | None], WorkerPool]
"""Starts so many `Compiler` workers, or the usual number, on the CPUs of another pool if given."""

FORMAT_VERSION = 1
_STATS_SECONDS = 20

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class RunFrame:
    """Use it in a `with` block, on a folder that is claimed."""

    folder: RunFolder
    make_pool: PoolMaker
    toolchain: Clang
    cpus: CpuPlan | None
    validation_corpora: Sequence[Corpus]
    training_corpora: Sequence[Corpus] = ()
    """What must be kept out of the scores."""
    origin: float = dataclasses.field(default_factory=time.monotonic)
    """The `time.monotonic()` at which the run would have begun, had it never been stopped."""
    scoring: Callable[[ProgramBuilder, Settle], ProgramScorer] | None = None
    """If given, `validation_corpora` are the programs that the policies are made on."""

    def __enter__(self) -> Self:
        self._facts: dict[str, object] = {}
        self._stats_due, self._published = 0.0, False
        with contextlib.ExitStack() as stack:
            self.profiler = stack.enter_context(ResourceProfiler())
            self.pool = stack.enter_context(self.make_pool(None, None))
            self.scheduler = Scheduler(self.pool, self.cpus)
            self.programs = [
                self.scoring(ProgramBuilder(corpus, self.toolchain, self.folder.scratch), self.run)
                for corpus in self.validation_corpora
                if self.scoring
            ]
            self.validation: ValidationRunner | None = None
            if self.validation_corpora:
                self.validation = stack.enter_context(
                    ValidationRunner(
                        self.scheduler,
                        lambda count: self.make_pool(count, self.pool),
                        self.toolchain,
                        self.validation_corpora,
                        self.training_corpora,
                        self.folder.root,
                        fitted=self.programs,
                    )
                )
            self.folder.test.unlink(missing_ok=True)  # The best policy may now change.
            self._scalars = stack.enter_context(Scalars(self.folder.root))
            self.progress = stack.enter_context(Progress())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind is KeyboardInterrupt and self._facts:
                self.describe(stop_reason="interrupted")

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.origin

    def run(self, tasks: Sequence[Task[T]]) -> Generator[tuple[int, Call[T]], None, None]:
        """Runs tasks ahead of validation. A call fails only by its module's or policy's fault."""
        return faults.settle(self.scheduler.run, tasks)

    def describe(self, **facts: object) -> None:
        """Adds to what the run says of itself, and stores the settings in use."""
        self._facts |= facts
        own = {
            "version": FORMAT_VERSION,
            "compiler": self.toolchain.version,
            "validated": self.validation is not None,
            "stop_reason": None,
        }
        write_json(self.folder.description, own | self._facts)
        write_atomically(self.folder.operative_config, gin.operative_config_str().encode())

    def log_round(self, step: int, compiles: int, metrics: Mapping[str, object]) -> None:
        line = {"step": step, "compiles": compiles, "elapsed_seconds": self.elapsed_seconds}
        self.folder.log_round({"version": FORMAT_VERSION, **line, **metrics})
        self._scalars.write("training", step, {**line, **metrics})
        if time.monotonic() > self._stats_due:
            self._write_stats()

    def publish(self, policy: Policy) -> None:
        """Stores the latest snapshot and offers it to validation. Without that, it is the best."""
        policy.save(self.folder.latest_policy)
        if not (self.validation or self._published) and (kept := set_aside_best(self.folder)):
            _log.warning(
                "Without validation, the best policy is now the latest. The one that validation "
                "chose is kept in %s, and competes again once the run has validation.",
                kept,
            )
        self._published = True
        # Until validation has chosen, the first stands in as the best, or plain clang if fitted.
        if not (self.validation and self.folder.best_policy.exists()):
            (self.programs[0].builder.plain if self.programs else policy).save(
                self.folder.best_policy
            )
        if self.validation:
            self.validation.submit(policy)

    def poll(self) -> list[Report]:
        """Logs and returns the reports that have arrived since the last call."""
        reports = self.validation.poll() if self.validation else []
        for report in reports:
            self._scalars.write("validation", report.step, report.to_json())
            _log.info("%s", findings.progress_line(report))
        return reports

    def await_validation(self) -> list[Report]:
        """Gives validation all CPUs until the last snapshot has its report, and then polls."""
        if self.validation:
            with self.profiler.phase("last_validation"), Progress.counter("Validating") as tick:
                try:
                    self.validation.finish(tick)
                except (UserError, PoolError) as error:
                    raise UserError(
                        f"The last snapshot could not be validated: {error}\n"
                        "The run is saved, and the same command finishes it."
                    ) from error
        return self.poll()

    def finish(
        self, stop_reason: str, test_corpora: Sequence[Corpus] = (), threshold: int | None = None
    ) -> None:
        """Validates the last snapshot, tests the best beside `threshold`, and writes the report."""
        self.describe(stop_reason=stop_reason)
        self.await_validation()
        if test_corpora:
            with self.profiler.phase("test"), Progress.counter("Testing") as tick:
                report = evaluate(
                    self.pool,
                    self.toolchain,
                    test_corpora,
                    Policy.load(self.folder.best_policy),
                    threshold=threshold,
                    training_corpora=[*self.training_corpora, *self.validation_corpora],
                    progress=tick,
                )
            write_json(self.folder.test, report.to_json())
        best = Policy.load(self.folder.best_policy)
        if learnt := explain(best, self.validation_corpora or self.training_corpora, self.run):
            self.describe(explanation=dataclasses.asdict(learnt))
        self._write_stats()
        write_report(self.folder.root)

    def _write_stats(self) -> None:
        pools = {"training": self.pool}
        if self.validation:
            pools["validation"] = self.validation.pool
        phases = self.profiler.report()
        stats = {
            "version": FORMAT_VERSION,
            "phases": {name: dataclasses.asdict(usage) for name, usage in phases.items()},
            "pools": {name: dataclasses.asdict(pool.stats()) for name, pool in pools.items()},
        }
        write_json(self.folder.stats, stats)
        write_json(self.folder.timeline, self.scheduler.timeline())
        self._stats_due = time.monotonic() + _STATS_SECONDS
