"""The rung that rebuilds the C library: whether a program can take it, and with which members."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.corpus import Corpus
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains import libraries
from mlcompopt.toolchains.extra_flags import RebuiltMember
from mlcompopt.toolchains.gcc import newlib
from mlcompopt.toolchains.invocation import Tool

_NAMES_THE_LIBRARY = re.compile(r"\blib[cgm](_nano)?[.*]|\blib[cm]?_a-")


@dataclass(frozen=True)
class LibraryRung:
    corpora: Sequence[Corpus]
    baseline: Build
    source: Path | None

    def obstacle(self) -> str | None:
        """Why it can't be taken, if it can't."""
        graph, own = self.corpora[0].program, self.baseline.each[0]
        assert graph is not None and graph.linked is not None and own.program is not None
        if not (graph.is_bare_metal and self._has_newlib()):
            return "the program doesn't link newlib"
        if not graph.is_gccs or graph.steps[graph.linked[0]].tool is not Tool.GCC:
            return "it needs a build that compiles and links with GCC"
        if self.corpora[1:]:
            return "it is for one --program at a time"
        if any(map(_NAMES_THE_LIBRARY.search, own.program.link.script_words)):
            return "the linker script places the library's code by its name"
        if self.source is None:
            return "it needs --library_source, with newlib's source (Debian has newlib-source)"
        return None

    def remark(self) -> str:
        """Which of the linked libraries weren't built for size, and what to do about that."""
        members, said = self._members(self.baseline.each[0]), []
        for name, how in libraries.wasteful(members, self.baseline.each[0].size):
            is_newlib = newlib.LIBRARY.fullmatch(name) and self._has_newlib()
            advice = "build it with -Os -ffunction-sections -fdata-sections"
            said.append(f"{name} was built {how}: {self.obstacle() if is_newlib else advice}")
        return "; ".join(said)

    def rebuilt(self, below: Build) -> tuple[RebuiltMember, ...]:
        """`below` is the build with the rungs that come before."""
        graph = self.corpora[0].program
        assert graph and graph.linked and below.policy and self.source
        # LTO would let one member call another past the user's wrapper.
        wraps = any("--wrap" in word for word in graph.steps[graph.linked[0]].argv)
        has_lto = below.policy.config.has_lto and not wraps
        return newlib.rebuilt(self._members(below), self.source, graph.compiler, has_lto)

    def _has_newlib(self) -> bool:
        members = self._members(self.baseline.each[0])
        return any(newlib.LIBRARY.fullmatch(m.library) and "_a-" in m.name for m in members)

    def _members(self, build: Build) -> list[libraries.LinkedMember]:
        """Those of the libraries that the build doesn't make."""
        corpus, graph = self.corpora[0], self.corpora[0].program
        assert graph is not None and graph.linked is not None and build.program is not None
        inputs = (each for each in graph.steps[graph.linked[0]].inputs if each.path.endswith(".a"))
        copies = {
            os.path.basename(each.path): corpus.storage.file(each.digest)
            for each in inputs
            if each.producer is None
        }
        return libraries.linked_members(build.program.link.map, copies)
