"""The tools that a corpus's steps need, in the form that a worker on any machine can check."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.reader import Corpus
from mlcompopt.corpus.steps import CLANG, CLANGS_DRIVER, LLD, BuildGraph, Places
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.binary.graph import is_decoded
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.gcc import driver
from mlcompopt.toolchains.gcc.compiler import Gcc
from mlcompopt.toolchains.invocation import Tool, program_of
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.toolchains.llvm.lld import program_linker
from mlcompopt.toolchains.protocols import Toolchain

_FIRST_GCC_WITH_MACRO_MAPS = 8
_banner_of = functools.cache(driver.banner_of)


@dataclass(frozen=True)
class Tools:
    clang: tuple[str, str] | None = None
    """What `find_toolchain` takes to find the clang for bitcode, and that clang's identity."""
    gcc: tuple[str, str] | None = None
    """The build's GCC, and what it said of its version when the build was watched."""
    places: Places = field(default_factory=Places)
    environment: Mapping[str, str] = field(default_factory=dict)
    kind: Kind = Kind.NO_LTO
    maps_macros: bool = True
    is_decoded: bool = True
    is_bare_metal: bool = False

    @classmethod
    def of(cls, graph: BuildGraph | None, toolchain: Toolchain, triple: str = "") -> Self:
        clang = (toolchain.request, toolchain.identity) if isinstance(toolchain, Clang) else None
        if graph is None:
            return cls(clang)
        program, flags = graph.compiler[0], [word for step in graph.steps for word in step.argv]
        return cls(
            clang,
            None if clang else (program, graph.banner),
            graph.places,
            graph.commands.environment,
            graph.kind,
            bool(clang) or driver.major_of(program) >= _FIRST_GCC_WITH_MACRO_MAPS,
            is_decoded(triple or graph.target, flags),
            graph.is_bare_metal,
        )

    def verify(self) -> None:
        if self.gcc and (banner := _banner_of(self.gcc[0])) != self.gcc[1]:
            raise UserError(
                f"The build was watched with {self.gcc[1]}, and here {self.gcc[0]} is {banner}. "
                "Install the same toolchain on every machine, or extract again."
            )
        if self.clang and self.found_clang.identity != self.clang[1]:
            raise UserError(
                f"This machine has {self.found_clang}, which is not the build that the run uses, "
                "so their sizes wouldn't compare. Install the same compiler on every machine."
            )

    @property
    def found_clang(self) -> Clang:
        assert self.clang is not None
        return faults.retry(functools.partial(find_toolchain, self.clang[0]))

    def resolved(self, argv: Sequence[str]) -> list[str]:
        """Puts this machine's program in place of a first word such as `CLANG`."""
        if argv[0] == LLD:
            return [*program_linker(self.found_clang, self.kind), *argv[1:]]
        if argv[0] in (CLANG, CLANGS_DRIVER):
            clang = self.found_clang
            return [*(clang.clang if argv[0] == CLANG else clang.driver), *argv[1:]]
        return list(argv)


def toolchain_of(graph: BuildGraph | None, clang_path: str | None = None) -> Toolchain:
    """A build's own GCC. Or the clang at `clang_path`, else the build's own, else the usual one."""
    if graph and graph.is_gccs:
        if clang_path:
            raise UserError(
                f"{graph.name} is built with GCC, and --clang_path has no effect. Leave it out."
            )
        taken = driver.names_in(step.argv for step in graph.steps if step.tool is Tool.GCC)
        return Gcc(tuple(graph.compiler), taken)
    if graph and not clang_path:
        with contextlib.suppress(UserError):
            is_wheels = len(program_of(graph.compiler)) > 1
            return find_toolchain("wheel" if is_wheels else graph.compiler[0])
    return find_toolchain(clang_path)


def toolchain_for(corpora: Sequence[Corpus], clang_path: str | None) -> Toolchain:
    """That of the first corpus which has a compiler of its own. All must be for GCC, or none."""
    sorts = {bool(each.graph and each.graph.is_gccs): each for each in corpora}
    if len(sorts) > 1:
        raise UserError(
            f"A policy is for one compiler, but {sorts[True].path} is built with GCC and "
            f"{sorts[False].path} with clang. Give them in two runs."
        )
    return toolchain_of(next((each.graph for each in corpora if each.graph), None), clang_path)


def toolchain_in(corpus: Corpus, of_run: Toolchain) -> Toolchain:
    """A run has one clang for all its corpora, but each build has a GCC of its own."""
    return toolchain_of(corpus.graph) if corpus.graph and corpus.graph.is_gccs else of_run
