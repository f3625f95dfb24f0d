"""What makes a corpus a program: `program.json`, and the link's inputs under `.link/`."""

import functools
import hashlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest, read_json, write_json
from mlcompopt.base.records import version_of
from mlcompopt.toolchains.llvm.lld import Recipe
from mlcompopt.toolchains.tuning import Kind

FORMAT_VERSION = 1
FILE_NAME = "program.json"
INPUTS = ".link"


@dataclass(frozen=True)
class Program:
    """The link of a corpus's modules. The stored inputs hold each module's plain object."""

    folder: Path
    name: str
    recipe: Recipe
    inputs: tuple[str, ...]
    clang: str
    """The `--clang_path` that it was extracted with."""

    @property
    def files(self) -> dict[str, Path]:
        return {name: self.folder / INPUTS / name for name in self.inputs}

    @functools.cached_property
    def digest(self) -> str:
        """Stands for the link's arguments and the content of all its inputs."""
        state = hashlib.sha256(ascii(self.recipe).encode())
        for path in self.files.values():
            state.update(file_digest(path))
        return state.hexdigest()

    def save(self) -> None:
        own = {"name": self.name, "clang": self.clang, "inputs": self.inputs}
        write_json(
            self.folder / FILE_NAME, {"version": FORMAT_VERSION, **own, **asdict(self.recipe)}
        )

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """The link of the corpus in `folder`, if it has one."""
        path = folder / FILE_NAME
        if not os.path.lexists(path):
            return None
        stored = read_json(path)
        try:
            version_of(stored, FORMAT_VERSION, path, "")
            inputs = tuple(map(_inside, stored["inputs"]))
            return cls(folder, str(stored["name"]), _recipe(stored), inputs, str(stored["clang"]))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is damaged: {cause}. Extract the program again.") from error


def for_kind(argv: list[str], kind: Kind) -> list[str]:
    """A module's `-cc1` arguments, changed to write the bitcode that an LTO link takes."""
    if not kind.has_lto:
        return argv
    lto = ["-emit-llvm-bc", f"-flto={kind}", "-flto-unit"]
    return [new for word in argv for new in (lto if word == "-emit-obj" else [word])]


def _recipe(stored: Mapping[str, Any]) -> Recipe:
    slots = {
        module: (name, None if member is None else int(member))
        for module, (name, member) in stored["slots"].items()
    }
    if stored["kind"] not in list(Kind) or not {s[0] for s in slots.values()} <= {
        *stored["inputs"]
    }:
        raise ValueError("its kind or its slots are unknown")
    overflow = {region: int(size) for region, size in stored["overflow"].items()}
    return Recipe(tuple(map(str, stored["arguments"])), Kind(stored["kind"]), slots, overflow)


def _inside(name: str) -> str:
    if posixpath.normpath(name).startswith(("/", "../")) or "\0" in name:
        raise ValueError(f"the input {name[:80]!r} leads outside the corpus")
    return name
