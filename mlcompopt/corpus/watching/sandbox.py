"""Runs steps of a watched build in a scratch folder, where each file has its own name and place."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlcompopt.base.files import file_digest
from mlcompopt.corpus.watching.steps import Places, Product, Step
from mlcompopt.toolchains import linker_script
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.process import Process, Spawner, ToolError, run_tool

# A path in one of these goes into the program as text, and is not opened.
_KEPT_AS_TEXT = re.compile(r"-D|(-Wl,)?--?(rpath(?!-link)|soname|dynamic-linker)|-Wl,-R")
_BEFORE_TEXT = ("-D", "-rpath", "-Wl,-rpath", "-soname", "-dynamic-linker")
_STRIPPING = ("-s", "--strip-all")


class Sandbox:
    def __init__(
        self, folder: Path, places: Places, environment: Mapping[str, str], spawner: Spawner
    ) -> None:
        self.folder, self._environment, self._spawner = folder, environment, spawner
        self._mirror = os.path.realpath(folder / "tree")
        self._installed = tuple(os.path.join(prefix, "") for prefix in places.installed)
        self._placed: dict[str, Path] = {}
        roots = "|".join(map(re.escape, places.roots))
        self._paths = re.compile(rf"(^-\w+|(?<![\w./+-]))(?=(?:{roots})(?![\w.+-]))")
        (folder / "tmp").mkdir(parents=True)
        for prefix in places.installed:
            self._link(prefix, prefix)

    def path(self, path: str) -> Path:
        return Path(self._mirror + path)

    def original(self, step: Step, word: str) -> str:
        """The real path in the user's tree of a file that the step's command names in here."""
        return os.path.realpath(self.path(step.directory) / word).removeprefix(self._mirror)

    def empty(self) -> None:
        """Only the outputs that `replay` has returned stay."""
        shutil.rmtree(self._mirror, ignore_errors=True)

    def place(self, path: str, source: Path) -> None:
        if self._placed.get(path) != source:
            self.write(path, source.read_bytes())
            self._placed[path] = source

    def write(self, path: str, content: bytes) -> None:
        self._placed.pop(path, None)
        target = self.path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        with open(target, "wb", opener=lambda name, flags: os.open(name, flags, 0o755)) as file:
            file.write(content)

    def prepare(self, step: Step, inputs: Mapping[str, Path]) -> None:
        for link, target in step.symlinks.items():
            if not os.path.lexists(self.path(link)):
                self._link(link, self._mirror + target if self._paths.match(target) else target)
        for folder in (step.directory, *step.folders):
            self.path(folder).mkdir(parents=True, exist_ok=True)
        for path in step.outputs:
            self._placed.pop(path, None)
            self.path(path).unlink(missing_ok=True)
        for path, source in inputs.items():
            self.place(path, source)
        for path in step.outputs:
            self._placed.pop(path, None)

    def command(self, step: Step) -> list[str]:
        """The step's command as it runs in here. A link keeps its symbols."""
        argv, previous = list[str](), ""
        for word in step.argv:
            is_text = step.tool and (_KEPT_AS_TEXT.match(word) or previous in _BEFORE_TEXT)
            is_installed = not argv and word.startswith(self._installed)
            argv.append(word if is_text or is_installed else self._moved(word))
            previous = previous if word == "-Xlinker" else word
        if step.tool in (Tool.GCC, Tool.CLANG) and "-cc1" not in argv[1:3]:
            at = 2 if argv[1:2] == ["clang"] else 1
            argv.insert(at, f"-ffile-prefix-map={self._mirror}/=/")
        return list(_unstripped(argv)) if step.links else argv

    def spawner(self, step: Step) -> Spawner:
        """Starts a program with the step's folder, environment and streams."""
        own = {name: self._moved(value) for name, value in step.environment.items()}
        own |= {"PWD": str(self.path(step.directory)), "TMPDIR": str(self.folder / "tmp")}

        @contextlib.contextmanager
        def spawn(argv: Sequence[str], **options: Any) -> Iterator[Process]:
            with contextlib.ExitStack() as stack:
                for name, path, mode in (
                    ("stdin", step.stdin, "rb"),
                    ("stdout", step.stdout, "ab"),
                ):
                    if path:
                        self.path(path).parent.mkdir(parents=True, exist_ok=True)
                        options[name] = stack.enter_context(open(self.path(path), mode))
                options |= {"cwd": own["PWD"], "env": {**os.environ, **self._environment, **own}}
                yield stack.enter_context(self._spawner(argv, **options))

        return spawn

    def run(self, step: Step, argv: Sequence[str]) -> bytes:
        return run_tool(argv, self.folder, self.spawner(step))

    def scripts(self, step: Step) -> dict[str, str]:
        """The text of the linker scripts of a link that has been prepared."""
        paths = (each.path for each in step.inputs if each.digest)
        texts = ((path, linker_script.script_text(path, self.path(path))) for path in paths)
        return {path: text for path, text in texts if text}

    def link(
        self, step: Step, run: Callable[[list[str]], object], relaxation: Relaxation
    ) -> Relaxation:
        """Has `run` link with more flags, relaxed as far as it must be. Returns how far that is."""
        scripts = self.scripts(step)
        flag = linker_script.LENIENT if step.tool is Tool.LINKER else f"-Wl,{linker_script.LENIENT}"

        def attempt(relaxation: Relaxation) -> None:
            for path, text in scripts.items() if relaxation else ():
                self.write(path, linker_script.relaxed(text, relaxation))
            run([flag] if relaxation else [])

        return linker_script.link_relaxed(attempt, scripts.values(), relaxation)

    def _moved(self, text: str) -> str:
        return self._paths.sub(lambda match: match[0] + self._mirror, text)

    def _link(self, path: str, target: str) -> None:
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).symlink_to(target)


def replay(
    sandbox: Sandbox,
    steps: Mapping[int, Step],
    stored: Callable[[str], Path],
    changed: Mapping[Product, Path],
    forced: Collection[int],
    run: Callable[[int], object],
) -> dict[Product, Path]:
    """Runs the steps that are `forced` or have an input that isn't the watched build's.

    `stored` finds a content by its digest. Returns `changed` and the outputs that differ now.
    """
    changed = dict(changed)
    for number, step in steps.items():
        fresh = {
            each.path: changed[each.producer, each.path]
            for each in step.inputs
            if each.producer is not None and (each.producer, each.path) in changed
        }
        if not (fresh or number in forced or not all(step.outputs.values())):
            continue
        inputs = {each.path: fresh.get(each.path) or stored(each.digest) for each in step.inputs}
        sandbox.prepare(step, inputs)
        try:
            run(number)
        except ToolError as error:
            raise ToolError(f"{step} failed. {error}", error.output) from error
        for index, (path, digest) in enumerate(step.outputs.items()):
            if not sandbox.path(path).is_file():
                raise ToolError(f"{step} didn't write {path}.")
            if file_digest(sandbox.path(path)).hex()[:32] != digest:
                changed[number, path] = sandbox.folder / f"output-{number}-{index}"
                shutil.copyfile(sandbox.path(path), changed[number, path])
    return changed


def _unstripped(argv: Sequence[str]) -> Iterator[str]:
    for previous, word in zip(["", *argv], argv, strict=False):
        if word.startswith("-Wl,"):
            word = ",".join(part for part in word.split(",") if part not in _STRIPPING)
        if word != "-Wl" and (word not in _STRIPPING or previous == "-Xlinker"):
            yield word
