"""Builds a real program under any number of policies, and repeats no work that is still at hand.

A module is compiled again only if the part of the policy that can reach it has changed. Objects
and binaries stay on disk for as long as something holds the build that they belong to.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlcompopt.corpus import Corpus
from mlcompopt.measure.report import Problem
from mlcompopt.measure.store import digest
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.pool import Call, SharedFile, Worker
from mlcompopt.run.lending import Task
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.functions import Weight, functions_of, weigh
from mlcompopt.toolchains.llvm.bitcode import symbol_names
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import StoredTuning
from mlcompopt.toolchains.tuning import Kind, Tuning

T = TypeVar("T")
Settle = Callable[[Sequence[Task[Any]]], Iterator[tuple[int, Call[Any]]]]
"""Runs tasks as `faults.settle` does."""

_SLOWEST = 10
"""How many times the plain build's CPU time a step may take. Some options hang LLVM."""


@dataclass(frozen=True, eq=False)
class Object:
    file: SharedFile
    size: int
    survey: Survey


@dataclass(frozen=True, eq=False)
class ProgramBuild:
    """A real binary, and where its bytes are."""

    size: int
    binary: SharedFile
    objects: Mapping[str, Object]
    object_size: int
    overflow: Mapping[str, int]
    survey: Survey
    """Of the step that makes machine code, over all modules."""
    weights: Mapping[str, Weight]

    def bytes_of(self, symbol: str) -> float:
        weight = self.weights.get(symbol)
        return weight.size / weight.copies if weight else 0.0


