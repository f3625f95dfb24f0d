"""What makes a corpus a program: `program.json`, and the link's inputs under `.link/`."""

import functools
import hashlib
import os
import posixpath
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest, read_json, write_json
from mlcompopt.toolchains.llvm.lld import Recipe
from mlcompopt.toolchains.tuning import Kind

FORMAT_VERSION = 1
FILE_NAME = "program.json"
INPUTS = ".link"


@dataclass(frozen=True)
class _Stored:
    """The keys of the file that aren't the recipe's."""

    name: str
    clang: str
    inputs: tuple[str, ...]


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
        stored, advice = read_json(path), "Extract the program again."
        records.version_of(stored, FORMAT_VERSION, path, advice)
        recipe = records.parse(Recipe, stored, path, advice)
        own = records.parse(_Stored, stored, path, advice)
        if strays := {name for name, _ in recipe.slots.values()} - {*own.inputs}:
            raise UserError(
                f'{path} is damaged: "slots" has {min(strays)!r}, and "inputs" lacks it. {advice}'
            )
        for name in own.inputs:
            if posixpath.normpath(name).startswith(("/", "../")) or "\0" in name:
                raise UserError(
                    f"{path}: the input {name[:80]!r} leads outside the corpus. {advice}"
                )
        return cls(folder, own.name, recipe, own.inputs, own.clang)


def for_kind(argv: list[str], kind: Kind) -> list[str]:
    """A module's `-cc1` arguments, changed to write the bitcode that an LTO link takes."""
    if not Kind(kind).has_lto:
        return argv
    lto = ["-emit-llvm-bc", f"-flto={kind}", "-flto-unit"]
    return [new for word in argv for new in (lto if word == "-emit-obj" else [word])]
