"""Validation beside a training loop: anyone's, or our own."""

import contextlib
import dataclasses
import itertools
import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self, TypedDict, Unpack, cast

from mlcompopt.api.resources import (
    DEFAULT_WORKERS,
    Place,
    Places,
    Workers,
    as_path,
    configure,
    open_corpora,
)
from mlcompopt.api.snapshots import Snapshot, policy_for
from mlcompopt.base.config import configured
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.objective import Goal, Metric, Objective, name_of
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import BUILTIN, NO_POLICY, START, Report
from mlcompopt.measure.trial import Measurement
from mlcompopt.optimizers.search.choices import choices_of, difference, policy_of
from mlcompopt.run.context import RunContext
from mlcompopt.run.folder import OWN_LOOP, RunFolder
from mlcompopt.run.journal import Journal
from mlcompopt.run.reporting import Progress, write_report
from mlcompopt.run.reporting.findings import stop_cause
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.foreign import Function, FunctionPolicy
from mlcompopt.toolchains.llvm.embeddings import read_vocabulary
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.validation.cpus import BorrowedCpus, OwnCpus
from mlcompopt.validation.evaluation import adapted
from mlcompopt.validation.runner import Fitting, ValidationRunner
from mlcompopt.validation.scoring import Fitted
from mlcompopt.validation.settings import ValidationSettings

_log = logging.getLogger(__name__)


class _Overrides(TypedDict, total=False):
    """These take the place of the bindings of `ValidationRunner`."""

    cpu_share: float
    patience: int | None
    min_gain: float


class Validation:
    """Scores snapshots on held-out corpora while a loop trains, and keeps the best in `root_dir`.

    Use it in a `with` block. docs/python.md shows it at work.

    `start` is a snapshot that training starts from; by default that is the first one submitted.
    Modules that are also in the corpora of `trained_on` are left out. `metric` ranks the snapshots
    in place of their size. With the IR2Vec `vocabulary`, a function gets embeddings too.
    """

    def __init__(
        self,
        data_path: Places,
        root_dir: Place,
        *,
        start: Snapshot | None = None,
        trained_on: Places = (),
        metric: Metric | None = None,
        vocabulary: Place | None = None,
        clang_path: str | None = None,
        workers: Workers = DEFAULT_WORKERS,
        gin: Sequence[str] = (),
        **overrides: Unpack[_Overrides],
    ) -> None:
        # Unasked, it takes no time from someone else's loop.
        configure((), ["ValidationRunner.cpu_share = 0", *gin])
        settings, corpora = ValidationSettings(**overrides), open_corpora(data_path)
        held_out = HeldOut(corpora, open_corpora(trained_on))
        toolchain = toolchain_for(corpora, clang_path)
        objective = _ranked_by(metric, NO_LIMITS.objective(corpora, is_for_any_source=True))
        arguments = {"data_path": [corpus.path for corpus in corpora], "workers": workers}
        arguments |= {"metric": name_of(objective.metric), **dataclasses.asdict(settings)}
        journal = Journal(RunFolder(as_path(root_dir).absolute()), toolchain.version, arguments)
        words = read_vocabulary(as_path(vocabulary)) if vocabulary else ""
        self._set_up(journal, corpora, toolchain, words, owns_folder=True)
        rivals = _rivals(corpora, toolchain, None if start is None else self._policy(start))

        def make_runner() -> ValidationRunner:
            cpus = OwnCpus(workers.open, settings)
            about = toolchain, held_out, journal.folder.root, settings, objective, rivals
            return ValidationRunner(cpus, *about, on_report=journal.log_report)

        self._make_runner = make_runner

    @classmethod
    def _beside(
        cls,
        context: RunContext,
        held_out: HeldOut,
        objective: Objective,
        rivals: Mapping[str, Policy],
        fitting: Fitting | None,
    ) -> Self:
        """In a run of ours, where it borrows each CPU that the run's own pool leaves idle."""
        self, journal, settings = cls.__new__(cls), context.journal, configured(ValidationSettings)
        self._set_up(journal, [*held_out.corpora.values()], context.toolchain)
        cpus = BorrowedCpus(
            context.scheduler, lambda: context.make_pool(None, context.pool), settings
        )
        about = context.toolchain, held_out, context.folder.root, settings, objective, rivals
        self._make_runner = lambda: ValidationRunner(cpus, *about, fitting, journal.log_report)
        return self

    def _set_up(
        self,
        journal: Journal,
        corpora: Sequence[Corpus],
        toolchain: Toolchain,
        vocabulary: str = "",
        owns_folder: bool = False,
    ) -> None:
        self._journal, self._corpora, self._toolchain = journal, corpora, toolchain
        self._vocabulary, self._owns_folder = vocabulary, owns_folder
        self._runner: ValidationRunner | None = None
        self._is_open = self._has_told = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._owns_folder:
                stack.enter_context(_claimed(self._journal))
            self._runner = runner = stack.enter_context(self._make_runner())
            self._journal.pools["validation"] = runner.cpus.pool
            self._journal.facts |= {"patience": runner.settings.patience}
            self._journal.facts |= {"min_gain": runner.min_gain}
            if self._owns_folder:
                self._journal.describe(command=OWN_LOOP)
            self._stack, self._is_open = stack.pop_all(), True
        return self

    def __exit__(self, *raised: object) -> None:
        self._is_open = False
        self._stack.__exit__(*raised)  # type: ignore[arg-type]

    def paused(self) -> AbstractContextManager[None]:
        """A block in which its workers and their compilers are stopped."""
        return self._open_runner().cpus.paused()

    def submit(self, snapshot: Snapshot, step: int) -> None:
        """Takes a copy, and doesn't wait for its score. It replaces any that is still waiting."""
        runner = self._open_runner()
        runner.set_threshold(self._journal.facts.get("threshold"))
        runner.submit(dataclasses.replace(self._policy(snapshot), step=operator.index(step)))
        self._journal.reach(step)

    def reports(self) -> list[Report]:
        """Those of the snapshots that were scored since the last call. It never blocks."""
        return self._runner.poll() if self._runner else []

    @property
    def should_stop(self) -> bool:
        """Whether `patience` snapshots in a row have gained less than `min_gain`."""
        runner = self._runner
        if runner is None or not runner.should_stop:
            return False
        if not self._has_told:
            self._has_told = True
            _log.info("Stopping early: %s", stop_cause(runner.settings.patience, runner.min_gain))
        return True

    @property
    def best(self) -> Report | None:
        """The best report so far. It may be a rival's, as its `role` then says."""
        return self._runner.best if self._runner else None

    @property
    def best_policy(self) -> Path | Function | None:
        """The folder of that policy, or a copy of the function as it was submitted.

        It is None while there is no report, and for a function from before a resume.
        """
        policy = self._runner.best_policy if self._runner else None
        if isinstance(policy, FunctionPolicy):
            return policy.function()
        return self._journal.folder.best_policy if policy else None

    def finish(self) -> Report:
        """Scores the last snapshot with all its workers, and returns the best report."""
        runner = self._open_runner()
        with Progress.counter("Validating") as tick:
            runner.finish(tick)
        if self._owns_folder:
            self._journal.describe(stop_reason="patience" if self._has_told else "finished")
            self._journal.write_stats()
            write_report(self._journal.folder.root)
        assert runner.best is not None  # Nothing fails under no policy.
        return runner.best

    def _policy(self, snapshot: Snapshot) -> Policy:
        policy = policy_for(snapshot, self._corpora, self._toolchain, self._vocabulary)
        # A run of ours makes its policies for this compiler, and has told of any mismatch.
        return adapted(policy, self._toolchain, self._corpora) if self._owns_folder else policy

    def _open_runner(self) -> ValidationRunner:
        if self._runner is None or not self._is_open:
            raise UserError("This Validation isn't running. Use it inside its `with` block.")
        return self._runner


