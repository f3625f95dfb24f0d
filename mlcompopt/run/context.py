"""What surrounds the loop: the workers, validation, progress and the run's records."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import gin

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically, write_json
from mlcompopt.corpus import Corpus
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.explanation import explain
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.report import Report
from mlcompopt.measure.scoring import Fitted
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.work import Executor, OutOfTimeError
from mlcompopt.optimizers.protocol import Batch, Budget, Round
from mlcompopt.pool import CpuPlan, PoolError, ResourceProfiler, WorkerPool
from mlcompopt.run.evaluation import evaluate
from mlcompopt.run.folder import FORMAT_VERSION, RunFolder
from mlcompopt.run.history import set_aside_best
from mlcompopt.run.lending import Scheduler
from mlcompopt.run.reporting import Progress, Scalars, findings, write_report
from mlcompopt.run.validation import ValidationRunner
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain

PoolMaker = Callable[[int | None, WorkerPool | None], WorkerPool]
"""Starts so many `Builder` workers, or the usual number, on the CPUs of another pool if given."""

_STATS_SECONDS = 20

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class RunContext:
    """Use it in a `with` block, on a folder that is claimed."""

    folder: RunFolder
    make_pool: PoolMaker
    toolchain: Toolchain
    cpus: CpuPlan | None
    corpora: Sequence[Corpus]
    """All that the run trains or validates on."""
    budget: Budget

    def __enter__(self) -> Self:
        self._facts: dict[str, Any] = {}
        self._stats_due, self._published = 0.0, False
        self._validation: ValidationRunner | None = None
        self._scored: Sequence[Corpus] = ()
        self._stand_in: Policy | None = None
        with contextlib.ExitStack() as stack:
            self.profiler = stack.enter_context(ResourceProfiler())
            self._phase, self._in_phase = "", stack.enter_context(contextlib.ExitStack())
            self.pool = stack.enter_context(self.make_pool(None, None))
            self._scheduler = Scheduler(self.pool, self.cpus)
            executor, scratch = Executor(self._scheduler.run), self.folder.scratch
            self.evaluators = Evaluators(self.corpora, self.toolchain, scratch, executor)
            self._scalars = stack.enter_context(Scalars(self.folder.root))
            self.progress = stack.enter_context(Progress())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind is KeyboardInterrupt and self._facts:
                self.describe(stop_reason="interrupted")

    def validate(
        self,
        corpora: Sequence[Corpus],
        objective: Objective,
        trained_on: Sequence[Corpus] = (),
        fitted: bool = False,
        baselines: Sequence[Measurement] = (),
    ) -> None:
        """Starts validation. `fitted` says that the policies are made on these very programs.

        If the caller has had their `baselines` measured and checked, it also brings its own starts,
        and no stored policy competes.
        """
        known = itertools.zip_longest(corpora, baselines)
        runner = ValidationRunner(
            self._scheduler,
            lambda count: self.make_pool(count, self.pool),
            self.toolchain,
            corpora,
            trained_on,
            self.folder.root,
            fitted=[Fitted(self.evaluators[each.path], own) for each, own in known if fitted],
            objective=objective,
        )
        self._validation, self._scored = self._stack.enter_context(runner), corpora
        self._stand_in = self.toolchain.empty_policy(corpora[0].kind) if fitted else None

    @property
    def is_out_of_patience(self) -> bool:
        return self._validation is not None and self._validation.should_stop

    def measure(self, trials: Sequence[Trial]) -> list[Measurement]:
        """Measures them ahead of validation, which pauses wherever it is in the way."""
        return self.evaluators.measure(trials)

    def measure_batch(self, batch: Batch) -> list[Measurement] | None:
        """The same for an optimizer's batch. None if its deadline comes first."""
        executor = self.evaluators.executor

        def advance(done: int, total: int) -> None:
            if batch.meanwhile:
                batch.meanwhile()
            if tick:
                tick(done, total)

        bar = Progress.counter(batch.label) if batch.label else contextlib.nullcontext()
        self._enter_phase(batch.phase)
        with bar as tick:
            executor.expect(0)
            executor.progress = advance
            try:
                return self.evaluators.measure(batch.trials, batch.deadline)
            except OutOfTimeError:
                return None
            finally:
                executor.progress = None

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Keeps validation off the CPU on which the optimizer updates its network."""
        self._enter_phase("")
        with self.profiler.phase("update"), self._scheduler.trainer_busy():
            yield

    def _enter_phase(self, name: str) -> None:
        """A phase lasts until another begins or the round ends, over any number of batches."""
        if name != self._phase:
            self._in_phase.close()
            self._phase = name
            if name:
                self._in_phase.enter_context(self.profiler.phase(name))

    def describe(self, **facts: object) -> None:
        """Adds to what the run says of itself, and stores the settings in use."""
        self._facts |= facts
        own = {
            "version": FORMAT_VERSION,
            "compiler": self.toolchain.version,
            "validated": self._validation is not None,
            "stop_reason": None,
        }
        write_json(self.folder.description, own | self._facts)
        write_atomically(self.folder.operative_config, gin.operative_config_str().encode())

    def log_round(self, ended: Round) -> None:
        self._enter_phase("")
        line = {"step": ended.step, "compiles": ended.compiles}
        numbers = {**line, "elapsed_seconds": self.budget.elapsed_seconds, **ended.metrics}
        self.folder.log_round(numbers)
        self._scalars.write("training", ended.step, numbers)
        if time.monotonic() > self._stats_due:
            self._write_stats()

    def publish(self, policy: Policy) -> None:
        """Stores the latest snapshot and submits it for validation. With none, it is the best."""
        validation = self._validation
        policy.save(self.folder.latest_policy)
        self.folder.test.unlink(missing_ok=True)  # The best policy may now change.
        if not (validation or self._published) and (kept := set_aside_best(self.folder)):
            _log.warning(
                "Without validation, the best policy is now the latest. The one that validation "
                "chose is kept in %s, and competes again once the run has validation.",
                kept,
            )
        # Until validation has chosen, the first stands in as the best, or the baseline if fitted.
        if not (validation and self.folder.best_policy.exists()):
            (self._stand_in or policy).save(self.folder.best_policy)
        if validation:
            if not self._published:
                validation.set_threshold(self._facts.get("threshold"))
            validation.submit(policy)
        self._published = True

    def poll(self) -> list[Report]:
        """Logs and returns the reports that have arrived since the last call."""
        reports = self._validation.poll() if self._validation else []
        for report in reports:
            self._scalars.write("validation", report.step, report.to_json())
            _log.info("%s", findings.progress_line(report))
        return reports

    def await_validation(self) -> list[Report]:
        """Gives validation all CPUs until the last snapshot has its report, and then polls."""
        self._enter_phase("")
        if self._validation:
            with self.profiler.phase("last_validation"), Progress.counter("Validating") as tick:
                try:
                    self._validation.finish(tick)
                except (UserError, PoolError) as error:
                    raise UserError(
                        f"The last snapshot could not be validated: {error}\n"
                        "The run is saved, and the same command finishes it."
                    ) from error
        return self.poll()

    def finish(
        self, test_corpora: Sequence[Corpus] = (), objective: Objective | None = None
    ) -> None:
        """Tests and explains the best policy, and writes the report."""
        best = Policy.load(self.folder.best_policy)
        if test_corpora:
            with self.profiler.phase("test"), Progress.counter("Testing") as tick:
                report = evaluate(
                    self.pool,
                    self.toolchain,
                    test_corpora,
                    best,
                    threshold=self._facts.get("threshold"),
                    training_corpora=self.corpora,
                    progress=tick,
                    objective=objective,
                )
            write_json(self.folder.test, report.to_json())
        if learnt := explain(best, self._scored or self.corpora, self.measure):
            self.describe(explanation=dataclasses.asdict(learnt))
        self._write_stats()
        write_report(self.folder.root)

    def _write_stats(self) -> None:
        pools = {"training": self.pool}
        if self._validation:
            pools["validation"] = self._validation.pool
        phases = self.profiler.report()
        stats = {
            "version": FORMAT_VERSION,
            "phases": {name: dataclasses.asdict(usage) for name, usage in phases.items()},
            "pools": {name: dataclasses.asdict(pool.stats()) for name, pool in pools.items()},
        }
        write_json(self.folder.stats, stats)
        write_json(self.folder.timeline, self._scheduler.timeline())
        self._stats_due = time.monotonic() + _STATS_SECONDS
