"""The worker that runs a build's own tools, and answers their advisors."""

import contextlib
import dataclasses
import functools
import resource
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.replay import Job, Replay, Replayed
from mlcompopt.measure.worker import advising
from mlcompopt.measure.worker.checking import Check, run_check
from mlcompopt.measure.worker.counting import Counts, count_instructions
from mlcompopt.measure.worker.episodes import build_episode
from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.interface import Decisions, Episode
from mlcompopt.pool import CancellationManager, SharedFile
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.foreign import load_for_worker
from mlcompopt.toolchains.functions import functions_of
from mlcompopt.toolchains.llvm.allocator import allocators
from mlcompopt.toolchains.llvm.channel import Advisor
from mlcompopt.toolchains.llvm.embeddings import features_under
from mlcompopt.toolchains.llvm.estimate import linked_size
from mlcompopt.toolchains.llvm.inliner import INCLUDE_DEFAULT, Decider, Inliner, greedy
from mlcompopt.toolchains.process import Process, Spawner
from mlcompopt.toolchains.scripts import Applied, NetworkUse


class BuildWorker:
    """A `Builder`. It works in a pool, or called directly. Each job names the tools it needs."""

    def __init__(self) -> None:
        self._load = functools.lru_cache(2)(load_for_worker)

    def replay(self, job: Job, network: SharedFile | None) -> tuple[Replayed, Decisions]:
        if network is None:
            return run_job(job, None)
        policy = self._load(network.path)
        return run_job(job, greedy(policy.bind), policy.use)

    def demonstrate(self, job: Job, vocabulary: str = "") -> Decisions:
        is_sound, use = job.tools.found_clang.labels_are_sound, NetworkUse(vocabulary=vocabulary)
        _, shown = run_job(with_labels(job), advising.heuristic(is_sound), use)
        if is_sound:
            return shown
        # The answer took a feature's place. A second run shows the true features.
        return run_job(job, advising.replaying(shown.actions.tolist()), use)[1]

    def explore(
        self, job: Job, network: SharedFile, exploration: Exploration, link: Job | None
    ) -> Episode:
        policy, logits = self._load(network.path), list[float]()
        decider = advising.exploring(policy, exploration, logits)
        # Unrestrained, the network learns to do well in an LLVM that has nothing but the model.
        made, decisions = run_job(job, decider, NetworkUse(vocabulary=policy.vocabulary))
        objects, binary = [*(made.code or made.outputs.values())], None
        if job.linked:
            binary = made.outputs[job.linked]
        elif link and link.linked:
            with scratch_folder() as folder:
                (folder / "ahead.o").write_bytes(objects[0])
                first = dataclasses.replace(link, ahead=SharedFile(folder / "ahead.o"))
                binary = run_job(first, None)[0].outputs[link.linked]
        return build_episode(objects, binary, bool(job.linked), made.remarks, decisions, logits)

    def estimate(self, objects: Sequence[SharedFile]) -> int:
        paths = [Path(file.path) for file in objects]
        with scratch_folder() as folder:
            return linked_size(paths, folder, CancellationManager.current().popen)

    def apportion(self, objects: Sequence[SharedFile]) -> list[float]:
        sizes, templates = [], []
        for content in (file.path.read_bytes() for file in objects):
            sizes.append(object_size(content))
            templates.append({n: f.size for n, f in functions_of(content).items() if f.mergeable})
        copies = Counter(name for own in templates for name in own)
        return [
            size - sum(length * (1 - 1 / copies[name]) for name, length in own.items())
            for size, own in zip(sizes, templates, strict=True)
        ]

    def grown_functions(self, before: SharedFile, after: SharedFile) -> list[tuple[str, int, int]]:
        old, new = (functions_of(file.path.read_bytes()) for file in (before, after))
        rows = [(name, old[name].size if name in old else 0, new[name].size) for name in new]
        return sorted((row for row in rows if row[2] > row[1]), key=lambda row: row[1] - row[2])

    def check(self, check: Check, binary: SharedFile, name: str, limit: float | None) -> float:
        with scratch_folder() as folder:
            return run_check(check, binary.path, folder / name, limit)

    def count(self, workload: Check, image: SharedFile, name: str, limit: float | None) -> Counts:
        with scratch_folder() as folder:
            return count_instructions(workload, image.path, name, folder, limit)


def with_labels(job: Job) -> Job:
    """The same job, in which clang sends its heuristic's answer along with each question."""
    configs = {
        number: config._replace(options=(*config.options, *INCLUDE_DEFAULT[1:]))
        for number, config in job.configs.items()
    }
    return dataclasses.replace(job, configs=configs)


def run_job(
    job: Job, decider: Decider | None, use: NetworkUse | None = None
) -> tuple[Replayed, Decisions]:
    """`decider` answers the inliner in a network's place, and `use` must come with it."""
    recorder = advising.Recorder(decider) if decider else None

    def hosts(applied: Applied) -> Sequence[Advisor]:
        inliner = [Inliner(recorder)] if recorder and applied.inlines else []
        return [*inliner, *(allocators(applied.allocator) if applied.allocator else ())]

    with scratch_folder() as folder:
        made = Replay(job, folder, _limited_to(job.cpu_limit), use, hosts).run()
    if recorder is None or use is None:
        return made, advising.NO_DECISIONS
    return made, recorder.decisions(job.tools.found_clang.features + features_under(use.vocabulary))


def _limited_to(cpu_seconds: int | None) -> Spawner:
    """A `Spawner` whose programs die if they use these up, or if the call is cancelled."""

    @contextlib.contextmanager
    def spawn(argv: Sequence[str], **options: Any) -> Iterator[Process]:
        with CancellationManager.current().popen(argv, **options) as process:
            if cpu_seconds:
                with contextlib.suppress(OSError, ValueError):
                    limits = cpu_seconds, 2 * cpu_seconds
                    resource.prlimit(process.pid, resource.RLIMIT_CPU, limits)
            yield process

    return spawn
