"""Asks a compile or an LTO link to tell of the code that it makes, and reads what it has told."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.gcc.callees import callees_in, frames_in
from mlcompopt.toolchains.invocation import Tool, read
from mlcompopt.toolchains.llvm import remarks
from mlcompopt.toolchains.llvm.command_line import for_compiler, for_linker
from mlcompopt.toolchains.llvm.scanning import Scanner
from mlcompopt.toolchains.survey import SURVEY_PASSES, Survey


class Notes:
    """Of one step, which writes `outputs`. Most of them go to `folder`."""

    def __init__(self, folder: Path, outputs: Sequence[Path], links: bool) -> None:
        self.folder, self._outputs, self._links = folder, outputs, links
        self._argv: Sequence[str] = ()
        self._numbers = itertools.count()

    def store(self, files: Mapping[str, bytes]) -> str:
        """A `Store`."""
        (folder := self.folder / f"policy-{next(self._numbers)}").mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return str(folder)

    def flags(
        self, argv: Sequence[str], tool: Tool | None, config: Configuration, passes: str
    ) -> list[str]:
        """`passes` is a regular expression for those of LLVM whose remarks to keep."""
        self._argv = argv
        if config.gcc:
            makes_code = tool is Tool.GCC and self._links == config.has_lto
            return ["-fstack-usage"] if makes_code else []
        if not self._links:
            return for_compiler(argv, remarks.compiler_flags(self.folder / "remarks", passes, True))
        if not (config.has_lto and Scanner([*argv, *config.extra.link]).links_with_lld()):
            return []
        flags = [f"--lto-obj-path={self.folder / 'object'}", "--thinlto-jobs=1", "--threads=1"]
        flags += remarks.linker_flags(self.folder / "remarks", passes)
        if config.build is Kind.FULL and passes == SURVEY_PASSES:
            flags.append("--save-temps=precodegen")
        return for_linker(argv, flags)

    def clear(self) -> None:
        """A link may take several attempts."""
        for path in self.folder.glob("object*"):
            path.unlink()

    def code(self) -> list[bytes]:
        """The objects that an LTO link has made."""
        return self._read("object")

    def assembly(self) -> bytes:
        """What a compile has given the outliner, if it has."""
        return b"".join(self._read("assembly"))

    def remarks(self) -> bytes:
        return b"".join(self._read("remarks"))

    def optimized(self) -> bytes:
        """Empty unless the link has made its code from one module."""
        found = self._beside_outputs("*.precodegen.bc") if self._links else []
        return found[0].read_bytes() if len(found) == 1 else b""

    def survey(self) -> Survey:
        made = [] if self._links else [path.read_bytes() for path in self._outputs if path.exists()]
        objects = [each for each in [*made, *self.code()] if each.startswith((b"\x7fELF", b"BC"))]
        survey = Survey.of(objects, self.remarks())
        usage = "".join(path.read_text(errors="replace") for path in self._beside_outputs("*.su"))
        survey = dataclasses.replace(survey, frames=survey.frames or frames_in(usage))
        if not (self.folder / "graph").exists():
            return survey
        graph, sizes, digest, said = map(self._text, ("graph", "sizes", "digest", "said"))
        is_shared = not {"-fPIC", "-fpic"}.isdisjoint(self._argv)
        callees = callees_in(graph, sizes, read(self._argv).is_all_c(), is_shared)
        return dataclasses.replace(survey, callees=callees, digest=digest, is_quiet=not said)

    def _beside_outputs(self, pattern: str) -> list[Path]:
        """Those that tools name after an output."""
        stems = ((path.parent, re.sub(r"([*?[])", r"[\1]", path.stem)) for path in self._outputs)
        return sorted({path for folder, stem in stems for path in folder.glob(stem + pattern)})

    def _text(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _read(self, stem: str) -> list[bytes]:
        """An LTO link numbers a file for each part, in the order that it compiles them."""
        paths = self.folder.glob(f"{stem}*")
        ordered = sorted(paths, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))
        return [content for path in ordered if (content := path.read_bytes())]
