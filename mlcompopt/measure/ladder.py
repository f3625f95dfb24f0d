"""Climbs the ladder: builds and checks the programs with each rung, on top of those before."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.steps import LLD
from mlcompopt.measure.guards.builds import BinaryGuards
from mlcompopt.measure.joining import joined
from mlcompopt.measure.library import LibraryRung
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.rungs import (
    GIVES_UP,
    LIBRARY,
    OTHER_LIBRARIES,
    OwnBuild,
    Rung,
    out_of_reach,
    rungs_for,
)

OWN = "yours"


class MeasuredRung(NamedTuple):
    """A rung as it was measured. The first row is the user's own build."""

    name: str
    size: int | None
    """None if the program doesn't build or pass that way, and 0 if it wasn't tried."""
    flags: str
    """Or, for a rung that can't be tried, why not and how to get it."""
    is_taken: bool = False
    """Whether the search starts from it."""


def check_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not {*names} <= GIVES_UP.keys():
        raise UserError(f"--rungs is {names!r}. Give a list of some of {', '.join(GIVES_UP)}.")


@dataclass
class Ladder:
    corpora: Sequence[Corpus]
    empty: Policy
    baseline: Build
    objective: Objective
    measure: Callable[[Sequence[Trial], float], list[Measurement]]
    library_source: Path | None = None

    def __post_init__(self) -> None:
        builds = [*map(_own_build, self.corpora, self.baseline.each)]
        found = {rung.name: rung for build in reversed(builds) for rung in rungs_for(build)}
        self._barred = {name: why for build in builds for name, why in out_of_reach(build)}
        self._library = LibraryRung(self.corpora, self.baseline, self.library_source)
        self._library_obstacle = self._library.obstacle()
        if not self._library_obstacle:
            found[LIBRARY] = Rung(LIBRARY, ExtraFlags())
        elif remark := self._library.remark():
            self._barred[LIBRARY] = remark
        self._rungs = {name: found[name] for name in GIVES_UP if name in found}
        self._with_library: dict[ExtraFlags, ExtraFlags] = {}
        has_sources = all(module.has_source for each in self.corpora for module in each.modules)
        for rung in (
            each for each in found.values() if each.flags.needs_sources and not has_sources
        ):
            self._barred[rung.name] = f"it needs the sources: extract again, or add {rung.flags}"
        self._held: list[Build] = []  # The search's start is among them.

    def permitted(self, names: Sequence[str]) -> set[object]:
        """The flags of these rungs, and of the free ones."""
        free = [name for name, loss in GIVES_UP.items() if not loss and name not in self._barred]
        return {flag for part in self._flags([*names, *free]) for flag in part}

    def start(self, names: Sequence[str]) -> tuple[Policy, Build]:
        """The policy that has just these rungs, and its build, which must pass."""
        if not (flags := self._flags(names)):
            return self.empty, self.baseline
        result = self._measure(flags, math.inf)
        if result.failures or not result.build:
            raise UserError(
                f"With {flags}, {result.failures[0].subject} fails: {result.failures[0].error}\n"
                "Leave that rung out of --rungs."
            )
        if broken := self.objective.violations(self.baseline, result.build):
            raise UserError(f"With {flags}, {broken[0].message}. Raise it, or leave out a rung.")
        return self._policy(flags), result.build

    def climb(
        self, names: Sequence[str], deadline: float, lto_seconds: float
    ) -> Iterator[MeasuredRung]:
        """The named rungs come first, and then the free ones. One that saves nothing has no row."""
        named = self._named(names)
        others = [r for r in self._rungs.values() if r not in named and r.name not in self._barred]
        flags, below = ExtraFlags(), self.baseline
        yield MeasuredRung(OWN, below.size, "")
        for rung in (*named, *others):
            is_named, is_free = rung in named, not GIVES_UP[rung.name]
            tried, size, build = flags, 0, None
            # Most of a build with LTO is one link, on one CPU.
            needed = lto_seconds if rung.name == "lto" else 0
            if is_named or time.monotonic() + needed < deadline:
                try:
                    tried = self._plus(flags, rung)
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
            added = rung.flags._replace(library=tried.library if rung.name == LIBRARY else ())
            yield MeasuredRung(rung.name, size, str(added), is_taken)
            if build or is_named:
                flags, below = tried, build or below
        yield from (MeasuredRung(name, 0, why) for name, why in self._barred.items())

    def _breaks_anything(self, below: Build, build: Build) -> bool:
        objective, pairs = (
            self.objective,
            zip(self.baseline.each, below.each, build.each, strict=True),
        )
        guards = [guard for guard in objective.guards if isinstance(guard, BinaryGuards)]
        return objective.gain(below, build) < 0 or any(
            any(guard.compare(before, after) for guard in guards)
            or any(any(limit.violations(own, after)) for limit in objective.limits)
            for own, before, after in pairs
        )

    def _named(self, names: Sequence[str]) -> list[Rung]:
        """One that the build has already needs no climbing."""
        if LIBRARY in names and self._library_obstacle:
            raise UserError(f"The rung library can't be taken, since {self._library_obstacle}.")
        for name in self._barred.keys() & names:
            raise UserError(f"The rung {name} can't be taken, since {self._barred[name]}.")
        return [rung for rung in self._rungs.values() if rung.name in names]

    def _flags(self, names: Sequence[str]) -> ExtraFlags:
        flags = ExtraFlags()
        for rung in sorted(self._named(names), key=lambda rung: not GIVES_UP[rung.name]):
            flags = self._plus(flags, rung)  # In the order of `climb`.
        return flags

    def _plus(self, flags: ExtraFlags, rung: Rung) -> ExtraFlags:
        """Which members the library's rung rebuilds depends on the rungs below it."""
        if rung.name != LIBRARY:
            below = flags._replace(library=()) if rung.name in OTHER_LIBRARIES else flags
            return below.plus(rung.flags)
        if flags not in self._with_library:
            build = self._measure(flags, math.inf).build if flags else self.baseline
            members = self._library.rebuilt(build) if build else ()
            self._with_library[flags] = flags._replace(library=members)
        return self._with_library[flags]

    def _policy(self, flags: ExtraFlags) -> Policy:
        config = self.empty.config._replace(extra=flags)
        kind = config.kind_in(self.corpora[0].kind)
        return replace(self.empty, config=config._replace(build=kind))

    def _measure(self, flags: ExtraFlags, deadline: float) -> Measurement:
        policy, check, workload = self._policy(flags), self.objective.check, self.objective.workload
        trials = [Trial(c.path, policy, check=check, workload=workload) for c in self.corpora]
        return joined(self.measure(trials, deadline))


def _own_build(corpus: Corpus, baseline: Build) -> OwnBuild:
    graph = corpus.program
    assert baseline.program is not None and graph is not None and graph.linked is not None
    link = graph.steps[graph.linked[0]]
    return OwnBuild(
        faults.retry(lambda: [module.flags() for module in corpus.modules]),
        link.argv,
        faults.retry(baseline.program.binary.path.read_bytes),
        corpus.kind,
        corpus.triple,
        is_gcc=graph.is_gccs,
        has_cxx=not faults.retry(lambda: all(module.is_c() for module in corpus.modules)),
        has_driver=link.tool is not Tool.LINKER or link.argv[0] == LLD,
    )
