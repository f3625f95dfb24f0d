"""The evaluator for a watched build: a replay with its own tools, or failing that the build itself.

A compile runs again only if the part of the policy that can reach it has changed, and a later step
only if one of its inputs has.
"""

import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcompopt.corpus import Corpus
from mlcompopt.corpus.watching.steps import CONTENTS, Product
from mlcompopt.measure import real_build
from mlcompopt.measure.reaching import Reach, key_of, policy_of
from mlcompopt.measure.steps import Checker, StepCache
from mlcompopt.measure.store import Scratch, digest
from mlcompopt.measure.trial import NO_SURVEY, Build, Measurement, Object, Problem, Trial
from mlcompopt.measure.weighing import weighed
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Compiler
from mlcompopt.measure.worker.replaying import Replay, Setting
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.pool import Call, SharedFile
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.link_map import Piece
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.memory import footprint
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import ToolError
from mlcompopt.toolchains.protocols import Toolchain


@dataclass(frozen=True, eq=False)
class _Compiled:
    outputs: Mapping[Product, SharedFile]
    survey: Survey


class WatchedEvaluator:
    def __init__(self, corpus: Corpus, toolchain: Toolchain, scratch: Path) -> None:
        assert corpus.watched is not None
        self.corpus, self._build = corpus, (build := corpus.watched)
        self._scratch, self._empty = Scratch(scratch), toolchain.empty_policy(build.kind)
        self._reaches = functools.cache(lambda flags: Reach(build, self._empty, flags))
        self._checker = Checker(corpus.name, corpus.program_name)
        self._steps = StepCache[int, _Compiled]()
        self._builds = weakref.WeakValueDictionary[str, Build]()
        self._held = weakref.WeakKeyDictionary[Build, Mapping[int, _Compiled]]()
        self._relaxation = build.relaxation
        self._tree = threading.Lock()

    def fingerprint(self, baseline: Build) -> str:
        fixed = (
            (step.argv, [each for each in step.inputs if each.producer is None])
            for step in self._build.steps
        )
        return digest(self._build.banner, *fixed)

    def measure(self, trial: Trial) -> Plan[Measurement]:
        result, policy = Measurement(), policy_of(trial, self._empty)
        if (build := self._builds.get(key := key_of(policy))) is None:
            if self._build.obstacle:
                build = self._build_really(policy, result)
            else:
                build = yield from self._replay(policy, result)
        if build:
            result.build = self._builds.setdefault(key, build)
            if trial.check:
                yield from self._checker.check(trial.check, result.build, result)
        return result

    def _replay(self, policy: Policy, result: Measurement) -> Plan[Build | None]:
        reach = self._reaches(policy.tuning.extra)
        compiled = yield from self._compile(policy, reach, result)
        if result.failures:
            return None
        changed = {product: f for each in compiled.values() for product, f in each.outputs.items()}
        parts = {n: reach.part(policy, n) for n, step in reach.rest.items() if reach.has(step)}
        wanted = [self._build.image, self._build.linked]
        job = self._job(None, reach, parts, changed, wanted)
        relaxation = self._relaxation
        while True:
            start = task(Compiler.replay, dataclasses.replace(job, relaxation=relaxation))
            (call,) = yield [Work(start)]
            if (linked := self._steps.outcome(call, (None, reach.build.kind), result)) is None:
                result.failures.append(Problem.of(self.corpus.name, None, call.exception()))
                return None
            image, binary = (linked.outputs.get(each) or self._own(each) for each in wanted)
            is_new = self._build.linked in linked.outputs
            needed = linked.relaxation if is_new else self._build.relaxation
            usage = footprint(binary, self._build.layout, needed).usage
            if not relaxation or any(each.overflow for each in usage):
                break
            # It fits, so the true link is possible, and later ones will likely fit too.
            self._relaxation = relaxation = Relaxation()
        survey = Survey.merged([linked.survey, *(each.survey for each in compiled.values())])
        own = {
            self._build.name_of(source): each.survey
            for number, each in compiled.items()
            for source in reach.first[number].sources
        }
        build = self._assemble(policy, image, binary, needed, survey, own, linked.pieces)
        self._held[build] = compiled
        return build

    def _compile(
        self, policy: Policy, reach: Reach, result: Measurement
    ) -> Plan[dict[int, _Compiled]]:
        def keep(number: int, call: Call[Any]) -> _Compiled | Problem:
            if (done := self._steps.outcome(call, (number, reach.build.kind), result)) is None:
                name = self._build.name_of(reach.first[number].sources[0])
                return Problem.of(self.corpus.name, name, call.exception() or Exception())
            files = {product: self._scratch.store(each) for product, each in done.outputs.items()}
            reach.learn(number, done.survey)
            return _Compiled(files, done.survey)

        def work(number: int) -> Work:
            step = reach.first[number]
            outputs = [(number, path) for path in step.outputs]
            job = self._job(number, reach, {number: reach.part(policy, number)}, {}, outputs)
            return Work(task(Compiler.replay, job), functools.partial(keep, number), step.cost)

        keys = {number: reach.key(policy, number) for number in reach.first}
        return (yield from self._steps.compile(keys, work, result))

    def _job(
        self,
        name: int | None,
        reach: Reach,
        parts: Mapping[int, Policy],
        changed: Mapping[Product, SharedFile],
        wanted: Iterable[Product],
    ) -> Replay:
        """For the compile of that number, or with None for all later steps."""
        build, steps = reach.build, reach.rest if name is None else {name: reach.first[name]}
        about = tuple(build.compiler), build.banner, build.kind.has_lto
        digests = {each.digest for step in steps.values() for each in step.inputs if each.digest}
        return Replay(
            Setting(build.places, build.commands.environment, *about),
            steps,
            {number: self._scratch.policy(part) for number, part in parts.items()},
            {each: SharedFile(self.corpus.path / CONTENTS / each) for each in digests},
            changed,
            frozenset(wanted),
            cpu_limit=self._steps.cpu_limits.get((name, build.kind)),
            last_link=build.linked[0],
        )

    def _own(self, product: Product) -> bytes:
        name = self._build.steps[product[0]].outputs[product[1]]
        return faults.retry((self.corpus.path / CONTENTS / name).read_bytes)

    def _build_really(self, policy: Policy, result: Measurement) -> Build | None:
        with self._tree:
            started, file = time.monotonic(), self._scratch.policy(policy)
            try:
                built = real_build.build_under(file.path, self._build, self.corpus.path)
                if built.binary is None:
                    raise ToolError(
                        f"The build deletes {self._build.linked[1]}. Have it keep that."
                    )
            except ToolError as error:
                result.failures.append(Problem.of(self.corpus.name, None, error))
                return None
            finally:
                result.cpu_seconds = time.monotonic() - started
        return self._assemble(policy, built.image, built.binary, built.relaxation, NO_SURVEY, {})

    def _assemble(
        self,
        policy: Policy,
        image: bytes,
        binary: bytes,
        relaxation: Relaxation,
        survey: Survey,
        own: Mapping[str, Survey],
        pieces: Sequence[Piece] = (),
    ) -> Build:
        """`own` has the surveys of single sources."""
        size, usage = footprint(binary, self._build.layout, relaxation)
        reach = self._reaches(policy.tuning.extra)
        survey, weights = weighed(binary, survey, self._build.callees, reach.build.kind.has_lto)
        keys = {
            self._build.name_of(step.sources[0]): reach.key(policy, number)
            for number, step in reach.first.items()
        }
        file, objects = self._scratch.store(binary), {}
        for name in map(self._build.name_of, self._build.sources):
            part = own.get(name, NO_SURVEY)
            if name in self._build.callees:
                kept = self._build.callees[name].keys() & survey.functions.keys()
                part = dataclasses.replace(part, functions={n: survey.functions[n] for n in kept})
            own_size = sum(each.size for each in part.functions.values())
            objects[name] = Object(file, own_size, keys.get(name, ""), part)
        return Build(
            size=size,
            objects=objects,
            object_size=sum(weight.size // weight.copies for weight in weights.values()),
            policy=policy,
            binary=file,
            image=file if image == binary else self._scratch.store(image),
            usage=usage,
            survey=survey,
            weights=weights,
            pieces=pieces,
        )
