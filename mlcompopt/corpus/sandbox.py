"""Runs steps in a scratch folder, where each file has its own name and place."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlcompopt.corpus.steps import Places, Step
from mlcompopt.toolchains import relaxation
from mlcompopt.toolchains.invocation import Tool, arguments_of, program_of, tool_of
from mlcompopt.toolchains.process import Process, Spawner

# A path in one of these goes into the program as text, and is not opened.
_KEPT_AS_TEXT = re.compile(r"-D|(-Wl,)?--?(rpath(?!-link)|soname|dynamic-linker)|-Wl,-R")
_BEFORE_TEXT = ("-D", "-rpath", "-Wl,-rpath", "-soname", "-dynamic-linker")
_DISCARDING = re.compile(
    r"-s|--strip-all|-x|--discard-all|--?retain-symbols-file(=.*)?|--thinlto-cache-dir=.*"
)
"""These hide symbols, or the code that an LTO link makes."""
_NEVER_WRITTEN = (".h", ".hh", ".hpp", ".inc", ".c", ".cc", ".cpp", ".bc", ".o", ".a", ".so")


class Sandbox:
    def __init__(
        self, folder: Path, places: Places, environment: Mapping[str, str], spawner: Spawner
    ) -> None:
        self.folder, self._environment, self._spawner = folder, environment, spawner
        self._mirror = os.path.realpath(folder / "tree")
        self._installed = tuple(os.path.join(prefix, "") for prefix in places.installed)
        self._placed: dict[str, Path] = {}
        roots = "|".join(map(re.escape, places.roots)) or "(?!)"
        self._paths = re.compile(rf"(^-\w+|(?<![\w./+-]))(?=(?:{roots})(?![\w.+-]))")
        (folder / "tmp").mkdir(parents=True)
        for prefix in places.installed:
            self._link(prefix, prefix)

    def path(self, path: str) -> Path:
        return Path(self._mirror + path)

    def place(self, path: str, source: Path, may_link: bool = False) -> None:
        """With `may_link`, the step must not write to it."""
        if self._placed.get(path) == source:
            return
        target = self.path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if may_link:
                os.link(source.resolve(), target)
        if not target.exists():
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
            self.path(path).parent.mkdir(parents=True, exist_ok=True)
            self.path(path).unlink(missing_ok=True)
        for path, source in inputs.items():
            is_only_read = step.tool and path.endswith(_NEVER_WRITTEN) and path not in step.outputs
            if not step.tool and path.endswith(_NEVER_WRITTEN) and self._is_linked(path):
                del self._placed[path]
            self.place(path, source, bool(is_only_read))
        for path in step.outputs:
            self._placed.pop(path, None)

    def command(self, step: Step, maps_macros: bool) -> list[str]:
        """The step's command as it runs in here. A link keeps its symbols.

        `maps_macros` says that the compiler has `-fmacro-prefix-map`. The build's own maps prevail.
        """
        if step.argv[0].startswith("{"):  # It names its files from its own folder.
            return list(step.argv)
        argv, previous = list[str](), ""
        for word in step.argv:
            is_text = step.tool and (_KEPT_AS_TEXT.match(word) or previous in _BEFORE_TEXT)
            is_installed = not argv and word.startswith(self._installed)
            argv.append(word if is_text or is_installed else self._moved(word))
            previous = previous if word == "-Xlinker" else word
        if step.sources:
            at = len(program_of(argv)) + ("-cc1" in argv[1:3])
            sorts = ("debug", "macro") if maps_macros else ("debug",)
            argv[at:at] = (f"-f{sort}-prefix-map={self._mirror}/=/" for sort in sorts)
        return list(_with_symbols(argv)) if step.links else argv

    def spawner(self, step: Step, more: Mapping[str, str]) -> Spawner:
        """Starts a program with the step's folder, environment and streams, and `more`
        variables.
        """
        own = {name: self._moved(value) for name, value in step.environment.items()}
        own |= {
            "LANGUAGE": "C",
            "PWD": str(self.path(step.directory)),
            "TMPDIR": str(self.folder / "tmp"),
            **more,
        }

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

    def scripts(self, step: Step) -> dict[str, str]:
        """The text of the linker scripts of a link that has been prepared."""
        sources = {each.path for each in step.inputs if each.path in step.sources}
        paths = (each.path for each in step.inputs if each.path not in sources)
        texts = ((path, relaxation.script_text(path, self.path(path))) for path in paths)
        return {path: text for path, text in texts if text}

    def _is_linked(self, path: str) -> bool:
        return path in self._placed and self.path(path).stat().st_nlink > 1

    def _moved(self, text: str) -> str:
        return self._paths.sub(lambda match: match[0] + self._mirror, text)

    def _link(self, path: str, target: str) -> None:
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).symlink_to(target)


def _with_symbols(argv: Sequence[str]) -> Iterator[str]:
    """The driver's own `-x` names a language, and the linker's discards symbols."""
    is_driver, is_value = tool_of(argv) is not Tool.LINKER, False
    for word, *value in arguments_of(argv) if is_driver else ([each] for each in argv):
        parts = (
            word.split(",")[1:] if word.startswith("-Wl,") else value if word == "-Xlinker" else []
        )
        kept = []
        for part in parts or ([] if is_driver and word != "-s" else [word]):
            if not (is_value or _DISCARDING.fullmatch(part)):
                kept.append(part)
            is_value = part.endswith("retain-symbols-file")
        if word.startswith("-Wl,"):
            yield from [",".join(["-Wl", *kept])] if kept else ()
        elif kept or (is_driver and word not in ("-s", "-Xlinker")):
            yield from (word, *value)
