"""The `Compiler` protocol, with its arguments and results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.corpus import Command, Module
from mlcompopt.corpus.program import Program
from mlcompopt.measure.worker.checking import Check
from mlcompopt.measure.worker.counting import Counts
from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.replaying import Replay, Replayed
from mlcompopt.measure.worker.survey import Survey
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.functions import Places
from mlcompopt.toolchains.link_map import Piece
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm.lld import Recipe
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Kind


@dataclass(frozen=True)
class Link:
    """A program's link in the form that a worker on any machine can run."""

    recipe: Recipe
    files: Mapping[str, SharedFile]
    objects: Mapping[str, SharedFile] = field(default_factory=dict)
    """By module, the objects that take the place of the stored ones."""
    cpu_limit: int | None = None
    optimized: SharedFile | None = None
    """An earlier `Linked.optimized`, which stands in for all modules and skips the passes."""

    @classmethod
    def of(cls, program: Program, objects: Mapping[str, SharedFile] | None = None) -> Self:
        files = {name: SharedFile(path) for name, path in program.files.items()}
        return cls(program.recipe, files, objects or {})


@dataclass(frozen=True)
class Job:
    """A module in the form that a worker on any machine can compile."""

    bitcode: SharedFile
    thinlto_index: SharedFile | None
    command: Command
    name: str = ""
    kind: Kind = Kind.NO_LTO
    """For a module of a program with LTO, the compile gives bitcode."""
    link: Link | None = None
    """If given, an episode counts each function as this link does."""
    in_c: bool | None = None
    """None leaves it to the name of the source."""
    cpu_limit: int | None = None
    """The CPU seconds after which the compiler is taken to hang."""

    @classmethod
    def of(cls, module: Module) -> Self:
        """Raises `UserError` if the module's command can't be read."""
        index = module.thinlto_index
        return cls(
            SharedFile(module.bitcode.absolute()),
            SharedFile(index.absolute()) if index else None,
            module.command(),
            module.name,
            module.build_kind() if module.layout.program else Kind.NO_LTO,
            in_c=module.is_c(),
        )


@dataclass(frozen=True, eq=False)
class Decisions:
    """The inliner's questions in one compile, in order, and the answers that it got."""

    features: tuple[str, ...]
    observations: NDArray[np.int64]
    """A row for each question and a column for each feature."""
    actions: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.actions)

    def repeated_by(self, policy: Policy) -> bool:
        """Whether `policy` gives all the same answers, and so would give the same object."""
        return not len(self) or bool(
            np.array_equal(policy.logits(self.observations, self.features) > 0, self.actions)
        )


@dataclass(frozen=True, eq=False)
class Compiled:
    """An object file, its size, and the decisions behind it (none without a network)."""

    size: int
    """0 for bitcode."""
    object_file: bytes
    decisions: Decisions
    survey: Survey | None = None


@dataclass(frozen=True, eq=False)
class Linked:
    """A real program."""

    size: int
    """Its text plus data."""
    object_size: int
    """Of the objects that LTO made on the way."""
    binary: bytes
    regions: Sequence[str]
    """Those of its linker script. The binary has symbols that say where they lie."""
    relaxation: Relaxation
    places: Places
    survey: Survey | None
    pieces: Sequence[Piece] = ()
    optimized: bytes = b""
    """With full LTO and a survey, the bitcode that the machine code was made from."""


@dataclass(frozen=True, eq=False)
class Episode:
    """A training compile, traced closely enough to tell what each decision did to the size.

    Functions go by 64-bit hashes of their symbols.
    """

    size: int
    decisions: Decisions
    flipped: NDArray[np.bool_]
    """For each decision, whether exploration overruled the policy."""
    sites: NDArray[np.int64]
    """For each decision, the caller and the callee; zeros where clang didn't name them."""
    inlined: NDArray[np.int64]
    """The caller and the callee of each inlining, forced ones included."""
    functions: dict[int, int]
    """The bytes of each function that is in the object, and in the program if there is one."""
    mergeable: frozenset[int]
    """The functions of which a link keeps one copy."""
    copies: Mapping[int, int] = field(default_factory=dict)
    """For a function that the link folded, how many share its bytes."""
    logits: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    """For each decision, the policy's."""


class Compiler(Protocol):
    """What training and validation ask of a worker. A failed tool raises `ToolError`.

    A `policy` is a file with the content of `Policy.to_bytes()`. Workers cache it by its path, so
    each policy needs a path of its own.
    """

    def compile_plain(self, job: Job, threshold: int | None = None) -> Compiled:
        """Compiles with clang's own heuristic, at its default threshold or the given one."""
        ...

    def compile(self, job: Job, policy: SharedFile) -> Compiled:
        """Compiles with the policy's greedy answers, as a deployed policy does."""
        ...

    def survey(self, job: Job, policy: SharedFile) -> Compiled:
        """Like `compile`, with a survey. The object is the same."""
        ...

    def demonstrate(self, job: Job | Link, threshold: int | None = None) -> Decisions:
        """Records the heuristic's answers, for a policy to imitate."""
        ...

    def explore(self, job: Job | Link, policy: SharedFile, exploration: Exploration) -> Episode:
        """Compiles, or links with LTO, with the policy's answers, some of them overruled."""
        ...

    def link(self, objects: Sequence[SharedFile]) -> int:
        """The size of these objects when linked in this order."""
        ...

    def link_program(
        self,
        link: Link,
        policy: SharedFile | None = None,
        threshold: int | None = None,
        surveyed: bool = False,
    ) -> Linked:
        """Runs a program's own link. The policy and the threshold matter only with LTO."""
        ...

    def replay(self, job: Replay) -> Replayed:
        """Runs steps of a watched build, with that build's own tools."""
        ...

    def check(self, check: Check, binary: SharedFile, name: str, limit: float | None) -> float:
        """The seconds that the check takes on the binary under that name, if it passes in time."""
        ...

    def count(self, workload: Check, image: SharedFile, name: str, limit: float | None) -> Counts:
        """The instructions that the program executes under the workload, if that passes in time."""
        ...
