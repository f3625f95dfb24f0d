"""Runs steps under a policy with the build's own tools, and gathers what those tell of the code."""

import functools
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.files import file_digest
from mlcompopt.base.words import shortened
from mlcompopt.corpus.sandbox import Sandbox
from mlcompopt.corpus.steps import REARCHIVE, Product, Step
from mlcompopt.corpus.tools import Tools
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains import relaxation, scripts
from mlcompopt.toolchains.applying import apply
from mlcompopt.toolchains.archive import EMPTY, rearchive
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.invocation import Tool, program_of
from mlcompopt.toolchains.link_map import LinkMap, own_map, read_map
from mlcompopt.toolchains.llvm.channel import Advisor, Channels
from mlcompopt.toolchains.llvm.command_line import for_compiler, for_linker, with_flags
from mlcompopt.toolchains.memory import Footprint, footprint
from mlcompopt.toolchains.notes import Notes
from mlcompopt.toolchains.process import Spawner, ToolError, run_tool
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.toolchains.scripts import Applied, NetworkUse
from mlcompopt.toolchains.survey import SURVEY_PASSES, Survey

_USAGE = "--print-memory-usage"


@dataclass(frozen=True)
class Job:
    """Steps in the form that a worker on any machine with the same tools can run."""

    tools: Tools
    steps: Mapping[int, Step]
    configs: Mapping[int, Configuration]
    """The steps that must run, each with the part of the policy that reaches it."""
    files: Mapping[str, SharedFile]
    """The contents that the steps' inputs name."""
    changed: Mapping[Product, SharedFile | None] = field(default_factory=dict)
    """What other jobs have made. None stands for an object that is left out."""
    wanted: frozenset[Product] = frozenset()
    linked: Product | None = None
    """The output of the last link. That step runs in any case, and is measured."""
    ahead: SharedFile | None = None
    """An object that the last link takes first, so that its templates prevail."""
    remarks: str = ""
    """A regular expression for the passes of LLVM to hear from. `SURVEY_PASSES` gives a survey."""
    relaxation: Relaxation = field(default_factory=Relaxation)
    """What the link is expected to need."""
    cpu_limit: int | None = None


@dataclass(frozen=True)
class Link:
    """What the last link has told."""

    footprint: Footprint
    map: LinkMap
    relaxation: Relaxation
    script_words: frozenset[str]
    """Among these are the patterns by which its scripts place sections and files."""
    said: str


@dataclass(frozen=True)
class Replayed:
    outputs: Mapping[Product, bytes]
    """The wanted outputs, unless their steps didn't have to run."""
    survey: Survey
    code: Sequence[bytes]
    """The objects that an LTO link has made on its way."""
    optimized: bytes
    """With clang's full LTO, the bitcode that those were made from."""
    assembly: bytes
    """What the outliner has read, in a compile."""
    remarks: bytes
    link: Link | None


Hosts = Callable[[Applied], Sequence[Advisor]]


