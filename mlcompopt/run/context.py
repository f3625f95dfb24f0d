"""What surrounds the loop: the workers, validation, progress and the run's records."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus import Corpus
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.explanation import explain
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.report import Report
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.work import Executor, OutOfTimeError
from mlcompopt.optimizers.protocol import Batch, Budget, Round
from mlcompopt.pool import CpuPlan, PoolError, ResourceProfiler, WorkerPool
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.journal import Journal
from mlcompopt.run.reporting import Progress, write_report
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.validation.evaluation import evaluate
from mlcompopt.validation.history import set_aside_best
from mlcompopt.validation.lending import Scheduler

PoolMaker = Callable[[int | None, WorkerPool | None], WorkerPool]
"""Starts so many `Builder` workers, or the usual number, on the CPUs of another pool if given."""

_log = logging.getLogger(__name__)


class Validator(Protocol):
    """What the loop asks of `api.Validation`."""

    @property
    def should_stop(self) -> bool: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def submit(self, snapshot: Policy, step: int) -> None: ...

    def reports(self) -> list[Report]: ...

    def finish(self) -> Report: ...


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
    arguments: Mapping[str, object] | None = None
    """The command's, for the record."""

    def __enter__(self) -> Self:
        self._published = False
        self._validation: Validator | None = None
        self._scored: Sequence[Corpus] = ()
        self._stand_in: Policy | None = None
        with contextlib.ExitStack() as stack:
            self.profiler = stack.enter_context(ResourceProfiler())
            self._phase, self._in_phase = "", stack.enter_context(contextlib.ExitStack())
            self.pool = stack.enter_context(self.make_pool(None, None))
            self.scheduler = Scheduler(self.pool, self.cpus)
            executor, scratch = Executor(self.scheduler.run), self.folder.scratch
            self.evaluators = Evaluators(self.corpora, self.toolchain, scratch, executor)
            journal = Journal(self.folder, self.toolchain.version, self.arguments)
            journal.pools["training"], journal.profiler = self.pool, self.profiler
            journal.timeline = self.scheduler.timeline
            self.journal = stack.enter_context(journal)
            self.progress = stack.enter_context(Progress())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *raised: object) -> None:
        self._stack.__exit__(*raised)  # type: ignore[arg-type]

    def attach(
        self, validation: AbstractContextManager[Validator], scored: Sequence[Corpus], fitted: bool
    ) -> None:
        """Starts validation. `fitted` says that the policies are made on these very programs."""
        self._validation, self._scored = self._stack.enter_context(validation), scored
        self._stand_in = self.toolchain.empty_policy(scored[0].kind) if fitted else None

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
        """Gives the optimizer a CPU to itself, on which to update its network."""
        self._enter_phase("")
        alone = self._validation.paused() if self._validation else self.scheduler.trainer_busy()
        with self.profiler.phase("update"), alone:
            yield

    def _enter_phase(self, name: str) -> None:
        """A phase lasts until another begins or the round ends, over any number of batches."""
        if name != self._phase:
            self._in_phase.close()
            self._phase = name
            if name:
                self._in_phase.enter_context(self.profiler.phase(name))

    def describe(self, **facts: object) -> None:
        self.journal.describe(**facts)

    def log_round(self, ended: Round) -> None:
        self._enter_phase("")
        line = {"step": ended.step, "compiles": ended.compiles}
        numbers = {**line, "elapsed_seconds": self.budget.elapsed_seconds, **ended.metrics}
        self.journal.log_round(ended.step, numbers)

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
            validation.submit(policy, policy.step)
        self._published = True

    def poll(self) -> list[Report]:
        """The reports that have arrived since the last call."""
        return self._validation.reports() if self._validation else []

    def await_validation(self) -> list[Report]:
        """Gives validation all CPUs until the last snapshot has its report, and then polls."""
        self._enter_phase("")
        if self._validation:
            with self.profiler.phase("last_validation"):
                try:
                    self._validation.finish()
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
                    threshold=self.journal.facts.get("threshold"),
                    training_corpora=self.corpora,
                    progress=tick,
                    objective=objective,
                )
            write_json(self.folder.test, report.to_json())
        if learnt := explain(best, self._scored or self.corpora, self.measure):
            self.describe(explanation=dataclasses.asdict(learnt))
        self.journal.write_stats()
        write_report(self.folder.root)
