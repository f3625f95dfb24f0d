"""The part of a policy that can reach each step of a watched build."""

import dataclasses
from collections.abc import Collection

from mlcompopt.corpus.watching.steps import Step, WatchedBuild
from mlcompopt.measure.store import digest
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import ForGcc, Tuning


class Reach:
    def __init__(self, build: WatchedBuild, empty: Policy) -> None:
        self._build = build
        self._empty = empty
        self._symbols: dict[int, Collection[str]] = {}

    def policy_of(self, trial: Trial) -> Policy:
        """A policy for another compiler steps aside, as it does in a real build."""
        ours, policy = self._empty.tuning.gcc, trial.policy
        if trial.threshold is not None and not ours:
            options = (f"-inline-threshold={trial.threshold}",)
            return dataclasses.replace(self._empty, tuning=Tuning(self._build.kind, options))
        theirs = policy and policy.tuning.gcc
        if policy and (ours and ours.target) == (theirs and theirs.target):
            return policy
        return self._empty

    def key(self, policy: Policy) -> str:
        return digest(dataclasses.replace(policy, step=0).to_bytes())

    def has(self, step: Step) -> bool:
        """Whether a policy may change this step's command."""
        if not step.links or step.sources or not self._build.kind.has_lto:
            return bool(step.sources)
        is_lld = step.tool is Tool.LINKER and any("lld" in word for word in step.argv[:2])
        return step.tool is self._build.tool or (is_lld and self._build.tool is Tool.CLANG)

    def learn(self, number: int, survey: Survey) -> None:
        """The first compile of a source by clang shows which functions it has."""
        calls = (name for call in (*survey.inlined, *survey.refused) for name in call)
        self._symbols.setdefault(number, {*survey.functions, *calls})

    def part(self, policy: Policy, number: int) -> Policy:
        step, tuning = self._build.steps[number], policy.tuning
        if step.links or step.sources[1:]:
            return policy
        (source,) = step.sources
        name, kind = self._build.name_of(source), self._build.kind
        if tuning.gcc:
            options, answers = tuning.for_source(source)
            tuning = Tuning(
                kind, options, answers, gcc=ForGcc(tuning.gcc.target, {name: (*answers,)})
            )
        elif tuning.build != kind:
            return policy
        elif kind.has_lto or not tuning.decides_in_compile(kind, source):
            rest = Tuning(
                kind, prelink_options=tuning.prelink_options, exempt_files=tuning.exempt_files
            )
            return dataclasses.replace(self._empty, compiler=policy.compiler, tuning=rest)
        elif (symbols := self._symbols.get(number)) is not None:
            tuning = tuning._replace(
                options=tuning.for_source(source)[0],
                file_options={},
                answers={s: each for s, each in tuning.answers.items() if s in symbols},
                levels={s: each for s, each in tuning.levels.items() if s in symbols},
            )
        return dataclasses.replace(policy, tuning=tuning)
