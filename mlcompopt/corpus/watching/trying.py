"""The first replay of a watched build: does it give the same bytes, and what are its limits?"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.watching.sandbox import Sandbox, replay
from mlcompopt.corpus.watching.steps import Product, Step, WatchedBuild
from mlcompopt.toolchains import invocation, linker_script, memory
from mlcompopt.toolchains.gcc.callees import survey_callees
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.process import ToolError, spawn
from mlcompopt.toolchains.tracing import fence

_log = logging.getLogger(__name__)


class FirstReplay:
    """It fills in the build's `obstacle`, `callees` and `layout`."""

    def __init__(self, build: WatchedBuild, store: Path, scratch: Path) -> None:
        self._build, self._store, self._scratch = build, store, scratch
        products = {path for step in build.steps for path in step.outputs}
        listing = "\0".join([build.commands.directory, *products])
        (scratch / "products").write_bytes(os.fsencode(listing))

    def run(self, workers: int, progress: Progress | None) -> None:
        build = self._build
        compiles = [number for number, step in enumerate(build.steps) if step.sources]
        changed: dict[Product, Path] = {}
        pool = ThreadPoolExecutor(workers)
        try:
            layout = pool.submit(self._find_layout)
            for done, found in enumerate(pool.map(self._compile, compiles), 1):
                changed |= found
                if progress:
                    progress(done, len(compiles))
            layout.result()
        finally:
            pool.shutdown(cancel_futures=True)
        build.callees = dict(sorted(build.callees.items()))
        if not build.obstacle:
            rest = {n: step for n, step in enumerate(build.steps) if not step.is_independent}
            changed = self._replay(rest, changed)
        if not build.obstacle and self._differs(build.image, changed):
            self._explain(changed)

    def _compile(self, number: int) -> dict[Product, Path]:
        build, step = self._build, self._build.steps[number]
        if step.tool is Tool.GCC and not step.stdin:
            with self._sandbox(step) as sandbox:
                argv = sandbox.command(step)
                for word in invocation.read(argv).sources:
                    path = sandbox.original(step, word)
                    if path in step.sources:
                        build.callees[build.name_of(path)] = survey_callees(
                            argv, word, sandbox.folder, lambda each: sandbox.run(step, each)
                        )
        return self._replay({number: step}, {}) if step.is_independent else {}

    def _replay(
        self, steps: Mapping[int, Step], changed: Mapping[Product, Path]
    ) -> dict[Product, Path]:
        build = self._build
        sandbox = self._new_sandbox()

        def run(number: int) -> None:
            step = steps[number]
            argv = sandbox.command(step)
            if not step.is_independent:
                argv[:0] = fence.command(self._scratch / "products")
            if step.links:
                sandbox.link(step, lambda more: sandbox.run(step, argv + more), build.relaxation)
            else:
                sandbox.run(step, argv)

        try:
            return replay(sandbox, steps, self._store.joinpath, changed, steps, run)
        except ToolError as error:
            step, _, _ = str(error).partition(" failed. ")
            _, refused, path = error.output.partition(fence.REFUSAL)
            reason = f"{step} has the path {path.strip()} written into it" if refused else error
            build.obstacle = build.obstacle or str(reason)
            return {}
        finally:
            sandbox.empty()

    def _differs(self, product: Product, changed: Mapping[Product, Path]) -> bool:
        if product not in changed:
            return False
        old = self._store / self._build.steps[product[0]].outputs[product[1]]
        return not old.is_file() or _essence(old) != _essence(changed[product])

    def _explain(self, changed: Mapping[Product, Path]) -> None:
        """Finds the first step that gave something else, and whether it does so every time."""
        build = self._build
        product = next(each for each in sorted(changed) if self._differs(each, changed))
        number, path = product
        step = build.steps[number]
        before = {each: file for each, file in changed.items() if each[0] < number}
        again = self._replay({number: step}, before).get(product)
        if again and _essence(again) == _essence(changed[product]):
            build.obstacle = f"{step} gives another {path} when it runs in another folder"
        elif again and again.stat().st_size != changed[product].stat().st_size:
            raise UserError(
                f"The build isn't repeatable: {step} writes another {path}, of another size, each "
                "time. Make that step give the same result from the same inputs."
            )
        else:
            build.obstacle = f"{step} isn't repeatable: it writes another {path} each time"

    def _find_layout(self) -> None:
        build = self._build
        number, path = build.linked
        step = build.steps[number]
        binary = (self._store / step.outputs[path]).read_bytes()
        if binary[:4] != b"\x7fELF":
            raise UserError(f"{step} makes no ELF file. Link to ELF, and make the image from that.")
        names: list[str] = []
        with self._sandbox(step) as sandbox:
            for script, text in sandbox.scripts(step).items():
                if not names and (names := linker_script.region_names(text)):
                    sandbox.write(script, text.encode("latin-1") + linker_script.asking_for(names))
            argv = sandbox.command(step)
            if not step.tool or not names:
                build.layout = memory.layout_of(binary, [], build.relaxation)
                return
            try:
                sandbox.link(step, lambda more: sandbox.run(step, argv + more), build.relaxation)
                binary = sandbox.path(path).read_bytes()
            except (ToolError, FileNotFoundError) as error:
                _log.warning("The linker doesn't say where its memory regions lie: %s", error)
        build.layout = memory.layout_of(binary, names, build.relaxation)

    def _new_sandbox(self) -> Sandbox:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        return Sandbox(folder, self._build.places, self._build.commands.environment, spawn)

    @contextlib.contextmanager
    def _sandbox(self, step: Step) -> Iterator[Sandbox]:
        """With the step's inputs as they were in the watched build."""
        sandbox = self._new_sandbox()
        sandbox.prepare(step, {e.path: self._store / e.digest for e in step.inputs if e.digest})
        yield sandbox
        sandbox.empty()


def _essence(path: Path) -> object:
    """Symbols, debug information and the dates in a library don't reach the image."""
    content = path.read_bytes()
    if content.startswith((b"!<arch>", b"!<thin>", b"BC\xc0\xde")):
        return None
    return memory.loaded_bytes(content) if content.startswith(b"\x7fELF") else content
