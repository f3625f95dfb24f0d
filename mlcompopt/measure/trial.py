"""What is asked of an evaluator, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mlcompopt.corpus import Module
from mlcompopt.corpus.replay import Link
from mlcompopt.measure.worker import Decisions, Episode, Exploration
from mlcompopt.measure.worker.checking import Check
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.functions import LinkedFunction
from mlcompopt.toolchains.memory import RegionUsage
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.survey import NO_SURVEY, Survey

CHECK, WORKLOAD = "the check", "the workload"
"""In place of a module's name, where the user's own command has failed."""


@dataclass(frozen=True)
class Problem:
    """A compile that failed, or a corpus's link, for which `module` is None."""

    corpus: str
    module: str | None
    error: str

    @classmethod
    def of(cls, corpus: str, module: str | None, error: BaseException) -> Self:
        return cls(corpus, module, (str(error).strip() or type(error).__name__)[:400])

    @property
    def subject(self) -> str:
        if self.module in (None, CHECK, WORKLOAD):
            return f"{self.module or 'the link'} of {self.corpus}"
        return f"{self.corpus}/{self.module}"


@dataclass(frozen=True, eq=False)
class Object:
    """A compiled module. Its file stays for as long as something holds this."""

    file: SharedFile
    size: int
    key: str = ""
    """Equal in two objects of one module only if their content is."""
    survey: Survey = NO_SURVEY
    compiled: "Object | None" = None
    """The same with the survey that its compile gave, if that is another. Caches know that one."""
    assembly: SharedFile | None = None
    """What the outliner has made it from."""


@dataclass(frozen=True, eq=False)
class Program:
    """What a corpus's own link has made, and what the guards read."""

    binary: SharedFile
    """The ELF file, with its symbols."""
    link: Link
    code: Sequence[Object]
    """The objects that hold the build's own machine code: its modules', or those of LTO."""
    is_bare_metal: bool
    has_loose_math: bool
    """Whether its flags let the compiler round otherwise than the source says."""


@dataclass(frozen=True, eq=False)
class Build:
    """A corpus, compiled and linked. Only a program has an image, a survey and weights."""

    size: int
    """Of the linked result, or of the objects together if they aren't `linked`."""
    objects: Mapping[str, Object]
    object_size: int
    policy: Policy | None = None
    linked: bool = True
    padding: int = 0
    """The part of the size that only aligns what follows."""
    program: Program | None = None
    image: SharedFile | None = None
    """The program as it ships: the binary, or what later steps have made of it."""
    start: "Build | None" = None
    """The build with the policy's rungs and none of its choices, unless this is that."""
    before_outlining: "Build | None" = None
    """The same build without the outliner, if it has been through that."""
    parts: Sequence["Build"] = ()
    """If it stands for several corpora together, the build of each."""
    survey: Survey = NO_SURVEY
    """Of the step that makes machine code, over all modules."""
    weights: Mapping[str, LinkedFunction] = field(default_factory=dict)
    optimized: SharedFile | None = None
    """With clang's full LTO, the bitcode that the machine code was made from."""
    is_rough: bool = False
    """Whether it was made from that of another build, and so may be a few bytes off."""
    instructions: dict[Check, Mapping[str, int]] = field(default_factory=dict)
    """How many each function executes, under each workload that has been run on it."""

    @property
    def usage(self) -> Sequence[RegionUsage]:
        return self.program.link.footprint.usage if self.program else ()

    @property
    def overflow(self) -> dict[str, int]:
        return {each.name: each.overflow for each in self.usage if each.overflow}

    @property
    def each(self) -> Sequence["Build"]:
        return self.parts or [self]

    @property
    def as_compiled(self) -> "Build":
        """With each function's code in that function, which is how levers and guards read it."""
        return self.before_outlining or self

    def bytes_of(self, symbol: str) -> float:
        weight = self.weights.get(symbol)
        return weight.size / weight.copies if weight else 0.0


@dataclass(frozen=True, eq=False)
class Trial:
    """A corpus, by its path, under a policy. With nothing else given, it is the baseline."""

    corpus: Path
    policy: Policy | None = None
    threshold: int | None = None
    """Without a policy, the `-inline-threshold` of the compiler's own heuristic."""
    modules: Sequence[Module] | None = None
    """Only these are compiled. A program's other objects stay as they were extracted."""
    linked: bool = True
    fallback: Build | None = None
    """In a corpus without a program, a module or a link that fails counts as it does here."""
    like: Build | None = None
    """A build whose policy differs only in code generation. A rough build from it will do."""
    check: Check | None = None
    """A test that the program must pass."""
    workload: Check | None = None
    """A command under which to count the program's instructions."""
    trace: Exploration | None = None
    """Asks for the inliner's decisions in place of a build: in the one module, or the LTO link.

    With a policy that gives an episode, in which the exploration overrules some of them.
    """
    vocabulary: str = ""
    """For a trace without a policy, the IR2Vec vocabulary of the embeddings to record."""


@dataclass(eq=False)
class Measurement:
    """What came of a trial."""

    build: Build | None = None
    failures: list[Problem] = field(default_factory=list)
    timed_out: bool = False
    """Whether a trace failed by running for too long."""
    decisions: Decisions | None = None
    episode: Episode | None = None
    cpu_seconds: float = 0.0
    reused: int = 0
    """The modules whose recorded decisions showed that they needed no compile."""
    check_seconds: float | None = None
