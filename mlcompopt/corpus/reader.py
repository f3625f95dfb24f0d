"""Opens a corpus. Only its description is read at once; a module's files are read on demand."""

import contextlib
import difflib
import hashlib
import itertools
import os
import posixpath
import reprlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import file_digest, read_bytes, read_json
from mlcompopt.base.words import MAX_COMMAND_BYTES
from mlcompopt.corpus.command import Command, FlagEdits
from mlcompopt.corpus.program import Program
from mlcompopt.corpus.watching import steps
from mlcompopt.corpus.watching.steps import WatchedBuild
from mlcompopt.toolchains.llvm.bitcode import C_LANGUAGES, is_c
from mlcompopt.toolchains.tuning import Kind, kind_of

DESCRIPTION = "corpus_description.json"
MAX_MODULES = 2_000_000
MAX_NAME_LENGTH = 4096

_NO_EDITS = FlagEdits()


@dataclass(frozen=True)
class Layout:
    """What all modules of a corpus share."""

    path: Path
    has_thinlto: bool = False
    override: tuple[str, ...] | None = None
    edits: FlagEdits = _NO_EDITS
    program: Program | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Module:
    """One translation unit. It holds names only, so a corpus of any size fits in memory."""

    name: str
    layout: Layout = field(repr=False)

    @property
    def bitcode(self) -> Path:
        return self.layout.path / f"{self.name}.bc"

    @property
    def thinlto_index(self) -> Path | None:
        return self.layout.path / f"{self.name}.thinlto.bc" if self.layout.has_thinlto else None

    @property
    def command_file(self) -> Path | None:
        """Where the command is stored, unless the corpus overrides all commands."""
        return self.layout.path / f"{self.name}.cmd" if self.layout.override is None else None

    def command(self) -> Command:
        """Reads the module's command line and applies the user's edits."""
        return Command.parse(self._arguments(), self.layout.edits)

    def build_kind(self) -> Kind:
        """Whether the build that it came from compiled it for LTO."""
        return kind_of(self._arguments())

    def has_sections(self) -> bool:
        """Whether that build gave each function a section, for the link to drop or fold."""
        return "-ffunction-sections" in self._arguments()

    def is_c(self) -> bool:
        """By the language that its command states, or else by the name of its source."""
        words = self._arguments()
        stated = [word for flag, word in itertools.pairwise(words) if flag == "-x" and word != "ir"]
        return stated[-1] in C_LANGUAGES if stated else is_c(self.bitcode)

    def _arguments(self) -> Sequence[str]:
        path = self.command_file
        return _read_command(path) if path else self.layout.override or ()

    def digest(self) -> str:
        """A hash of the bitcode and its index, whatever their names."""
        digest = hashlib.sha256()
        for path in filter(None, (self.bitcode, self.thinlto_index)):
            _regular_size(path)
            try:
                digest.update(file_digest(path))
            except OSError as error:
                raise _unreadable(path, error.strerror) from error
        return digest.hexdigest()

    def byte_size(self) -> int:
        """The size of the bitcode, which is a fair guess at the cost of compiling it."""
        return _regular_size(self.bitcode)


@dataclass(frozen=True)
class Corpus:
    """A folder of modules. `ignored` has the listed names that are repeats or ThinLTO indexes."""

    layout: Layout
    modules: Sequence[Module] = field(repr=False, hash=False)
    ignored: Sequence[str] = field(default=(), repr=False, hash=False)
    watched: WatchedBuild | None = field(default=None, repr=False, compare=False)
    """A watched build has steps in place of modules."""

    @property
    def path(self) -> Path:
        return self.layout.path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def program(self) -> Program | None:
        """The link of its modules, if that was extracted too."""
        return self.layout.program

    @property
    def program_name(self) -> str:
        """Empty unless it is a real program."""
        if self.watched:
            return os.path.basename(self.watched.program)
        return self.program.name if self.program else ""

    @property
    def kind(self) -> Kind:
        """The kind of build that it stands for."""
        if self.watched:
            return self.watched.kind
        if self.program:
            return self.program.recipe.kind
        return Kind.THIN if self.layout.has_thinlto else Kind.NO_LTO

    @property
    def triple(self) -> str:
        """The target of the first module whose command can be read."""
        for module in self.modules:
            with contextlib.suppress(UserError):
                return module.command().triple
        return self.watched.target if self.watched else ""


