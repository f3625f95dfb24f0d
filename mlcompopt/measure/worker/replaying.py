"""Runs steps of a watched build under a policy, with the build's own tools."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.watching.sandbox import Sandbox, replay
from mlcompopt.corpus.watching.steps import Places, Product, Step
from mlcompopt.deploy import running
from mlcompopt.deploy.applying import WITHHELD_LOG
from mlcompopt.deploy.command_line import for_compiler, for_linker, with_flags
from mlcompopt.measure.worker.survey import SURVEY_PASSES, Survey
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.gcc import flags as gcc_flags
from mlcompopt.toolchains.gcc.driver import banner_of
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.link_map import Piece, own_map, pieces_in
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm import remarks
from mlcompopt.toolchains.policy_file import read_policy
from mlcompopt.toolchains.process import Spawner, ToolError


@dataclass(frozen=True)
class Setting:
    """What all replays of one build share."""

    places: Places
    environment: Mapping[str, str]
    compiler: tuple[str, ...]
    banner: str
    """What the compiler said of its version when the build was watched."""
    has_lto: bool


@dataclass(frozen=True)
class Replay:
    """Steps in the form that a worker on any machine with the same tools can run."""

    setting: Setting
    steps: Mapping[int, Step]
    policies: Mapping[int, SharedFile]
    """The steps that must run, each with the part of the policy that can reach it."""
    stored: Mapping[str, SharedFile]
    """The inputs as they were in the watched build, by digest."""
    changed: Mapping[Product, SharedFile] = field(default_factory=dict)
    wanted: frozenset[Product] = frozenset()
    relaxation: Relaxation = field(default_factory=Relaxation)
    """What the link is expected to need."""
    cpu_limit: int | None = None
    last_link: int | None = None
    """This step runs in any case, and writes a map."""


@dataclass(frozen=True)
class Replayed:
    outputs: Mapping[Product, bytes]
    """Those of the wanted outputs that differ from the watched build's."""
    survey: Survey
    """Of the steps that made machine code, as far as their tools tell."""
    relaxation: Relaxation
    pieces: Sequence[Piece] = ()


def run_replay(job: Replay, folder: Path, spawner: Spawner) -> Replayed:
    setting = job.setting
    if (banner := _banner(*setting.compiler)) != setting.banner:
        raise UserError(
            f"The build was watched with {setting.banner}, and here {setting.compiler[0]} is "
            f"{banner}. Install the same toolchain on every machine, or extract again."
        )
    runner = _Runner(job, Sandbox(folder, setting.places, setting.environment, spawner))
    given = {product: file.path for product, file in job.changed.items()}
    forced = {*job.policies, *(number for number in job.steps if number == job.last_link)}
    changed = replay(
        runner.sandbox, job.steps, lambda d: job.stored[d].path, given, forced, runner.run
    )
    outputs = {product: changed[product].read_bytes() for product in job.wanted & changed.keys()}
    return Replayed(outputs, Survey.merged(runner.surveys), runner.relaxation, runner.pieces)


_banner = functools.cache(banner_of)


class _Runner:
    def __init__(self, job: Replay, sandbox: Sandbox) -> None:
        self.sandbox, self.surveys, self.relaxation = sandbox, list[Survey](), Relaxation()
        self.pieces: list[Piece] = []
        self._job = job

    def run(self, number: int) -> None:
        step, sandbox = self._job.steps[number], self.sandbox
        (notes := sandbox.folder / f"notes-{number}").mkdir()
        argv, link_map = sandbox.command(step), notes / "map"
        if number == self._job.last_link and (own := own_map(argv)):
            link_map = sandbox.path(step.directory) / own
        elif number == self._job.last_link:
            flag = f"-Map={link_map}"
            argv = with_flags(argv, [flag] if step.tool is Tool.LINKER else ["-Xlinker", flag])
        if policy := self._job.policies.get(number):
            change = self._for_gcc if step.tool is Tool.GCC else self._for_clang
            argv = change(step, argv, policy.path, notes)

        def execute(more: list[str]) -> None:
            said = sandbox.run(step, [*argv, *more])
            if gcc_flags.DROPPED.encode() in said:
                raise ToolError("GCC can't follow the policy's answers.", os.fsdecode(said))

        if step.links:
            needed = sandbox.link(step, execute, self.relaxation or self._job.relaxation)
            self.relaxation = needed or self.relaxation
        else:
            execute([])
        if policy:
            self._survey(step, notes)
        if link_map.is_file():
            outputs = (sandbox.path(path).read_bytes() for path in step.outputs)
            for binary in (each for each in outputs if each.startswith(b"\x7fELF")):
                self.pieces += pieces_in(link_map.read_bytes(), binary)

    def _for_gcc(self, step: Step, argv: list[str], policy: Path, notes: Path) -> list[str]:
        def store(script: str) -> str:
            (notes / "wrapper.sh").write_text(script, errors="surrogateescape")
            return str(notes / "wrapper.sh")

        tuning = read_policy(policy)[1]
        kept = ["-save-temps"] if self._job.setting.has_lto and not step.sources else []
        argv = [*gcc_flags.applied(tuning, argv, step.sources, store), *kept]
        is_noisy = any(word.startswith("-fdisable-") for word in argv) or tuning.function_options
        # Only the start of a tool's output is read, and GCC's notes would fill that.
        return ["/bin/sh", "-c", gcc_flags.QUIETLY, argv[0], *argv] if is_noisy else argv

    def _for_clang(self, step: Step, argv: list[str], policy: Path, notes: Path) -> list[str]:
        """Through the launcher, which knows when a policy steps aside, and hosts its network."""
        flags = []
        if step.sources:
            flags += for_compiler(
                argv, remarks.compiler_flags(notes / "remarks", SURVEY_PASSES, True)
            )
        if step.links and self._job.setting.has_lto and any("lld" in word for word in argv):
            link = [f"--lto-obj-path={notes / 'object'}", "--thinlto-jobs=1"]
            link += remarks.linker_flags(notes / "remarks-of-link", SURVEY_PASSES)
            flags += for_linker(argv, link)
        settings = f"MLCOMPOPT_POLICY={policy}", f"{WITHHELD_LOG}={notes / 'withheld'}"
        return ["env", *settings, *running.launcher(), *with_flags(argv, flags)]

    def _survey(self, step: Step, notes: Path) -> None:
        outputs = [self.sandbox.path(path) for path in step.outputs]
        if step.links:
            folders = {self.sandbox.path(step.directory), *(path.parent for path in outputs)}
            outputs = [path for folder in folders for path in folder.glob("*.ltrans.o")]
            outputs += notes.glob("object*")
        elif self._job.setting.has_lto and step.tool is Tool.GCC:
            outputs = []
        contents = (path.read_bytes() for path in sorted(outputs) if path.is_file())
        objects = [content for content in contents if content.startswith((b"\x7fELF", b"BC"))]
        is_native = any(content.startswith(b"\x7fELF") for content in objects)
        text = b"".join(path.read_bytes() for path in sorted(notes.glob("remarks*")) if is_native)
        lines = (line for path in notes.glob("withheld") for line in path.read_text().splitlines())
        withheld = {option: name for line in lines for option, name in json.loads(line).items()}
        survey = Survey.of(objects, text, withheld)
        if step.links:  # An earlier pass linked the same functions.
            self.surveys.insert(0, survey)
        elif objects or withheld:
            self.surveys.append(survey)
