"""Climbs the ladder: builds and checks the program with each rung, on top of those before."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.rungs import GIVES_UP, OwnBuild, Rung, rungs_for
from mlcompopt.toolchains.tuning import Kind

OWN = "yours"


class Row(NamedTuple):
    """A rung as it was measured. The first row is the user's own build."""

    name: str
    size: int | None
    """None if the program doesn't build or pass that way, and 0 if there was no time to try."""
    flags: str
    is_taken: bool = False
    """Whether the search starts from it."""


def check_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not {*names} <= GIVES_UP.keys():
        raise UserError(f"--rungs is {names!r}. Give a list of some of {', '.join(GIVES_UP)}.")


def with_flags(policy: Policy, flags: ExtraFlags, own: Kind) -> Policy:
    """`own` is the kind that the build has without them."""
    tuning = policy.tuning._replace(extra=flags)
    return replace(policy, tuning=tuning._replace(build=tuning.kind_in(own)))


@dataclass
class Ladder:
    corpus: Corpus
    empty: Policy
    baseline: Build
    objective: Objective
    measure: Callable[[Sequence[Trial], float], list[Measurement]]

    def __post_init__(self) -> None:
        self._lacking = rungs_for(_own_build(self.corpus, self.baseline))
        usable = (r for r in self._lacking if self.corpus.watched or not r.flags.needs_sources)
        self._rungs = {rung.name: rung for rung in usable}
        self._held: list[Build] = []  # The search's start is among them.

    def permitted(self, names: Sequence[str]) -> set[str]:
        """The flags of these rungs, and of the free ones."""
        free = [name for name, loss in GIVES_UP.items() if not loss]
        return {flag for part in self._flags(self._named([*names, *free])) for flag in part}

    def start(self, names: Sequence[str]) -> tuple[Policy, Build]:
        """The policy that has just these rungs, and its build, which must pass."""
        flags = self._flags(self._named(names))
        if not flags:
            return self.empty, self.baseline
        result = self._measure(flags, math.inf)
        if result.failures or not result.build:
            raise UserError(
                f"With {flags}, {self.corpus.program_name} fails: {result.failures[0].error}\n"
                "Leave that rung out of --rungs."
            )
        self.objective.starts[flags] = result.build
        if broken := self.objective.violations(self.baseline, result.build):
            raise UserError(f"With {flags}, {broken[0].message}. Raise it, or leave out a rung.")
        return with_flags(self.empty, flags, self.corpus.kind), result.build

    def climb(self, names: Sequence[str], deadline: float, lto_seconds: float) -> Iterator[Row]:
        """The named rungs come first, and then the free ones. One that saves nothing has no row."""
        named = self._named(names)
        others = [rung for rung in self._rungs.values() if rung not in named]
        flags, below = ExtraFlags(), self.baseline
        yield Row(OWN, below.size, "")
        for rung in (*named, *others):
            is_named, is_free = rung in named, not GIVES_UP[rung.name]
            tried, size, build = flags.plus(rung.flags), 0, None
            # Most of a build with LTO is one link, on one CPU.
            if is_named or time.monotonic() + lto_seconds * (rung.name == "lto") < deadline:
                try:
                    result = self._measure(tried, math.inf if is_named else deadline)
                    build = None if result.failures else result.build
                    size = build.size if build else None  # type: ignore[assignment]
                except OutOfTimeError:
                    pass
            if build and not is_named and build.size >= below.size:
                continue
            if build and is_free and not is_named and self._breaks_anything(below, build):
                continue
            is_taken = is_named or bool(build and is_free)
            self._held += [build] if build and is_taken else []
            yield Row(rung.name, size, str(rung.flags), is_taken)
            if build or is_named:
                flags, below = tried, build or below

    def _breaks_anything(self, below: Build, build: Build) -> bool:
        objective = self.objective
        guards = (each for guard in objective.guards for each in guard.violations(below, build))
        limits = (v for limit in objective.limits for v in limit.violations(self.baseline, build))
        return any(guards) or any(limits) or objective.gain(below, build) < 0

    def _named(self, names: Sequence[str]) -> list[Rung]:
        """One that the build has already needs no climbing."""
        for rung in self._lacking:
            if rung.name in names and rung.name not in self._rungs:
                raise UserError(
                    f"The rung {rung.name} needs the sources, and this corpus holds bitcode. Give "
                    f"--build_command, or add {rung.flags} to your build."
                )
        return [rung for rung in self._rungs.values() if rung.name in names]

    def _flags(self, rungs: Sequence[Rung]) -> ExtraFlags:
        flags = ExtraFlags()
        for rung in sorted(rungs, key=lambda rung: not GIVES_UP[rung.name]):  # As in `climb`.
            flags = flags.plus(rung.flags)
        return flags

    def _measure(self, flags: ExtraFlags, deadline: float) -> Measurement:
        policy, objective = with_flags(self.empty, flags, self.corpus.kind), self.objective
        trial = Trial(self.corpus.path, policy, check=objective.check, workload=objective.workload)
        return self.measure([trial], deadline)[0]


def _own_build(corpus: Corpus, baseline: Build) -> OwnBuild:
    assert baseline.binary is not None
    about = faults.retry(baseline.binary.path.read_bytes), corpus.kind, corpus.triple
    if build := corpus.watched:
        link = build.steps[build.linked[0]]
        return OwnBuild(
            [step.argv for step in build.steps if step.sources],
            link.argv,
            *about,
            is_gcc=build.tool is Tool.GCC,
            has_cxx=not all(source.endswith(".c") for source in build.sources),
            has_driver=link.tool is not Tool.LINKER,
        )
    assert corpus.program is not None
    compiles = faults.retry(lambda: [module.command().arguments for module in corpus.modules])
    has_cxx = not faults.retry(lambda: all(module.is_c() for module in corpus.modules))
    link_words = ["ld.lld", *corpus.program.recipe.arguments]
    return OwnBuild(compiles, link_words, *about, is_gcc=False, has_cxx=has_cxx, has_driver=True)
