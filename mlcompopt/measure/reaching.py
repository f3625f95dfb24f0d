"""The part of a policy that can reach each step of a watched build."""

import dataclasses
from collections.abc import Collection

import msgspec

from mlcompopt.corpus.watching.steps import Step, WatchedBuild
from mlcompopt.measure.store import digest
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import ForGcc, Tuning, kind_of


def policy_of(trial: Trial, empty: Policy) -> Policy:
    """A policy for another compiler or kind of build steps aside, as it does in a real build."""
    ours, policy = empty.tuning, trial.policy
    if trial.threshold is not None and not ours.gcc:
        options = (f"-inline-threshold={trial.threshold}",)
        return dataclasses.replace(empty, tuning=Tuning(ours.build, options))
    if policy is None or ours.build is None:
        return empty
    theirs = policy.tuning
    if theirs.gcc or ours.gcc:
        return policy if theirs.gcc and ours.gcc and theirs.gcc.is_for(ours.gcc.target) else empty
    return policy if theirs.fits(ours.build) else empty


def key_of(policy: Policy) -> str:
    return digest(dataclasses.replace(policy, step=0).to_bytes())


class Reach:
    """For the policies that have these extra flags. `build` has the flags, and parts don't."""

    def __init__(self, build: WatchedBuild, empty: Policy, flags: ExtraFlags) -> None:
        self.build, self._empty, self._flags = build, empty, flags
        self._symbols: dict[int, Collection[str]] = {}
        if flags:
            steps = [self._with_flags(step) for step in build.steps]
            kind = kind_of(flags.compile, build.kind)
            self.build = msgspec.structs.replace(build, steps=steps, kind=kind)
        numbered = dict(enumerate(self.build.steps))
        self.first = {number: step for number, step in numbered.items() if step.is_independent}
        self.rest = {number: step for number, step in numbered.items() if number not in self.first}

    def has(self, step: Step) -> bool:
        """Whether a policy may change this step's command."""
        return bool(step.sources) or (
            self._is_own_link(step) and (self.build.kind.has_lto or bool(self._flags))
        )

    def key(self, policy: Policy, number: int) -> str:
        """Stands for all that a policy does to a compile."""
        return digest(key_of(self.part(policy, number)), *self.build.steps[number].argv)

    def _is_own_link(self, step: Step) -> bool:
        is_lld = step.tool is Tool.LINKER and any("lld" in word for word in step.argv[:2])
        tool = self.build.tool
        return step.links and (step.tool is tool or (is_lld and tool is Tool.CLANG))

    def _with_flags(self, step: Step) -> Step:
        links, is_linker = self._is_own_link(step), step.tool is Tool.LINKER
        argv = self._flags.added_to(step.argv, step.sources, links, is_linker)
        return msgspec.structs.replace(step, argv=argv)

    def learn(self, number: int, survey: Survey) -> None:
        """The first compile of a source by clang shows which functions it has."""
        calls = (name for call in (*survey.inlined, *survey.refused) for name in call)
        self._symbols.setdefault(number, {*survey.functions, *calls})

    def part(self, policy: Policy, number: int) -> Policy:
        step, tuning = self.build.steps[number], policy.tuning._replace(extra=ExtraFlags())
        policy = dataclasses.replace(policy, tuning=tuning)
        if step.links or step.sources[1:]:
            return policy
        (source,) = step.sources
        name, kind = self.build.name_of(source), self.build.kind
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
            options = tuning.for_source(source)[0]
            tuning = tuning.for_symbols(symbols)._replace(options=options, file_options={})
        return dataclasses.replace(policy, tuning=tuning)