class ProgramBuilder:
    """Several threads may build at once, each with its own way to run tasks."""

    def __init__(self, corpus: Corpus, toolchain: Clang, scratch: Path) -> None:
        assert corpus.program is not None
        self.corpus, self.program, self.kind = corpus, corpus.program, corpus.kind
        self.plain = Policy((), (), toolchain.version, tuning=Tuning(self.kind))
        self.costs = {m.name: faults.retry(m.byte_size) for m in corpus.modules}
        """For each module, a guess at what its compile costs."""
        self.jobs = {m.name: faults.retry(functools.partial(Job.of, m)) for m in corpus.modules}
        parts = ((faults.retry(m.digest), self.jobs[m.name].command) for m in corpus.modules)
        link = faults.retry(lambda: self.program.digest)
        self.basis = digest(toolchain.identity, link, *parts)
        self._stem, self._numbers = scratch / f"program-{os.urandom(4).hex()}", itertools.count()
        self._objects = weakref.WeakValueDictionary[tuple[str, str], Object]()
        self._builds = weakref.WeakValueDictionary[str, ProgramBuild]()
        self.seconds = 0.0
        """The CPU time of the first build."""
        self._limits: dict[str | None, int] = {}
        names = functools.cache(lambda name: symbol_names(self.jobs[name].bitcode.path))
        self._holders = functools.cache(
            lambda symbol: faults.retry(lambda: [m for m in self.jobs if symbol in names(m)])
        )

    def build(
        self, policies: Sequence[Policy], settle: Settle, seconds: list[float] | None = None
    ) -> list[ProgramBuild | Problem]:
        """Builds them side by side. Adds the CPU time that each one took to `seconds`."""
        seconds = [0.0] * len(policies) if seconds is None else seconds
        networks = [digest(*policy.features, *_weights(policy)) for policy in policies]
        keys = [
            digest(n, StoredTuning.of(p.tuning)) for n, p in zip(networks, policies, strict=True)
        ]
        results: list[ProgramBuild | Problem | None] = [self._builds.get(key) for key in keys]
        wanted = [index for index, result in enumerate(results) if result is None]
        with contextlib.ExitStack() as stack:
            files = {i: SharedFile(self._store(policies[i].to_bytes())) for i in wanted}
            for file in files.values():
                stack.callback(file.path.unlink)
            needs = {i: self._needs(policies[i], networks[i]) for i in wanted}
            objects = self._compile(needs, files, settle, seconds)
            links = {}
            for index in wanted:
                own = {name: objects[name, key] for name, key in needs[index].items()}
                problems = [each for each in own.values() if isinstance(each, Problem)]
                results[index] = problems[0] if problems else None
                if not problems:
                    links[index] = {n: o for n, o in own.items() if isinstance(o, Object)}
            order = list(links)
            tasks = [functools.partial(self._start_link, links[i], files[i]) for i in order]
            for place, call in settle(tasks):
                index = order[place]
                seconds[index] += call.timing.cpu_seconds
                results[index] = built = self._linked(call, links[index])
                if isinstance(built, ProgramBuild):
                    self._builds[keys[index]] = built
        self.seconds = self.seconds or sum(seconds)
        return [result for result in results if result is not None]

    def defined_in(self, module: str, settle: Settle) -> set[str]:
        """The functions of a module, but for those of headers, which other modules may have too."""
        job = dataclasses.replace(self.jobs[module], kind=Kind.NO_LTO)
        ((_, call),) = settle([lambda worker: worker.submit(Compiler.compile_plain, job)])
        functions = functions_of(call.result().object_file)
        return {name for name, function in functions.items() if not function.mergeable}

    def _needs(self, policy: Policy, network: str) -> dict[str, str]:
        """For each module, a key for all of the policy that its compile can feel."""
        answers, levels = (
            self._by_module(policy.tuning.answers),
            self._by_module(policy.tuning.levels),
        )
        needs = {}
        for name, job in self.jobs.items():
            tuning = policy.tuning._replace(answers=answers[name], levels=levels[name])
            decides = bool(policy.layers) and tuning.decides_in_compile(job.kind, name)
            advice = (network, policy.skips_c) if decides else None
            needs[name] = digest(tuning.compile_flags(job.kind, name), advice)
        return needs

    def _by_module(self, by_symbol: Mapping[str, T]) -> Mapping[str, dict[str, T]]:
        found: defaultdict[str, dict[str, T]] = defaultdict(dict)
        for symbol, value in by_symbol.items() if not self.kind.has_lto else ():
            for name in self._holders(symbol):
                found[name][symbol] = value
        return found

    def _compile(
        self,
        needs: Mapping[int, Mapping[str, str]],
        files: Mapping[int, SharedFile],
        settle: Settle,
        seconds: list[float],
    ) -> dict[tuple[str, str], Object | Problem]:
        def start(name: str, index: int, worker: Worker) -> Call[Any]:
            job = dataclasses.replace(self.jobs[name], cpu_limit=self._limits.get(name))
            return worker.submit(Compiler.survey, job, files[index])

        payers = {key: index for index, need in needs.items() for key in need.items()}
        found: dict[tuple[str, str], Object | Problem] = {}
        found |= {key: known for key in payers if (known := self._objects.get(key))}
        missing = sorted(payers.keys() - found.keys(), key=lambda k: (-self.costs[k[0]], k))
        for place, call in settle([functools.partial(start, k[0], payers[k]) for k in missing]):
            key = missing[place]
            seconds[payers[key]] += call.timing.cpu_seconds
            if error := call.exception():
                found[key] = Problem.of(self.corpus.name, key[0], error)
                continue
            compiled = call.result()
            self._limit(key[0], call)
            path = self._store(compiled.object_file)
            found[key] = self._objects[key] = made = Object(
                SharedFile(path), compiled.size, compiled.survey
            )
            weakref.finalize(made, path.unlink, missing_ok=True)
        return found

    def _start_link(
        self, objects: Mapping[str, Object], policy: SharedFile, worker: Worker
    ) -> Call[Any]:
        link = Link.of(self.program, {name: each.file for name, each in objects.items()})
        link = dataclasses.replace(link, cpu_limit=self._limits.get(None))
        return worker.submit(Compiler.link_program, link, policy, None, True)

    def _linked(self, call: Call[Any], objects: Mapping[str, Object]) -> ProgramBuild | Problem:
        if error := call.exception():
            return Problem.of(self.corpus.name, None, error)
        self._limit(None, call)
        linked = call.result()
        native = [each.survey for each in objects.values() if each.survey.functions]
        survey = Survey.merged([linked.survey, *(native if not self.kind.has_lto else [])])
        path = self._store(linked.binary)
        build = ProgramBuild(
            size=linked.size,
            binary=SharedFile(path),
            objects=objects,
            object_size=linked.object_size + sum(each.size for each in objects.values()),
            overflow=linked.overflow,
            survey=survey,
            weights=weigh([survey.functions], linked.places),
        )
        weakref.finalize(build, path.unlink, missing_ok=True)
        return build

    def _limit(self, step: str | None, call: Call[Any]) -> None:
        self._limits.setdefault(step, int(_SLOWEST * (call.timing.cpu_seconds + 1)))

    def _store(self, content: bytes) -> Path:
        path = Path(f"{self._stem}-{next(self._numbers)}")
        faults.retry(lambda: path.write_bytes(content))
        return path


def _weights(policy: Policy) -> Iterator[bytes]:
    return (array.tobytes() for layer in policy.layers for array in layer)
