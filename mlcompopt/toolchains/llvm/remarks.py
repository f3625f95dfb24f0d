"""What LLVM's optimisation remarks say of calls and stack frames."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

# A remark of the ML inliner has some 1,500 bytes of YAML; a parser would outlast the compile.
_HEAD = re.compile(rb"\nName: +(\w+)\n.*?Function: +([^\n]*)\n.*?- Callee: +([^\n]*)\n", re.DOTALL)
_FRAME = re.compile(rb"Function: +([^\n]*)\nArgs:\n +- NumStackBytes: +'(\d+)'")
_VALUE = re.compile(rb" +'?(-?\d+)")
_INLINED = (b"InliningSuccess", b"Inlined", b"AlwaysInline")


class Remark(NamedTuple):
    """What became of one call."""

    outcome: bytes
    caller: str
    callee: str
    text: bytes

    @property
    def inlined(self) -> bool:
        return self.outcome.startswith(_INLINED)

    def value(self, name: str) -> int | None:
        label = f"- {name}:".encode()
        at = self.text.rfind(label)
        found = _VALUE.match(self.text, at + len(label)) if at >= 0 else None
        return int(found[1]) if found else None


def compiler_flags(file: Path, passes: str, is_cc1: bool) -> list[str]:
    """Has clang write the remarks of the passes that match a regular expression."""
    flags = ["-opt-record-file", str(file), "-opt-record-passes", passes]
    flags += ["-opt-record-format", "yaml"]
    return flags if is_cc1 else [part for flag in flags for part in ("-Xclang", flag)]


def linker_flags(file: Path, passes: str) -> list[str]:
    """The same for lld, which adds a number to the name for each module of a ThinLTO link."""
    return ["--opt-remarks-filename", str(file), "--opt-remarks-passes", passes]


def calls(remarks: bytes) -> Iterator[Remark]:
    for text in remarks.split(b"\n...\n"):
        if head := _HEAD.search(text):
            yield Remark(head[1], _symbol(head[2]), _symbol(head[3]), text)


def frames(remarks: bytes) -> dict[str, int]:
    """Each function's bytes of stack."""
    return {_symbol(name): int(size) for name, size in _FRAME.findall(remarks)}


def _symbol(scalar: bytes) -> str:
    text = os.fsdecode(scalar)
    if text.startswith(("'", '"')):  # Rare, so a parser's time doesn't matter.
        text = yaml.load(text, yaml.BaseLoader)
    return text.removeprefix("\x01")
