"""Scores a policy on a real program: by its binary, and by the user's check if there is one."""

from mlcompopt.base.errors import UserError
from mlcompopt.measure.changes import changed_functions, grown_frames
from mlcompopt.measure.programs import ProgramBuild, ProgramBuilder, Settle
from mlcompopt.measure.report import ModuleSizes, Problem, ProgramReport, Sizes
from mlcompopt.measure.worker import Compiler
from mlcompopt.measure.worker.checking import Check
from mlcompopt.pool import Call, Worker
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Tuning

_SLOWEST = 10
"""How many times as long as on the user's own build a check may take, with a second to spare."""


class ProgramScorer:
    """`unpaused` runs tasks that nothing pauses, for a check that failed after it was."""

    def __init__(
        self, builder: ProgramBuilder, unpaused: Settle | None = None, check: Check | None = None
    ) -> None:
        self.builder = builder
        self.default: ProgramBuild | None = None
        self._check, self._unpaused = check, unpaused
        self._check_seconds: float | None = None
        self._tuned: dict[int, ProgramBuild] = {}

    @property
    def basis(self) -> str:
        """Stands for all that a score depends on."""
        return self.builder.basis

    def objection(self, policy: Policy, build: ProgramBuild) -> str | None:
        """Why this build can't be the best, however small it is."""
        return None

    def baseline(self, settle: Settle, threshold: int | None = None) -> ProgramBuild:
        """The user's own build, which must link and pass the check."""
        builder = self.builder
        if self.default is None:
            (default,) = builder.build([builder.plain], settle)
            if isinstance(default, Problem):
                raise UserError(
                    f"{default.subject} fails with plain clang: {default.error}\n"
                    "Use the clang that it was extracted with, or extract it again."
                )
            seconds = self.check(default, settle)
            if isinstance(seconds, Problem):
                raise UserError(
                    f"Your own build of {builder.program.name} doesn't pass: {seconds.error}\n"
                    "Mend --check_command. It gets a copy of the binary, in another folder."
                )
            self.default, self._check_seconds = default, seconds
        if threshold is not None and threshold not in self._tuned:
            tuning = Tuning(builder.kind, options=(f"-inline-threshold={threshold}",))
            (tuned,) = builder.build([Policy((), (), tuning=tuning)], settle)
            self._tuned[threshold] = self.default if isinstance(tuned, Problem) else tuned
        return self.default

    def check(self, build: ProgramBuild, settle: Settle) -> float | Problem | None:
        """The seconds that the check takes, or why it fails. None if there is no check."""
        if (check := self._check) is None:
            return None
        limit = self._check_seconds and _SLOWEST * (self._check_seconds + 1)

        def start(worker: Worker) -> Call[float]:
            name = self.builder.program.name
            return worker.submit(Compiler.check, check, build.binary, name, limit)

        ((_, call),) = settle([start])
        if call.exception() and call.timing.paused_seconds and self._unpaused:
            ((_, call),) = self._unpaused([start])
        if error := call.exception():
            return Problem.of(self.builder.corpus.name, "the check", error)
        return float(call.timing.running_seconds)

    def score(
        self, policy: Policy, threshold: int | None, settle: Settle, failures: list[Problem]
    ) -> tuple[Sizes, list[ModuleSizes], ProgramReport]:
        """A build that fails counts at the default's size."""
        builder, default = self.builder, self.baseline(settle, threshold)
        (build,) = builder.build([policy], settle)
        seconds = self._check_seconds
        if isinstance(build, Problem):
            failures.append(build)
            build = default
        elif objection := self.objection(policy, build):
            failures.append(Problem(builder.corpus.name, "the bounds", objection))
        elif build is not default:
            if isinstance(checked := self.check(build, settle), Problem):
                failures.append(checked)
            seconds = None if isinstance(checked, Problem) else checked
        tuned = None if threshold is None else self._tuned[threshold]
        sizes = Sizes(
            modules=len(build.objects),
            default_size=default.object_size,
            policy_size=build.object_size,
            threshold_size=tuned.object_size if tuned else None,
            default_linked_size=default.size,
            policy_linked_size=build.size,
            threshold_linked_size=tuned.size if tuned else None,
        )
        corpus, name = builder.corpus.name, builder.program.name
        modules = [
            ModuleSizes(corpus, module, default.objects[module].size, each.size)
            for module, each in build.objects.items()
        ]
        if builder.kind.has_lto:
            modules = [ModuleSizes(corpus, name, default.object_size, build.object_size)]
        report = ProgramReport(
            name=name,
            kind=builder.kind,
            overflow=build.overflow,
            functions=changed_functions(default, build),
            frames=grown_frames(default, build),
            default_check_seconds=self._check_seconds,
            check_seconds=seconds,
        )
        return sizes, modules, report
