"""Opens a corpus, whichever way it was made and whichever release stored it."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import migration, steps
from mlcompopt.corpus.command import FlagEdits
from mlcompopt.corpus.description import DESCRIPTION, Description, read_description
from mlcompopt.corpus.modules import NO_EDITS, Module, Storage
from mlcompopt.corpus.steps import BuildGraph
from mlcompopt.toolchains.configuration import Kind

PROGRAMS = "programs.json"
"""Lists the corpora in a folder that holds several programs of one build."""


@dataclass(frozen=True)
class ProgramList:
    folders: list[str]


@dataclass(frozen=True)
class Corpus:
    """A graph of steps. `ignored` has the listed names that are repeats or ThinLTO indexes."""

    storage: Storage
    modules: Sequence[Module] = field(repr=False, hash=False)
    ignored: Sequence[str] = field(default=(), repr=False, hash=False)
    graph: BuildGraph | None = field(default=None, repr=False, compare=False)

    @property
    def path(self) -> Path:
        return self.storage.path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def program(self) -> BuildGraph | None:
        """The steps, if they lead to a real program. Otherwise a link of ours gives estimates."""
        return self.graph if self.storage.is_linked else None

    @property
    def program_name(self) -> str:
        return os.path.basename(self.program.program) if self.program else ""

    @property
    def kind(self) -> Kind:
        """The kind of build that it stands for."""
        if self.program:
            return self.program.kind
        return Kind.THIN if self.storage.has_thinlto else Kind.NO_LTO

    @functools.cached_property
    def triple(self) -> str:
        """Its target, or the empty string."""
        if self.graph and self.graph.target:
            return self.graph.target
        for module in self.modules:
            with contextlib.suppress(UserError):
                return module.command().triple
        return ""

    @functools.cached_property
    def link_digest(self) -> str:
        """Stands for the steps after the modules, and for all else that they read."""
        later = self.program.later_steps.values() if self.program else ()
        fixed = [(s.argv, [each for each in s.inputs if each.producer is None]) for s in later]
        return migration.link_digest(self.path) or hashlib.sha256(ascii(fixed).encode()).hexdigest()


def open_programs(path: Path, edits: FlagEdits = NO_EDITS) -> list[Corpus]:
    """The corpus in that folder, or one for each program if it holds several."""
    if not os.path.lexists(path / PROGRAMS):
        return [open_corpus(path, edits)]
    listed = records.load(ProgramList, path / PROGRAMS, 1, steps.ADVICE)
    return [open_corpus(path / os.path.basename(name), edits) for name in listed.folders]


def open_corpus(path: Path, edits: FlagEdits = NO_EDITS) -> Corpus:
    """Opens the corpus in the folder `path`, or raises a `UserError` that says what is wrong."""
    root = Path(os.path.abspath(path))
    if root.name == DESCRIPTION:
        root = root.parent
    is_described = os.path.lexists(root / DESCRIPTION)
    listed = read_description(root / DESCRIPTION) if is_described else Description()
    graph = migration.graph_in(root, listed.names)
    if not (graph or is_described):
        fault = f"has no {DESCRIPTION}" if os.path.isdir(root) else "is not a folder"
        raise UserError(
            f"{root} {fault}. Give the folder of a corpus, or make one with `mlcompopt extract`."
        )
    about = bool(graph and graph.image), bool(graph and graph.commands.build)
    storage = Storage(root, listed.has_thinlto, listed.override, edits, *about)
    if graph is None:
        return Corpus(
            storage, tuple(Module(name, storage) for name in listed.names), listed.ignored
        )
    numbered = enumerate(graph.steps)
    modules = (
        Module(step.module, storage, number, step) for number, step in numbered if step.module
    )
    return Corpus(storage, tuple(modules), listed.ignored, graph)