def validate_held_out(
    context: RunContext,
    corpora: Sequence[Corpus],
    objective: Objective,
    trained_on: Sequence[Corpus] = (),
    start: Policy | None = None,
) -> None:
    """Gives a run of ours its validation."""
    rivals = _rivals(corpora, context.toolchain, start)
    validation = Validation._beside(context, HeldOut(corpora, trained_on), objective, rivals, None)
    context.attach(validation, corpora, fitted=False)


def validate_fitted(
    context: RunContext,
    programs: Sequence[Corpus],
    objective: Objective,
    start: Policy | None = None,
    baselines: Sequence[Measurement] = (),
) -> None:
    """The same for a run that makes its policies on these very programs.

    A search has had their `baselines` measured and checked. It tries all other rivals by itself.
    """
    known = itertools.zip_longest(programs, baselines)
    fitting = Fitting([Fitted(context.evaluators[c.path], own) for c, own in known], _with_answers)
    rivals = {NO_POLICY: context.toolchain.empty_policy(programs[0].kind)}
    if not baselines:
        rivals = _rivals(programs, context.toolchain, start)
    validation = Validation._beside(context, HeldOut(programs, ()), objective, rivals, fitting)
    context.attach(validation, programs, fitted=True)


def _rivals(
    corpora: Sequence[Corpus], toolchain: Toolchain, start: Policy | None
) -> dict[str, Policy]:
    """`builtin` is the one that `evaluate` takes for these corpora."""
    first = corpora[0]
    target = builtin.target_of(first.triple) if toolchain.features else builtin.GCC
    shipped = toolchain.adapt(Policy.load(builtin.file_of(first.kind, target)))[0]
    if not {*shipped.features} <= {*toolchain.features}:
        shipped = shipped.without_network()
    rivals = {NO_POLICY: toolchain.empty_policy(first.kind), BUILTIN: shipped}
    rivals |= {START: start} if start else {}
    return {role: dataclasses.replace(policy, step=0) for role, policy in rivals.items()}


def _with_answers(policy: Policy, answers: Mapping[str, bool]) -> Policy | None:
    choices = choices_of(policy)
    amended = choices | {("answer", name): answer for name, answer in answers.items()}
    return policy_of(amended, policy, policy.step) if difference(choices, amended) else None


def _ranked_by(metric: Metric | None, objective: Objective) -> Objective:
    if metric is None:
        return objective
    if not callable(getattr(metric, "cost", None)):
        raise UserError("The metric has no method `cost`. Give it one that takes a build.")
    # Only a search asks a metric for its cost by function.
    return dataclasses.replace(objective, metric=cast(Goal, metric))


@contextlib.contextmanager
def _claimed(journal: Journal) -> Iterator[None]:
    with journal.folder.claim() as folder:
        if (command := folder.command()) not in ("", OWN_LOOP):
            raise UserError(f"{folder.root} holds a run of `{command}`. Give another root_dir.")
        with journal:
            yield
