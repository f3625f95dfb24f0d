"""The worker that runs a stock clang and answers its inliner."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mlcompopt.compilation.episodes import build_episode, tracing_flags
from mlcompopt.compilation.exploration import Exploration
from mlcompopt.compilation.interface import Compiled, Decisions, Episode, Job
from mlcompopt.errors import UserError
from mlcompopt.llvm import Toolchain, ToolError, find_toolchain, object_size
from mlcompopt.llvm.bitcode import is_c
from mlcompopt.llvm.channel import Header
from mlcompopt.llvm.inliner import (
    DEFAULT_FEATURE,
    INCLUDE_DEFAULT,
    Advisor,
    Decide,
    advised_compile,
)
from mlcompopt.llvm.link import linked_size
from mlcompopt.llvm.process import run_tool
from mlcompopt.policy import Policy
from mlcompopt.pool import CancellationManager, SharedFile

_OBJECT = "module.o"


class InliningCompiler:
    """A `Compiler`. It works in a pool's worker, or called directly."""

    def __init__(self, clang_path: str | None = None, identity: str | None = None) -> None:
        self._toolchain = find_toolchain(clang_path)
        if identity not in (None, self._toolchain.identity):
            raise UserError(
                f"This machine has {self._toolchain}, which is not the build that the run uses, so "
                "their sizes wouldn't compare. Install the same compiler on every machine."
            )
        self._load = functools.lru_cache(2)(Policy.load)

    @classmethod
    def factory(cls, toolchain: Toolchain) -> Callable[[], "InliningCompiler"]:
        """A pool's factory of workers that use this very compiler, wherever they run."""
        return functools.partial(cls, toolchain.request, toolchain.identity)

    def compile_plain(self, job: Job, threshold: int | None = None) -> Compiled:
        with _scratch() as folder:
            argv = self._argv(job, folder, _threshold_flags(threshold))
            run_tool(argv, folder, CancellationManager.current().popen)
            object_file = _read_object(folder)
        nothing = Decisions((), np.zeros((0, 0), np.int64), np.zeros(0, np.bool_))
        return Compiled(object_size(object_file), object_file, nothing)

    def compile(self, job: Job, policy: SharedFile) -> Compiled:
        network = self._load(policy.path)
        if network.skips_c and is_c(Path(job.bitcode.path)):
            return self.compile_plain(job)

        def advisor(header: Header) -> Decide:
            logit = network.bind(header.offsets)
            return lambda raw: logit(raw) > 0

        with _scratch() as folder:
            decisions = self._advise(job, folder, advisor)
            object_file = _read_object(folder)
        return Compiled(object_size(object_file), object_file, decisions)

    def demonstrate(self, job: Job, threshold: int | None = None) -> Decisions:
        sound = self._toolchain.labels_are_sound

        def heuristic(header: Header) -> Decide:
            at = header.offsets[DEFAULT_FEATURE if sound else "callee_basic_block_count"]
            return lambda raw: any(raw[at : at + 8])

        flags = _threshold_flags(threshold)
        with _scratch() as folder:
            decisions = self._advise(job, folder, heuristic, [*flags, *INCLUDE_DEFAULT])
            if not sound:  # The answer took a feature's place. A replay shows the true features.
                answers = iter(decisions.actions.tolist())
                decisions = self._advise(job, folder, lambda _: lambda _: next(answers, False))
        return decisions

    def explore(self, job: Job, policy: SharedFile, exploration: Exploration) -> Episode:
        network = self._load(policy.path)
        greedy: list[bool] = []

        def advisor(header: Header) -> Decide:
            logit, answer = network.bind(header.offsets), exploration.bind(header.offsets)

            def decide(raw: bytes) -> bool:
                value = logit(raw)
                greedy.append(value > 0)
                return answer(raw, value)

            return decide

        with _scratch() as folder:
            remarks = folder / "remarks.yaml"
            remarks.touch()
            flags = tracing_flags(remarks, job.command.is_cc1)
            decisions = self._advise(job, folder, advisor, flags)
            flipped = decisions.actions != np.array(greedy, np.bool_)
            return build_episode(_read_object(folder), remarks.read_bytes(), decisions, flipped)

    def link(self, objects: Sequence[SharedFile]) -> int:
        paths = [Path(file.path) for file in objects]
        with _scratch() as folder:
            return linked_size(self._toolchain, paths, folder, CancellationManager.current().popen)

    def _argv(self, job: Job, folder: Path, flags: Sequence[str]) -> list[str]:
        start = self._toolchain.clang if job.command.is_cc1 else self._toolchain.driver
        index = Path(job.thinlto_index.path) if job.thinlto_index else None
        return [*start, *job.command.argv(Path(job.bitcode.path), index, folder / _OBJECT), *flags]

    def _advise(
        self, job: Job, folder: Path, advisor: Advisor, flags: Sequence[str] = ()
    ) -> Decisions:
        headers: list[Header] = []
        rows: list[bytes] = []
        actions: list[bool] = []

        def recorder(header: Header) -> Decide:
            headers.append(header)
            decide = advisor(header)

            def record(raw: bytes) -> bool:
                action = decide(raw)
                rows.append(raw)
                actions.append(action)
                return action

            return record

        argv = self._argv(job, folder, flags)
        advised_compile(argv, recorder, folder, CancellationManager.current().popen)
        features = self._toolchain.features
        observations = np.zeros((0, len(features)), np.int64)
        if rows:
            table = np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), -1)
            observations = table[:, [headers[0].offsets[name] // 8 for name in features]]
        return Decisions(features, observations, np.array(actions, np.bool_))


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as folder:
        yield Path(folder)


def _threshold_flags(threshold: int | None) -> list[str]:
    return [] if threshold is None else ["-mllvm", f"-inline-threshold={threshold}"]


def _read_object(folder: Path) -> bytes:
    try:
        return (folder / _OBJECT).read_bytes()
    except FileNotFoundError:
        raise ToolError("The compiler wrote no object. Check the module's command.") from None
