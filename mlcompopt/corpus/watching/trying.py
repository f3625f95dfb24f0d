"""The first replay of a build: does it give the same bytes, and what do its steps really need?"""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus.extract import Rebuilt
from mlcompopt.corpus.jobs import Progress, run_all
from mlcompopt.corpus.modules import Module, Storage
from mlcompopt.corpus.replay import Job, Link, Replay
from mlcompopt.corpus.steps import CONTENTS, BuildGraph, Input, Product, Step
from mlcompopt.corpus.tools import Tools, toolchain_of
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.elf import loaded_bytes, program_size
from mlcompopt.toolchains.invocation import FOR_TOOLS
from mlcompopt.toolchains.process import Spawner, ToolError, spawn
from mlcompopt.toolchains.survey import SURVEY_PASSES
from mlcompopt.tracing import fence
from mlcompopt.tracing.recorder import store_content

_TRACE = ("--trace", "--trace")
_LONGEST_OUTPUT = 1 << 16


class _Mismatch(Exception):
    """Says why a replay doesn't give the build's own bytes."""


class FirstReplay:
    """It completes the graph of the corpus in `folder`: its surveys, and its `obstacle` if any."""

    def __init__(
        self, graph: BuildGraph, folder: Path, workers: int | None, progress: Progress | None
    ) -> None:
        self._graph, self._storage = graph, Storage(folder, is_linked=True)
        self._workers, self._progress = workers, progress
        toolchain = toolchain_of(graph)
        self._tools, self._own = (
            Tools.of(graph, toolchain),
            toolchain.empty_policy(graph.kind).config,
        )
        self._environments = [dict(step.environment) for step in graph.steps]
        self._made: dict[Product, bytes] = {}
        self._link: Link | None = None

    def run(self) -> Rebuilt:
        graph = self._graph
        assert graph.linked is not None
        number, path = graph.linked
        if not self._stored(graph.linked).startswith(b"\x7fELF"):
            raise UserError(
                f"{graph.steps[number]} makes no ELF file. Link to ELF, and make the image from "
                "that."
            )
        if reason := self._attempt(()):
            reason = self._mend(reason)
        if self._link is None:
            raise UserError(
                f"The steps of {graph.name} can't be run outside its tree: {reason}\nWithout that, "
                f"no guard can read {os.path.basename(path)}. Have those steps name their files by "
                "relative paths."
            )
        graph.obstacle = graph.obstacle or reason or ""
        self._leave_out_unused(self._link.said)
        taken = self._link.footprint
        overflow = {each.name: each.overflow for each in taken.usage if each.overflow}
        name, about = os.path.basename(graph.program), (graph.obstacle, graph.late_failure)
        own = program_size(self._stored(graph.linked))
        return Rebuilt(name, graph.kind, taken.size, own, overflow, [], *about)

    def _mend(self, reason: str) -> str | None:
        """Looks for the variables that are needed, and tries the sources in place of bitcode."""
        names = sorted(
            {n for each in self._environments for n in each if not FOR_TOOLS.fullmatch(n)}
        )
        if names and not self._attempt(names):
            needed, chunk = names, len(names)
            while chunk := chunk // 2:
                for start in reversed(range(0, len(needed), chunk)):
                    fewer = needed[:start] + needed[start + chunk :]
                    needed = needed if not fewer or self._attempt(fewer) else fewer
            return self._attempt(needed)
        split = [step for step in self._graph.steps if step.is_split]
        for step in split:
            step.is_split = False
        if split and not self._attempt(()):
            for step in split:
                self._remove_bitcode(step)
            return None
        for step in split:
            step.is_split = True
        return self._attempt(()) if names or split else reason

    def _attempt(self, variables: Collection[str]) -> str | None:
        """Replays with these further variables. Says why that fails, if it does."""
        graph, self._made, self._link = self._graph, {}, None
        for step, known in zip(graph.steps, self._environments, strict=True):
            kept = (name for name in known if name in variables or FOR_TOOLS.fullmatch(name))
            step.environment = {name: known[name] for name in kept}
        try:
            modules = [number for number, step in enumerate(graph.steps) if step.module]
            run_all(self._compile, modules, self._workers, self._progress)
            self._replay(linking := graph.steps_to_link)
            if not graph.obstacle:
                self._replay({n: step for n, step in graph.later_steps.items() if n not in linking})
                self._compare()
        except _Mismatch as error:
            return str(error)
        return None

    def _compile(self, number: int, spawner: Spawner) -> None:
        recorded = self._graph.steps[number]
        step = Module(recorded.module, self._storage, number, recorded).step()
        job = self._job({number: step})
        job = dataclasses.replace(
            job, configs={number: self._own.surveying()}, remarks=SURVEY_PASSES
        )
        with scratch_folder() as folder:
            try:
                replayed = Replay(job, folder, spawner).run()
            except ToolError as error:
                raise _Mismatch(f"{recorded} failed. {error}") from error
        self._note(replayed.outputs)
        contents = self._storage.path / CONTENTS
        recorded.survey = store_content(replayed.survey.to_bytes(), contents)
        for (_, path), content in replayed.outputs.items():
            if not recorded.outputs[path]:  # The build's own was a temporary file.
                recorded.outputs[path] = digest = store_content(content, contents)
                self._reconnect((number, path), Input(path, digest, number))

    def _replay(self, steps: Mapping[int, Step]) -> None:
        """Runs all of these, and stops one that would touch the real build's files."""
        graph = self._graph
        forced = dict.fromkeys(steps, self._own)
        with scratch_folder() as folder:
            products = (path for step in graph.steps for path in step.outputs)
            listing = "\0".join([graph.commands.directory, *products])
            (folder / "products").write_bytes(os.fsencode(listing))
            changed = {}
            for index, (product, content) in enumerate(self._made.items()):
                (folder / f"made-{index}").write_bytes(content)
                changed[product] = SharedFile(folder / f"made-{index}")
            job = dataclasses.replace(self._job(steps), configs=forced, changed=changed)
            replay = Replay(job, folder, spawn)
            replay.prefix, replay.link_flags = fence.command(folder / "products"), _TRACE
            try:
                replayed = replay.run()
            except ToolError as error:
                step, _, _ = str(error).partition(" failed. ")
                _, refused, path = error.output.partition(fence.REFUSAL)
                step = step if steps.keys() - [*steps][:1] else str(next(iter(steps.values())))
                reason = f"{step} has the path {path.strip()} written into it"
                raise _Mismatch(reason if refused else str(error)) from error
        self._note(replayed.outputs)
        self._link = replayed.link or self._link

    def _note(self, outputs: Mapping[Product, bytes]) -> None:
        self._made |= {p: content for p, content in outputs.items() if content != self._stored(p)}

    def _job(self, steps: Mapping[int, Step]) -> Job:
        digests = {each.digest for step in steps.values() for each in step.inputs if each.digest}
        linked = self._graph.linked
        return Job(
            self._tools,
            steps,
            {},
            {digest: SharedFile(self._storage.file(digest)) for digest in digests},
            wanted=frozenset(
                (number, path) for number, step in steps.items() for path in step.outputs
            ),
            linked=linked if linked and linked[0] in steps else None,
        )

    def _compare(self) -> None:
        """Finds the first step that gave something else, and whether it does so every time."""
        graph = self._graph
        if graph.image is None or not self._differs(graph.image):
            return
        product = number, path = next(each for each in sorted(self._made) if self._differs(each))
        step, first = graph.steps[number], self._made.pop(product)
        if step.module:
            self._compile(number, spawn)
        else:
            self._replay({number: step})
        again = self._made.get(product, b"")
        if _essence(again) == _essence(first):
            raise _Mismatch(f"{step} gives another {path} when it runs in another folder")
        if again and len(again) != len(first):
            raise UserError(
                f"The build isn't repeatable: {step} writes another {path}, of another size, each "
                "time. Make that step give the same result from the same inputs."
            )
        raise _Mismatch(f"{step} isn't repeatable: it writes another {path} each time")

    def _differs(self, product: Product) -> bool:
        stored = self._stored(product)
        return product in self._made and _essence(stored) != _essence(self._made[product])

    def _stored(self, product: Product) -> bytes:
        digest = self._graph.steps[product[0]].outputs[product[1]]
        return self._storage.file(digest).read_bytes() if digest else b""

    def _leave_out_unused(self, trace: str) -> None:
        """A member of a library that the link doesn't take is no part of the program."""
        graph = self._graph
        links = [step for step in graph.steps if step.links]
        if len(trace) >= _LONGEST_OUTPUT // 2 or links[1:] or graph.obstacle:
            return
        users = {(e.producer, e.path): step for step in graph.steps for e in step.inputs}
        for number, step in enumerate(graph.steps):
            path, digest = next(iter(step.outputs.items()))
            user = users.get((number, path))
            is_member = user is not None and user.argv[0].endswith(("ar", "zig")) and not user.links
            is_named = any(path == each.path for each in links[0].inputs)
            is_unused = not re.search(rf"[\s/()]{re.escape(os.path.basename(path))}", f" {trace}")
            is_last = sum(bool(each.module) for each in graph.steps) == 1 if is_unused else False
            if step.module and is_member and is_unused and not (is_named or is_last):
                self._remove_bitcode(step)
                step.module, step.inputs = "", []
                self._reconnect((number, path), Input(path, digest))

    def _reconnect(self, product: Product, replacement: Input) -> None:
        for step in self._graph.steps:
            step.inputs = [
                replacement if (e.producer, e.path) == product else e for e in step.inputs
            ]

    def _remove_bitcode(self, step: Step) -> None:
        step.is_split = False
        for suffix in (".bc", ".cmd"):
            (self._storage.path / f"{step.module}{suffix}").unlink(missing_ok=True)


def _essence(content: bytes) -> object:
    """Symbols, debug information and the dates in a library don't reach the image."""
    if content.startswith((b"!<arch>", b"!<thin>", b"BC\xc0\xde")):
        return None
    return loaded_bytes(content) if content.startswith(b"\x7fELF") else content