def open_corpus(path: Path, edits: FlagEdits = _NO_EDITS, watched: bool = False) -> Corpus:
    """Opens the corpus in the folder `path`, or raises a `UserError` that says what is wrong.

    `watched` says that a watched build will do too.
    """
    root = Path(os.path.abspath(path))
    if root.name == DESCRIPTION:
        root = root.parent
    if watched and (build := steps.load(root)):
        return Corpus(Layout(root), (), watched=build)
    if os.path.lexists(root / steps.FILE_NAME):
        raise UserError(
            f"{root} is a watched build, which has no bitcode. Give it to `shrink` or `evaluate`, "
            "or extract the build with --compile_commands."
        )
    source = root / DESCRIPTION
    if not os.path.lexists(source):
        fault = f"has no {DESCRIPTION}" if os.path.isdir(root) else "is not a folder"
        raise UserError(
            f"{root} {fault}. Give the folder of a corpus, or make one with `mlcompopt extract`."
        )
    description = read_json(source)
    listed = description.get("modules") if isinstance(description, dict) else None
    if not isinstance(listed, list) or not listed:
        raise UserError(f'{source} lists no modules. It needs "modules": a list of their names.')
    if len(listed) > MAX_MODULES:
        raise UserError(
            f"{source} lists {len(listed):,} modules, past the limit of {MAX_MODULES:,}. "
            "Make several corpora of it."
        )
    _refuse_misspelt_keys(description, source)
    has_thinlto = description.get("has_thinlto", False)
    if has_thinlto not in (True, False):
        raise UserError(
            f'{source}: "has_thinlto" is {reprlib.repr(has_thinlto)}. Write true or false.'
        )
    program = Program.load(root)
    layout = Layout(root, bool(has_thinlto), _override(description, source), edits, program)

    names = [_inside_name(name, source) for name in listed]
    known = set(names)
    modules: dict[str, Module] = {}
    ignored = []
    for name in names:
        if name in modules or (name.endswith(".thinlto") and name[: -len(".thinlto")] in known):
            ignored.append(name)
        else:
            modules[name] = Module(name, layout)
    if program and (strays := modules.keys() - program.recipe.slots.keys()):
        raise UserError(
            f"{source} lists {min(strays)!r}, which is not in the program's link. Extract the "
            "program again, or delete program.json to use the modules without it."
        )
    return Corpus(layout, tuple(modules.values()), tuple(ignored))


def _refuse_misspelt_keys(description: dict[str, object], source: Path) -> None:
    """Other tools may add keys, but a near miss of an optional one would change every compile."""
    absent = [key for key in ("has_thinlto", "global_command_override") if key not in description]
    for key in description:
        if near := difflib.get_close_matches(key[:80].lower(), absent, 1, cutoff=0.85):
            raise UserError(f'{source} has the unknown key "{key[:80]}". Did you mean "{near[0]}"?')


def _override(description: dict[str, object], source: Path) -> tuple[str, ...] | None:
    override = description.get("global_command_override")
    if override is None:
        return None
    if not isinstance(override, list) or not all(map(is_argument, override)):
        fault = "is not a list of strings"
    elif "<UNSPECIFIED>" in override:
        fault = "is still a placeholder"
    elif sum(map(len, override)) > MAX_COMMAND_BYTES:
        fault = f"is past the limit of {MAX_COMMAND_BYTES:,} bytes"
    elif override and not override[0].startswith(("-", "@", "{")):
        fault = f"starts with {reprlib.repr(override[0])}, which is no flag"
    else:
        return tuple(override)
    raise UserError(
        f'{source}: "global_command_override" {fault}. '
        'Set it to the flags that compile these modules, such as ["-Oz", "-fPIC"].'
    )


def is_argument(value: object) -> bool:
    """Whether the operating system can take `value` as an argument or a file name."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        if sys.getfilesystemencoding() == "utf-8":
            return False
        raise UserError(
            f"{reprlib.repr(value)} can't be written in this locale's encoding. Set PYTHONUTF8=1."
        ) from None


def _inside_name(name: object, source: Path) -> str:
    """The plain relative form of a listed name."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not is_argument(name):
        raise UserError(
            f"{source} lists {reprlib.repr(name)}, which is no module name. "
            f"A name is a relative path, and the system allows under {MAX_NAME_LENGTH:,} bytes."
        )
    plain = posixpath.normpath(name)
    if plain.startswith("/"):
        plain = plain.removeprefix(f"{source.parent}/")
    if plain.startswith(("/", "../")) or plain in (".", ".."):
        raise UserError(
            f"{source} lists {name!r}, which leads outside the corpus. "
            "Move the module's files inside, and list it by its relative path."
        )
    return plain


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
