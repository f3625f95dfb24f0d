"""A module is a compile step. Its files are read on demand, so any corpus fits in memory."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest, read_bytes
from mlcompopt.base.words import MAX_COMMAND_BYTES
from mlcompopt.corpus.command import Command, FlagEdits, optimization_level
from mlcompopt.corpus.description import DESCRIPTION
from mlcompopt.corpus.steps import CLANG, CLANGS_DRIVER, CONTENTS, Input, Step
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.configuration import Kind, kind_of
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.llvm import bitcode

NO_EDITS, NO_FLAGS = FlagEdits(), ExtraFlags()


@dataclass(frozen=True)
class Storage:
    """Where and how the modules of a corpus are stored."""

    path: Path
    has_thinlto: bool = False
    override: tuple[str, ...] | None = None
    edits: FlagEdits = NO_EDITS
    is_linked: bool = False
    """Whether they go into a program. If not, each is compiled to machine code, without LTO."""
    is_watched: bool = False
    """Whether `edits` are for the build's own commands, and not for those of the bitcode."""

    def file(self, content: str) -> Path:
        """Where an `Input`'s content is: under its digest, or else at that path."""
        return self.path / (content if "/" in content else f"{CONTENTS}/{content}")


@dataclass(frozen=True, slots=True)
class Module:
    """One translation unit."""

    name: str
    storage: Storage = field(repr=False)
    number: int = field(default=0, compare=False, repr=False)
    """That of its step in the graph."""
    recorded: Step | None = field(default=None, compare=False, repr=False)
    """The build's own compile, if that is known."""

    @property
    def bitcode(self) -> Path | None:
        """What the front end made of it, unless it is compiled from its source."""
        if self.recorded and not self.recorded.is_split:
            return None
        return self.storage.path / f"{self.name}.bc"

    @property
    def thinlto_index(self) -> Path | None:
        return self.storage.path / f"{self.name}.thinlto.bc" if self.storage.has_thinlto else None

    @property
    def command_file(self) -> Path | None:
        """Where its bitcode's command is stored, unless the corpus overrides all commands."""
        has_own = self.bitcode and self.storage.override is None
        return self.storage.path / f"{self.name}.cmd" if has_own else None

    @property
    def files(self) -> list[Path]:
        """Those of its bitcode."""
        return [path for path in (self.bitcode, self.thinlto_index, self.command_file) if path]

    @property
    def source(self) -> str:
        """The real path of its source, or failing that its name."""
        return self.recorded.sources[0] if self.recorded else self.name

    @property
    def has_source(self) -> bool:
        return bool(self.recorded and self.recorded.inputs)

    @property
    def is_shared(self) -> bool:
        """Whether its object also goes into a program that isn't verified."""
        return bool(self.recorded and self.recorded.is_shared)

    def step(self, extra: ExtraFlags = NO_FLAGS) -> Step:
        """The compile that a trial runs. It starts at the source only if these flags need that."""
        recorded = self.recorded
        is_edited = self.storage.is_watched and self.storage.edits
        is_for_front_end = self.has_source and (is_edited or extra.is_for_front_end)
        if recorded and (is_for_front_end or not self.bitcode):
            argv = self.storage.edits.applied_to(recorded.argv)
            if not self.storage.is_linked and kind_of(argv).has_lto:
                argv.append("-fno-lto")
            return msgspec.structs.replace(recorded, argv=argv)
        if extra.needs_sources and not self.has_source:
            raise UserError(f"{extra} needs the sources. Extract the build with --build_command.")
        outputs = recorded.outputs if recorded else {"/module.o": ""}
        inputs = [Input("/module.bc", f"./{self.name}.bc")]
        if self.thinlto_index:
            inputs.append(Input("/module.thinlto.bc", f"./{self.name}.thinlto.bc"))
        kind = kind_of(extra.compile, self.build_kind()) if self.storage.is_linked else Kind.NO_LTO
        index, command = "module.thinlto.bc" if self.thinlto_index else "", self.command()
        argv = command.argv("module.bc", index, f".{next(iter(outputs))}", kind)
        argv = [CLANG if command.is_cc1 else CLANGS_DRIVER, *argv, *extra.for_bitcode]
        return Step(argv, "/", {}, inputs, outputs, tool=Tool.CLANG, sources=["/module.bc"])

    def command(self) -> Command:
        """Reads its bitcode's command line, and applies the user's edits."""
        return Command.parse(self._arguments() if self.bitcode else (), self.storage.edits)

    def flags(self) -> Sequence[str]:
        """Those of the build's own command, as far as the corpus knows them."""
        if self.recorded and self.has_source:
            return self.storage.edits.applied_to(self.recorded.argv)
        return self.command().arguments

    def level(self) -> str:
        return optimization_level(self.flags())

    def build_kind(self) -> Kind:
        """Whether the build that it came from compiled it for LTO."""
        return kind_of(self._arguments())

    def has_sections(self) -> bool:
        """Whether that build gave each function a section, for the link to drop or fold."""
        return "-ffunction-sections" in self._arguments()

    def is_c(self) -> bool:
        """By the language that its command states, or else by the name of its source."""
        words = self._arguments()
        if not (path := self.bitcode):
            return invocation.read(words).is_all_c()
        stated = [word for flag, word in itertools.pairwise(words) if flag == "-x" and word != "ir"]
        return stated[-1] in bitcode.C_LANGUAGES if stated else bitcode.is_c(path)

    def digest(self) -> str:
        """A hash of the bitcode and its index, or of the source, whatever their names."""
        digest = hashlib.sha256()
        if self.recorded and not self.bitcode:
            own = (each.digest for each in self.recorded.inputs if each.path == self.source)
            digest.update("".join(own).encode())
        for path in filter(None, (self.bitcode, self.thinlto_index)):
            _regular_size(path)
            try:
                digest.update(file_digest(path))
            except OSError as error:
                raise _unreadable(path, error.strerror) from error
        return digest.hexdigest()

    def key(self) -> tuple[object, ...]:
        """Stands for all that its compile reads."""
        if self.bitcode:
            command = self.command()
            return self.digest(), command, *map(file_digest, command.named_files())
        step = self.step()
        return step.argv, step.directory, step.environment, step.inputs

    def byte_size(self) -> int:
        """A guess at the cost of compiling it, in bytes of bitcode."""
        return _regular_size(self.bitcode) if self.bitcode else self.step().cost

    def _arguments(self) -> Sequence[str]:
        if self.recorded and not self.bitcode:
            return self.recorded.argv
        path = self.command_file
        return _read_command(path) if path else self.storage.override or ()


def _read_command(path: Path) -> list[str]:
    data = read_bytes(path, MAX_COMMAND_BYTES).rstrip(b"\0")
    if not data.strip():
        fault = "is empty"
    elif b"\0" not in data and len(data.split()) > 1:
        fault = "doesn't separate its arguments with NUL bytes"
    else:
        return os.fsdecode(data).split("\0")
    raise UserError(
        f"{path} {fault}. Extract the corpus again, or give all modules one command "
        f'with "global_command_override" in {DESCRIPTION}.'
    )


def _regular_size(path: Path) -> int:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise _unreadable(path, error.strerror) from error
    if not path.is_file():
        raise _unreadable(path, "not a regular file")
    return size


def _unreadable(path: Path, reason: str | None) -> UserError:
    return UserError(f"Can't read {path}: {reason}. `mlcompopt check` lists all such files.")