class Replay:
    """Runs a job in a scratch folder. `hosts` gives the advisors for a command under its policy."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        spawner: Spawner,
        network: NetworkUse | None = None,
        hosts: Hosts = lambda _: (),
    ) -> None:
        self.prefix: Sequence[str] = ()
        """Words to put before each command that isn't a compile."""
        self.link_flags: Sequence[str] = ()
        self._job, self._network, self._hosts = job, network, hosts
        self._sandbox = Sandbox(folder, job.tools.places, job.tools.environment, spawner)
        self._notes: list[Notes] = []
        self._link: Link | None = None
        self._relaxation = job.relaxation

    def run(self) -> Replayed:
        job = self._job
        made = self._run_steps()
        outputs = {product: path.read_bytes() for product, path in made.items()}
        is_surveyed = job.remarks == SURVEY_PASSES
        surveys = [notes.survey() for notes in reversed(self._notes)] if is_surveyed else []
        last = self._notes[-1] if self._notes else Notes(self._sandbox.folder / "none", [], False)
        survey = surveys[0] if len(surveys) == 1 else Survey.merged(surveys)
        remarks = b"" if is_surveyed else last.remarks()
        made_on_the_way = last.code(), last.optimized(), last.assembly()
        return Replayed(outputs, survey, *made_on_the_way, remarks, self._link)

    def _run_steps(self) -> dict[Product, Path]:
        """Runs those that must, and those with a new input. Returns their wanted outputs."""
        job, sandbox = self._job, self._sandbox
        job.tools.verify()
        (empty := sandbox.folder / "empty").write_bytes(EMPTY)
        changed = {product: file.path if file else empty for product, file in job.changed.items()}
        forced, wanted = {*job.configs, *(job.linked or ())[:1]}, dict[Product, Path]()
        for number, step in job.steps.items():
            made = ((each.path, changed.get((each.producer, each.path))) for each in step.inputs)  # type: ignore[arg-type]
            fresh = {path: file for path, file in made if file}
            if not (fresh or number in forced or not all(step.outputs.values())):
                continue
            stored = {e.path: job.files[e.digest].path for e in step.inputs if e.digest}
            sandbox.prepare(step, stored | fresh)
            try:
                self._run(number, step)
            except ToolError as error:
                if len(job.steps) == 1:
                    raise
                raise ToolError(f"{step} failed. {error}", error.output) from error
            for index, (path, digest) in enumerate(step.outputs.items()):
                if not (output := sandbox.path(path)).is_file():
                    raise ToolError(f"{step} didn't write {path}.")
                is_new = "/" in digest or not digest or file_digest(output).hex()[:32] != digest
                if is_new or (number, path) in job.wanted:  # A later step may overwrite it.
                    copy = Path(shutil.copyfile(output, sandbox.folder / f"made-{number}-{index}"))
                    changed |= {(number, path): copy} if is_new else {}
                    wanted |= {(number, path): copy} if (number, path) in job.wanted else {}
        return wanted

    def _run(self, number: int, step: Step) -> None:
        job, sandbox = self._job, self._sandbox
        if step.argv[0] == REARCHIVE:
            members = (word.partition("=")[::2] for word in step.argv[2:])
            rearchive(sandbox.path(step.argv[1]), {int(n): sandbox.path(p) for n, p in members})
            return
        argv = job.tools.resolved(sandbox.command(step, job.tools.maps_macros))
        outputs = [sandbox.path(path) for path in step.outputs]
        notes = Notes(sandbox.folder / f"notes-{number}", outputs, step.links)
        notes.folder.mkdir()
        if is_last := job.linked is not None and number == job.linked[0]:
            argv = self._measured(step, argv, notes)
        applied = Applied(argv)
        if (config := job.configs.get(number)) is not None:
            if job.remarks:
                argv = with_flags(argv, notes.flags(argv, step.tool, config, job.remarks))
            about = step.tool, str(sandbox.path(step.directory)), notes.store
            applied = apply(config, self._network, argv, *about)
            self._notes += [notes] if step.sources or config.has_lto else []
        if not step.links:
            self._execute(step, applied, notes)
            return
        texts = sandbox.scripts(step)
        attempt = functools.partial(self._attempt, step, applied, notes, texts, is_last)
        self._relaxation, said = relaxation.link_relaxed(attempt, texts.values(), self._relaxation)
        if is_last:
            self._link = self._read_link(step, applied.argv, texts, said)

    def _measured(self, step: Step, argv: list[str], notes: Notes) -> list[str]:
        """The last link's command, with a map, and with relocations if its code can't be read."""
        flags = [*self.link_flags, *([] if self._job.tools.is_decoded else ["--emit-relocs"])]
        flags += [] if own_map(argv) else [f"-Map={notes.folder / 'map'}"]
        if ahead := self._job.ahead:
            self._sandbox.place("/ahead.o", ahead.path, may_link=True)
            is_lld = argv[0] != step.argv[0] and step.argv[0].startswith("{")
            path = "ahead.o" if is_lld else str(self._sandbox.path("/ahead.o"))
            argv.insert(len(program_of(argv)), path)
        return with_flags(argv, _for_link(step, flags))

    def _attempt(
        self,
        step: Step,
        applied: Applied,
        notes: Notes,
        texts: Mapping[str, str],
        is_last: bool,
        room: Relaxation,
    ) -> str:
        for path, text in texts.items() if room.lengths else ():
            self._sandbox.write(path, relaxation.relaxed(text, room))
        notes.clear()

        def link(flags: Sequence[str]) -> str:
            argv = with_flags(applied.argv, _for_link(step, flags))
            return self._execute(step, applied._replace(argv=argv), notes)

        try:
            return link(room.flags or ([_USAGE] if is_last else []))
        except ToolError as error:
            if not re.search(f"(unrecognized|unknown).*{_USAGE}|{_USAGE}: unknown", error.output):
                raise
            return link([])  # That linker still fails if a region overflows.

    def _execute(self, step: Step, applied: Applied, notes: Notes) -> str:
        spawner = self._sandbox.spawner(step, {scripts.NOTES: str(notes.folder)})
        prefix = () if step.sources and not step.links else self.prefix

        def runnable(argv: Sequence[str]) -> Sequence[str]:
            return shortened(argv, notes.folder / "words") if step.tool else argv

        if not (advisors := self._hosts(applied)):
            said = run_tool([*prefix, *runnable(applied.argv)], self._sandbox.folder, spawner)
        else:
            with Channels(notes.folder, advisors) as channels:
                spell = for_linker if applied.decides_in_link else for_compiler
                argv = runnable(with_flags(applied.argv, spell(applied.argv, channels.flags)))
                said = run_tool(argv, self._sandbox.folder, spawner, channels.serve)
        return said.decode(errors="surrogateescape")

    def _read_link(self, step: Step, argv: list[str], texts: Mapping[str, str], said: str) -> Link:
        assert self._job.linked is not None
        path, output = (
            self._sandbox.path(step.directory) / (own_map(argv) or ""),
            self._job.linked[1],
        )
        if not self._sandbox.path(output).is_file():
            raise ToolError(f"The link didn't write {output}: {said[:500]}", said)
        if path.is_dir():  # The linker names the map after its output.
            path /= f"{Path(output).name}.map"
        if not path.is_file():
            raise ToolError(
                f"The linker wrote no map to {path.name}, so its sections can't be told."
            )
        binary, link_map = self._sandbox.path(output).read_bytes(), read_map(path.read_bytes())
        taken = footprint(binary, link_map, said, texts.values(), self._job.tools.is_bare_metal)
        words = frozenset(w for text in texts.values() for w in relaxation.words_in(text))
        return Link(taken, link_map, self._relaxation, words, said if self.link_flags else "")


def _for_link(step: Step, flags: Sequence[str]) -> list[str]:
    return [*flags] if step.tool is Tool.LINKER else [w for f in flags for w in ("-Xlinker", f)]
