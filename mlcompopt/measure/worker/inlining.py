"""The worker that runs a stock clang and lld, and answers their advisors."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.measure.worker import advising
from mlcompopt.measure.worker.checking import Check, run_check
from mlcompopt.measure.worker.counting import Counts, count_instructions
from mlcompopt.measure.worker.episodes import EPISODE_PASSES, build_episode
from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.interface import Compiled, Decisions, Episode, Job, Link, Linked
from mlcompopt.measure.worker.replaying import Replay, Replayed, run_replay
from mlcompopt.measure.worker.steps import OBJECT, CompileStep, LinkStep, Step, spawn_limited
from mlcompopt.measure.worker.survey import SURVEY_PASSES, Survey
from mlcompopt.pool import CancellationManager, SharedFile
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.elf import object_size, program_size
from mlcompopt.toolchains.functions import places_of
from mlcompopt.toolchains.link_map import pieces_in
from mlcompopt.toolchains.llvm.allocator import allocators
from mlcompopt.toolchains.llvm.bitcode import is_c
from mlcompopt.toolchains.llvm.channel import Advisor
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.llvm.estimate import linked_size
from mlcompopt.toolchains.llvm.inliner import INCLUDE_DEFAULT, Decider, greedy
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain
from mlcompopt.toolchains.tuning import Kind, Tuning


class InliningCompiler:
    """A `Compiler`. It works in a pool's worker, or called directly."""

    def __init__(self, clang_path: str | None = None, identity: str | None = None) -> None:
        self._clang_path = clang_path
        if identity is not None and identity != self._toolchain.identity:
            raise UserError(
                f"This machine has {self._toolchain}, which is not the build that the run uses, so "
                "their sizes wouldn't compare. Install the same compiler on every machine."
            )
        self._load = functools.lru_cache(2)(Policy.load)

    @functools.cached_property
    def _toolchain(self) -> Clang:
        return faults.retry(lambda: find_toolchain(self._clang_path))

    @classmethod
    def factory(cls, toolchain: Toolchain) -> Callable[[], "InliningCompiler"]:
        """A pool's factory of workers that use this very compiler, wherever they run."""
        if not isinstance(toolchain, Clang):  # Each replay names its compiler, and checks it.
            return cls
        return functools.partial(cls, toolchain.request, toolchain.identity)

    def compile_plain(self, job: Job, threshold: int | None = None) -> Compiled:
        return self._compile(job, _threshold_flags(threshold), None)

    def compile(self, job: Job, policy: SharedFile) -> Compiled:
        return self._compile_under(job, self._load(policy.path), surveyed=False)

    def survey(self, job: Job, policy: SharedFile) -> Compiled:
        return self._compile_under(job, self._load(policy.path), surveyed=True)

    def demonstrate(self, job: Job | Link, threshold: int | None = None) -> Decisions:
        sound = self._toolchain.labels_are_sound
        kind = job.recipe.kind if isinstance(job, Link) else Kind.NO_LTO
        flags = Tuning(kind, pipeline=kind.network_pipeline).link_flags(kind)
        labelling = [*flags, *_threshold_flags(threshold), *INCLUDE_DEFAULT]
        with self._step(job) as step:
            decisions = self._run(step, labelling, advising.heuristic(sound))
        if not sound:  # The answer took a feature's place. A replay shows the true features.
            with self._step(job) as step:
                decisions = self._run(step, flags, advising.replaying(decisions.actions.tolist()))
        return decisions

    def explore(self, job: Job | Link, policy: SharedFile, exploration: Exploration) -> Episode:
        network = self._load(policy.path)
        if isinstance(job, Link):
            flags = network.tuning.link_flags(job.recipe.kind)
        else:
            flags = network.tuning.compile_flags(job.kind, job.name)
            if job.link is None:  # A program's own flags decide what its link can drop.
                flags += ["-ffunction-sections"]
        logits: list[float] = []
        with self._step(job) as step:
            decider = advising.exploring(network, exploration, logits)
            decisions = self._run(step, flags, decider, EPISODE_PASSES)
            binary = step.binary() if isinstance(step, LinkStep) else None
            if isinstance(job, Job) and job.link:
                with _scratch() as folder:
                    ahead = job.name, step.folder / OBJECT
                    link = LinkStep(self._toolchain, folder, job.link, ahead)
                    link.run([])
                    binary = link.binary()
            whole = isinstance(job, Link)
            return build_episode(step.objects(), binary, whole, step.remarks(), decisions, logits)

    def link(self, objects: Sequence[SharedFile]) -> int:
        paths = [Path(file.path) for file in objects]
        with _scratch() as folder:
            return linked_size(self._toolchain, paths, folder, CancellationManager.current().popen)

    def link_program(
        self,
        link: Link,
        policy: SharedFile | None = None,
        threshold: int | None = None,
        surveyed: bool = False,
    ) -> Linked:
        kind = link.recipe.kind
        applied = self._load(policy.path) if policy else Policy((), ())
        tuning = applied.tuning
        if link.optimized:  # It holds all that the passes make of the policy.
            tuning = tuning._replace(answers={}, levels={}, function_options={}, pipeline="")
        flags = [*(_threshold_flags(threshold) if kind.has_lto else ()), *tuning.link_flags(kind)]
        decides = tuning.has_lto and tuning.build == kind
        network = applied if decides and applied.layers and not link.optimized else None
        with _scratch() as folder:
            step = LinkStep(self._toolchain, folder, link)
            step.allocators = allocators(tuning) if decides else ()
            self._decide(step, flags, network, surveyed)
            binary, objects = step.binary(), step.objects()
            return Linked(
                size=program_size(binary),
                object_size=sum(map(object_size, objects)),
                binary=binary,
                regions=step.regions,
                relaxation=step.relaxation,
                places=places_of(binary) if surveyed else {},
                survey=Survey.of(objects, step.remarks(), step.withheld) if surveyed else None,
                pieces=pieces_in(step.link_map(), binary),
                optimized=step.optimized(),
            )

    def replay(self, job: Replay) -> Replayed:
        with _scratch() as folder:
            return run_replay(job, folder, functools.partial(spawn_limited, job.cpu_limit))

    def check(self, check: Check, binary: SharedFile, name: str, limit: float | None) -> float:
        with _scratch() as folder:
            return run_check(check, binary.path, folder / name, limit)

    def count(self, workload: Check, image: SharedFile, name: str, limit: float | None) -> Counts:
        with _scratch() as folder:
            return count_instructions(workload, image.path, name, folder, limit)

    def _compile_under(self, job: Job, applied: Policy, surveyed: bool) -> Compiled:
        """With what the launcher would add to this compile, and the advisors that it would host."""
        tuning = applied.tuning
        if job.thinlto_index:
            flags, decides = tuning.back_end_flags(), tuning.fits(Kind.THIN)
        else:
            flags = tuning.compile_flags(job.kind, job.name)
            decides = tuning.decides_in_compile(job.kind, job.name)
        hosted = allocators(tuning) if decides else []
        if applied.skips_c:
            decides &= not (is_c(job.bitcode.path) if job.in_c is None else job.in_c)
        network = applied if decides and applied.layers else None
        return self._compile(job, flags, network, surveyed, hosted)

    def _compile(
        self,
        job: Job,
        flags: list[str],
        network: Policy | None,
        surveyed: bool = False,
        hosted: Sequence[Advisor] = (),
    ) -> Compiled:
        with self._step(job) as step:
            step.allocators = hosted
            decisions = self._decide(step, flags, network, surveyed)
            object_file = (step.folder / OBJECT).read_bytes()
            native = [object_file] if job.kind == Kind.NO_LTO else []
            survey = Survey.of([object_file], step.remarks(), step.withheld) if surveyed else None
        return Compiled(sum(map(object_size, native)), object_file, decisions, survey)

    def _decide(
        self, step: Step, flags: Sequence[str], network: Policy | None, surveyed: bool
    ) -> Decisions:
        decider, cautious = (greedy(network.bind), network.cautious) if network else (None, False)
        return self._run(step, flags, decider, SURVEY_PASSES * surveyed, cautious)

    def _run(
        self,
        step: Step,
        flags: Sequence[str],
        decider: Decider | None,
        passes: str = "",
        cautious: bool = False,
    ) -> Decisions:
        recorder = advising.Recorder(decider) if decider else None
        step.run(flags, recorder, passes, cautious)
        return recorder.decisions(self._toolchain.features) if recorder else advising.NO_DECISIONS

    @contextlib.contextmanager
    def _step(self, job: Job | Link) -> Iterator[Step]:
        with _scratch() as folder:
            if isinstance(job, Link):
                yield LinkStep(self._toolchain, folder, job)
            else:
                yield CompileStep(self._toolchain, folder, job)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
        yield Path(folder)


def _threshold_flags(threshold: int | None) -> list[str]:
    return [] if threshold is None else ["-mllvm", f"-inline-threshold={threshold}"]
