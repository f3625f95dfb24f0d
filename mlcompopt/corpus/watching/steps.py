"""A watched build as it is stored: `build.json`, and the files' contents under `.files/`."""

import functools
import os
from pathlib import Path
from typing import Annotated

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES
from mlcompopt.toolchains.gcc.callees import Callee
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.memory import Layout
from mlcompopt.toolchains.tuning import Kind

FORMAT_VERSION = 1
FILE_NAME = "build.json"
CONTENTS = ".files"

_ADVICE = "Extract the build again."
RealPath = Annotated[
    str, msgspec.Meta(pattern=r"^(?!.*/\.\.(/|$))/[^\0]*$", description="a real, absolute path")
]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]*$", description="a digest")]
Product = tuple[int, str]
"""A step's number, and the path of one of its outputs."""


class Input(msgspec.Struct, array_like=True, frozen=True):
    path: RealPath
    digest: Digest
    """Of its content in the watched build. That of a pipe is unknown, and empty."""
    producer: int | None = None
    """The step that writes it, if a policy can change it."""


class Step(msgspec.Struct, omit_defaults=True):
    """A command that leads to the program, and whose result a policy can change."""

    argv: list[str]
    directory: RealPath
    environment: dict[str, str]
    inputs: list[Input]
    outputs: dict[RealPath, Digest]
    folders: list[RealPath] = []
    symlinks: dict[RealPath, RealPath] = {}
    stdin: str = ""
    stdout: str = ""
    tool: Tool | None = None
    sources: list[str] = []
    """The real paths of the sources that it compiles with the program's compiler."""
    links: bool = False
    cost: int = 0
    """The bytes of its outputs, as a guess at how long it runs."""

    @property
    def is_independent(self) -> bool:
        """Whether it is a compile that needs nothing from another step."""
        fixed = all(each.producer is None for each in self.inputs)
        return bool(self.sources) and fixed and not self.links and all(self.outputs.values())

    def __str__(self) -> str:
        return describe(self.argv)


class Places(msgspec.Struct, frozen=True):
    """Which absolute paths a replay has to move into its own folder."""

    roots: tuple[RealPath, ...]
    installed: tuple[RealPath, ...]
    """Tools under the roots, which a replay uses where they are."""


class Commands(msgspec.Struct, frozen=True):
    """The user's own build."""

    build: tuple[str, ...]
    clean: tuple[str, ...]
    directory: RealPath
    environment: dict[str, str]
    products: tuple[RealPath, ...] = ()
    """What its compilers and linkers make, which is deleted to have it made again."""


class WatchedBuild(msgspec.Struct, dict=True):
    commands: Commands
    program: RealPath
    steps: list[Step]
    """Each comes after those that it needs."""
    image: Product
    """The program."""
    linked: Product
    """The output of the last link, which the program is or is made from."""
    places: Places
    kind: Kind
    compiler: list[str]
    """The compiler, and the flags that choose its target."""
    banner: str
    """The first line of what the compiler says of its version."""
    compiler_version: str
    """As a policy names it."""
    target: str
    other_sources: list[str] = []
    """What else the build compiles."""
    relaxation: Relaxation = Relaxation()
    layout: Layout = Layout()
    callees: dict[str, dict[str, Callee]] = {}
    """With GCC, the functions of each source."""
    obstacle: str = ""
    """Why a replay doesn't give the build's own bytes, if it doesn't."""

    @property
    def tool(self) -> Tool | None:
        return next(step.tool for step in self.steps if step.sources)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for step in self.steps for source in step.sources))

    @functools.cached_property
    def costs(self) -> dict[str, int]:
        """For each source's name, a guess at what its compile costs."""
        return {self.name_of(source): step.cost for step in self.steps for source in step.sources}

    def name_of(self, source: str) -> str:
        """How a policy names a source: by an end of its path that is the same in any checkout."""
        return self._names[source]

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """Below the build's folder, or else below the folder that holds all the other sources."""
        every, here = {*self.sources, *self.other_sources}, self.commands.directory
        long = {each: os.path.relpath(each, os.path.commonpath([each, here])) for each in every}
        outside = [each for each in every if not each.startswith(os.path.join(here, ""))]
        shared = os.path.commonpath([*map(os.path.dirname, outside)] or [here])
        short = long | {each: os.path.relpath(each, shared) for each in outside}
        return short if len(set(short.values())) == len(short) else long

    def save(self, folder: Path) -> None:
        records.save(self, folder / FILE_NAME, FORMAT_VERSION)


def load(folder: Path) -> WatchedBuild | None:
    """The watched build in `folder`, if it has one."""
    path = folder / FILE_NAME
    if not os.path.lexists(path):
        return None
    build = records.load(WatchedBuild, path, FORMAT_VERSION, _ADVICE, MAX_TEXT_BYTES)
    made = {(number, output) for number, step in enumerate(build.steps) for output in step.outputs}
    inputs = [each for step in build.steps for each in step.inputs]
    needed = {(each.producer, each.path) for each in inputs if each.producer is not None}
    if not (made >= {build.image, build.linked, *needed} and build.sources and build.compiler):
        raise UserError(f'{path}: "steps" lacks a step that another needs. {_ADVICE}')
    stored = set(os.listdir(folder / CONTENTS)) if (folder / CONTENTS).is_dir() else set()
    for each in inputs:
        if each.digest and each.digest not in stored:
            raise UserError(f"{folder / CONTENTS} has lost its copy of {each.path}. {_ADVICE}")
    return build


def describe(argv: list[str]) -> str:
    """A command, cut to a length that suits a message."""
    text = " ".join([os.path.basename(argv[0]), *argv[1:]])
    return f"`{text if len(text) <= 200 else f'{text[:80]} ... {text[-110:]}'}`"
