"""One sitting of a run: start or resume, train while validation runs beside it, and conclude."""

import contextlib
import logging
import time
from collections.abc import Callable

from mlcompopt.errors import UserError
from mlcompopt.files import write_json
from mlcompopt.lending import Scheduler
from mlcompopt.policy import Policy
from mlcompopt.pool import PoolError, ResourceProfiler, WorkerPool
from mlcompopt.reporting import Progress, Scalars, write_report
from mlcompopt.training import folder
from mlcompopt.training.checkpoint import Checkpoint
from mlcompopt.training.journal import Journal
from mlcompopt.training.learner import Learner
from mlcompopt.training.trainer import Run, Trainer
from mlcompopt.validation import ValidationRunner, evaluate, without_overlap

PoolMaker = Callable[[int | None, WorkerPool | None], WorkerPool]
"""Starts so many `Compiler` workers, or the usual number, on the CPUs of another pool if given."""

_log = logging.getLogger(__name__)


def train(run: Run, make_pool: PoolMaker) -> None:
    """Trains in `run.root_dir`, going on from its checkpoint if it has one."""
    started = time.monotonic()
    without_overlap(run.test_corpora, [*run.corpora, *run.validation_corpora])
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.claim(run.root_dir))
        learner = Learner(run.learning, run.toolchain, run.seed)
        checkpoint = Checkpoint.load(run.root_dir)
        if checkpoint:
            checkpoint.check_fits(list(learner.features), list(run.learning.hidden_layers))
        folder.forget_rounds_after(run.root_dir, checkpoint.header.step if checkpoint else -1)

        profiler = stack.enter_context(ResourceProfiler())
        pools = {"training": stack.enter_context(make_pool(None, None))}
        if (workers := len(pools["training"].workers)) > 2 * run.collection.modules_per_round:
            _log.warning(
                "A round is too small to keep %d workers busy. Add "
                "--gin_bindings=Collection.modules_per_round=%d",
                workers,
                workers,
            )
        scheduler = Scheduler(pools["training"], run.cpus)
        validation = None
        if run.validation_corpora:
            validation = stack.enter_context(
                ValidationRunner(
                    scheduler,
                    lambda count: make_pool(count, pools["training"]),
                    run.toolchain,
                    run.validation_corpora,
                    run.corpora,
                    run.root_dir,
                )
            )
            pools["validation"] = validation.pool
        (run.root_dir / "test.json").unlink(missing_ok=True)  # The best policy may now change.
        trainer = Trainer(run, learner, scheduler, profiler)
        scalars = stack.enter_context(Scalars(run.root_dir))
        origin = started - (checkpoint.header.elapsed_seconds if checkpoint else 0)
        journal = Journal(run, trainer, scalars, scheduler, profiler, pools, origin)
        progress = stack.enter_context(Progress())

        if checkpoint:
            _log.info("Resuming after round %d", checkpoint.header.step)
            trainer.restore(checkpoint)
        else:
            journal.record_round(trainer.warm_start(progress))
        journal.describe()
        if validation:
            validation.set_threshold(trainer.threshold)
        try:
            stop_reason = _train(run, trainer, validation, journal, progress, started)
        except KeyboardInterrupt:
            journal.describe("interrupted")
            raise
        journal.describe(stop_reason)
        if validation:
            _finish_validation(validation, journal, progress)
        if run.test_corpora:
            _test(run, trainer.threshold, pools["training"], profiler, progress)
        journal.record_stats()
        write_report(run.root_dir)


def _train(
    run: Run,
    trainer: Trainer,
    validation: ValidationRunner | None,
    journal: Journal,
    progress: Progress,
    started: float,
) -> str:
    """Runs rounds until there is a reason to stop, and returns it."""
    deadline = started + run.time_budget
    with progress.bar("Training", run.time_budget) as update:
        while True:
            with journal.profiler.phase("publish"):
                _publish(run, trainer.policy(), validation)
                for report in validation.poll() if validation else ():
                    journal.record_report(report)
            spent = min(time.monotonic() - started, run.time_budget)
            update(spent, f"round {trainer.step}, {trainer.compiles:,} compiles")
            if run.collection.rounds is not None and trainer.step >= run.collection.rounds:
                return "rounds"
            if validation and validation.should_stop:
                return "patience"
            if spent >= run.time_budget or (metrics := trainer.train_round(deadline)) is None:
                return "time budget"
            with journal.profiler.phase("checkpoint"):
                journal.record_round(metrics)


def _publish(run: Run, policy: Policy, validation: ValidationRunner | None) -> None:
    policy.save(run.root_dir / "latest_policy")
    # Until validation has chosen one, the latest stands in as the best.
    best, log = run.root_dir / "best_policy", run.root_dir / "validation.jsonl"
    if not best.exists() or not (validation or log.exists()):
        policy.save(best)
    if validation:
        validation.submit(policy)


def _finish_validation(validation: ValidationRunner, journal: Journal, progress: Progress) -> None:
    with journal.profiler.phase("last_validation"), progress.counter("Validating") as tick:
        try:
            validation.finish(tick)
        except (UserError, PoolError) as error:
            raise UserError(
                f"The last snapshot could not be validated: {error}\n"
                "The training is saved. Mend the cause and run the command again."
            ) from error
    for report in validation.poll():
        journal.record_report(report)


def _test(
    run: Run,
    threshold: int | None,
    pool: WorkerPool,
    profiler: ResourceProfiler,
    progress: Progress,
) -> None:
    with profiler.phase("test"), progress.counter("Testing") as tick:
        report = evaluate(
            pool,
            run.toolchain,
            run.test_corpora,
            Policy.load(run.root_dir / "best_policy"),
            threshold=threshold,
            training_corpora=[*run.corpora, *run.validation_corpora],
            progress=tick,
        )
    write_json(run.root_dir / "test.json", report.to_json())
