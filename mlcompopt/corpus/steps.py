"""A graph of steps as it is stored: `build.json`, and the files' contents under `.files/`."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from mlcompopt.base import records, secrets
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES, PRIVATE
from mlcompopt.toolchains.builtin import has_system
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.invocation import Tool

FORMAT_VERSION = 2
FILE_NAME = "build.json"
CONTENTS = ".files"
ADVICE = "Extract the build again."
CLANG, CLANGS_DRIVER, LLD, REARCHIVE = "{clang}", "{clang driver}", "{lld}", "{rearchive}"
"""In place of a command's first word. Whoever runs the step puts in its own machine's tool."""

RealPath = Annotated[
    str, msgspec.Meta(pattern=r"^(?!.*/\.\.(/|$))/[^\0]*$", description="a real, absolute path")
]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]*$", description="a digest")]
Product = tuple[int, str]
"""A step's number, and the path of one of its outputs."""


class Input(msgspec.Struct, array_like=True, frozen=True):
    path: RealPath
    digest: Digest
    """Names its content in the corpus. That of a pipe is unknown, and empty."""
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
    module: str = ""
    """The name of the module, if it compiles one source and needs nothing from another step."""
    named_output: str = ""
    """The real path that the build's own command gives to `-o`, if it is for this source alone."""
    object: str = ""
    """The end of that path, by which a policy knows this compile."""
    mates: list[str] = []
    """The modules that the build compiles with the same command, and so with the same flags."""
    is_shared: bool = False
    """Whether its object also goes into a program that isn't verified."""
    is_split: bool = False
    """Whether the corpus has the front end's bitcode, from which a trial goes on."""
    fingerprint: str = ""
    survey: Digest = ""

    @property
    def is_independent(self) -> bool:
        """Whether it is a compile of one source that needs nothing from another step."""
        fixed = all(each.producer is None for each in self.inputs)
        return len(self.sources) == 1 and fixed and not self.links and len(self.outputs) == 1

    def __str__(self) -> str:
        return describe(self.argv)


class Places(msgspec.Struct, frozen=True):
    """Which absolute paths a replay has to move into its own folder."""

    roots: tuple[RealPath, ...] = ()
    installed: tuple[RealPath, ...] = ()
    """Tools under the roots, which a replay uses where they are."""


class Commands(msgspec.Struct, frozen=True):
    """The user's own build. One that is known by its compilation database has no commands."""

    build: tuple[str, ...]
    clean: tuple[str, ...]
    directory: RealPath
    environment: dict[str, str]


class BuildGraph(msgspec.Struct):
    commands: Commands
    program: RealPath
    steps: list[Step]
    """Each comes after those that it needs."""
    image: Product | None
    """The program. A part of a split corpus has none."""
    linked: Product | None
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
    obstacle: str = ""
    """Why a replay doesn't give the build's own bytes, if it doesn't."""
    late_failure: str = ""
    """The step in which the build fails once the program is made, as a check of its size may."""
    links: list[str] = []
    """The ends of the paths that the program's links write, the last one's last."""
    policies: list[str] = []
    """The paths of the policies that the build applies itself, or empty. The steps lack them."""
    generated: list[str] = []
    """The steps' inputs that the build writes itself, in some way that is no step."""

    @property
    def is_gccs(self) -> bool:
        return any(step.module and step.tool is Tool.GCC for step in self.steps)

    @property
    def name(self) -> str:
        """The program's path below the build's folder, or else its file's name."""
        below = os.path.relpath(self.program, self.commands.directory)
        return os.path.basename(below) if below.startswith("../") else below

    @property
    def later_steps(self) -> dict[int, Step]:
        """Those that come after the modules, by their numbers."""
        return {n: s for n, s in enumerate(self.steps) if not s.module and not s.is_independent}

    @property
    def steps_to_link(self) -> dict[int, Step]:
        """The later steps up to the last link."""
        return {n: s for n, s in self.later_steps.items() if self.linked and n <= self.linked[0]}

    @property
    def is_bare_metal(self) -> bool:
        """Firmware is often built with a compiler for Linux. Its flags then tell."""
        is_freestanding = any("-ffreestanding" in step.argv for step in self.steps)
        link = self.steps[self.linked[0]].argv if self.linked else []
        has_script = any(
            word.startswith(("-T", "--script", "-Wl,-T", "-Wl,--script")) for word in link
        )
        return not has_system(self.target) or (is_freestanding and has_script)

    def save(self, folder: Path) -> None:
        own = self.commands
        hidden = {name: secrets.redacted(getattr(own, name)) for name in ("build", "clean")}
        stored = msgspec.structs.replace(self, commands=msgspec.structs.replace(own, **hidden))
        records.save(stored, folder / FILE_NAME, FORMAT_VERSION, PRIVATE)


def load(folder: Path) -> BuildGraph:
    """As it is stored. `migration` brings one of an earlier release up to date."""
    path = folder / FILE_NAME
    build = records.load(BuildGraph, path, FORMAT_VERSION, ADVICE, MAX_TEXT_BYTES)
    made = {(number, output) for number, step in enumerate(build.steps) for output in step.outputs}
    inputs = [each for step in build.steps for each in step.inputs]
    needed = {(each.producer, each.path) for each in inputs if each.producer is not None}
    is_whole = made >= {*filter(None, [build.image, build.linked]), *needed}
    if not (is_whole and any(step.sources for step in build.steps) and build.compiler):
        raise UserError(f'{path}: "steps" lacks a step that another needs. {ADVICE}')
    stored = set(os.listdir(folder / CONTENTS)) if (folder / CONTENTS).is_dir() else set()
    for each in inputs:
        if each.digest and each.digest not in stored:
            raise UserError(f"{folder / CONTENTS} has lost its copy of {each.path}. {ADVICE}")
    return build


def describe(argv: list[str]) -> str:
    """A command, cut to a length that suits a message."""
    text = " ".join(secrets.redacted([os.path.basename(argv[0]).strip("{}"), *argv[1:]]))
    return f"`{text if len(text) <= 200 else f'{text[:80]} ... {text[-110:]}'}`"
