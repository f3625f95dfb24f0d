"""A module's command line: the user's edits to it, and keeping its compile to one output."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.invocation import TAKES_VALUE, arguments_of, program_of

MODULE_PLACEHOLDER = "{context.module_full_path}"
INDEX_PLACEHOLDER = "{context.thinlto_full_path}"
SIZE_LEVELS = ("-Oz", "-Os")

# These hand their argument to another parser, so what they wrap is the option that people mean.
_WRAPPERS = frozenset({"-mllvm", "-Xclang"})
# fmt: off
_INPUT_AND_ACTION = frozenset({
    "-x", "-o", "-c", "-S", "-emit-obj", "-emit-llvm", "-emit-llvm-bc", "-emit-llvm-uselists",
    "-flto", "-flto-unit", "-ffat-lto-objects", "-fthinlto-index", "-working-directory",
    "-thinlto-assume-merged", "-Werror",
})
_SIDE_OUTPUTS = frozenset({
    "-MD", "-MMD", "-MF", "-MG", "-MJ", "-MP", "-MQ", "-MT", "-MV", "-dependency-file",
    "-dependency-dot", "-module-dependency-dir", "-module-file-deps", "-sys-header-deps",
    "-header-include-file", "-fembed-bitcode", "-fembed-bitcode-marker", "-gsplit-dwarf",
    "-split-dwarf-file", "-split-dwarf-output", "-fthin-link-bitcode", "-save-temps",
    "--save-temps", "-save-stats", "-stats-file", "-ftime-trace", "-fproc-stat-report",
    "-fsave-optimization-record", "-foptimization-record-file", "-foptimization-record-passes",
    "-opt-record-file", "-opt-record-format", "-opt-record-passes", "-fstack-usage",
    "-stack-usage-file", "-ftest-coverage", "-coverage-notes-file", "-serialize-diagnostics",
    "--serialize-diagnostics", "-serialize-diagnostic-file", "-diagnostic-log-file",
    "-fmodule-output", "-gen-cdb-fragment-path", "-fcrash-diagnostics-dir", "-info-output-file",
    "-lto-embed-bitcode",
})
# A project that already ships a policy must still have the plain heuristic as its baseline.
_ADVISOR = frozenset({
    "-enable-ml-inliner", "-inliner-interactive-channel-base", "-training-log",
    "-inliner-interactive-include-default", "-ml-inliner-model-under-training",
    "-ml-inliner-model-selector",
})
# fmt: on
OURS_TO_SET = _INPUT_AND_ACTION | _SIDE_OUTPUTS | _ADVISOR
_NOT_READ = (".o", ".c", ".cc", ".cpp", ".cxx", ".h", ".gcda")
_NAMING_TARGET = ("-triple", "-target", "--target")
_JOINED_OUTPUT = re.compile(r"-Wp,-M|-M[FJQT]|-o.*\.o$")


@dataclass(frozen=True)
class FlagEdits:
    """Changes to every command of a corpus, made in the order delete, replace, add.

    `delete` takes a flag's name (`-fprofile-list`) or its whole text (`-O2`). `replace` maps a
    name to a new value, in the commands that have that flag.
    """

    add: Sequence[str] = ()
    delete: Sequence[str] = ()
    replace: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("add", "delete"):
            flags = getattr(self, name)
            if not isinstance(flags, list | tuple) or not _all_text(flags):
                raise UserError(f"The flags to {name} must be a list of strings, not {flags!r}.")
            if flags and not flags[0].startswith(("-", "@")):
                raise UserError(f"The flags to {name} start with {flags[0]!r}. Write its dash too.")
            object.__setattr__(self, name, tuple(flags))
        if not isinstance(self.replace, Mapping) or not _all_text(
            [*self.replace, *self.replace.values()]
        ):
            raise UserError(
                f"The flags to replace must be a dict of strings, not {self.replace!r}."
            )
        object.__setattr__(
            self, "replace", {name.rstrip("="): value for name, value in self.replace.items()}
        )

    def apply(self, given: Iterable["Option"]) -> list["Option"]:
        edited = [
            option.with_value(self.replace[option.name]) if option.name in self.replace else option
            for option in given
            if not option.is_any_of(self.delete)
        ]
        return [*edited, *options(self.add)]

    def __bool__(self) -> bool:
        return bool(self.add or self.delete or self.replace)

    def applied_to(self, argv: Sequence[str]) -> list[str]:
        """A driver's whole command, with its inputs."""
        program = program_of(argv)
        given = (Option(each) for each in arguments_of(argv[len(program) :]))
        return [*program, *(word for option in self.apply(given) for word in option.words)]


@dataclass(frozen=True)
class Option:
    """One flag with its values, as in `-triple arm` or `-mllvm -inline-threshold=5`."""

    words: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def flag(self) -> str:
        """The flag as written, without any wrapper."""
        return next((word for word in self.words if word not in _WRAPPERS), self.words[0])

    @property
    def name(self) -> str:
        return self.flag.partition("=")[0]

    def is_any_of(self, names: Iterable[str]) -> bool:
        spellings = {self.flag, self.name, f"{self.name}=", self.words[0], str(self)}
        return not spellings.isdisjoint(names)

    def with_value(self, value: str) -> "Option":
        joined = self.words[-1] == self.flag
        return Option((*self.words[:-1], f"{self.name}={value}" if joined else value))


def options(arguments: Iterable[str]) -> Iterator[Option]:
    """Groups a command line that names no input file, so every bare word is some flag's value."""
    words: list[str] = []
    pending = list(arguments)
    for position, word in enumerate(pending):
        if word == "-Xclang" and words and words[0] == "-Xclang" and position + 1 < len(pending):
            begins = _begins_option(pending[position + 1], words[-1])
        else:
            begins = bool(words) and _begins_option(word, words[-1])
        if begins:
            yield Option(tuple(words))
            words = []
        words.append(word)
    if words:
        yield Option(tuple(words))


def _begins_option(word: str, previous: str) -> bool:
    takes_anything = previous in TAKES_VALUE
    return word.startswith(("-", "@")) and not takes_anything


def _all_text(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) and "\0" not in value for value in values)


@dataclass(frozen=True)
class Command:
    """How to compile a module, less its input and output, so it can go to another machine."""

    arguments: tuple[str, ...]
    is_cc1: bool

    @classmethod
    def parse(cls, arguments: Sequence[str], edits: FlagEdits) -> "Command":
        """Takes a stored command line, in `-cc1` or driver syntax."""
        is_cc1 = bool(arguments) and arguments[0] == "-cc1"
        edited = edits.apply(options(w for w in arguments[is_cc1:] if w != MODULE_PLACEHOLDER))
        kept = (
            option
            for option in edited
            if option.name not in OURS_TO_SET and not _JOINED_OUTPUT.match(option.flag)
        )
        return cls(tuple(word for option in kept for word in option.words), is_cc1)

    @property
    def optimization_level(self) -> str:
        """The `-O` flag that takes effect."""
        return optimization_level(self.arguments)

    @property
    def triple(self) -> str:
        """The target that it names, or the empty string."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        named = [word for flag, word in itertools.pairwise(words) if flag in _NAMING_TARGET]
        return named[-1] if named else ""

    def argv(self, bitcode: str, thinlto_index: str, output: str, kind: Kind) -> list[str]:
        """The compiler's arguments for a compile that writes `output` and nothing else."""
        argv = ["-cc1", *action_for(kind)] if self.is_cc1 else ["-c"]
        argv += (
            word.replace(MODULE_PLACEHOLDER, bitcode).replace(INDEX_PLACEHOLDER, thinlto_index)
            for word in self.arguments
        )
        if thinlto_index:
            argv += [f"-fthinlto-index={thinlto_index}", "-mllvm", "-thinlto-assume-merged"]
        return [*argv, "-x", "ir", bitcode, "-o", output]

    def named_files(self) -> list[str]:
        """The files besides the module that it has the compiler read, such as a profile."""
        values = (word.rpartition("=")[2] for word in self.arguments if "/" in word)
        paths = [value for value in values if value.startswith("/")]
        paths += (f"{path}/default.profdata" for path in [*paths])
        return [path for path in paths if os.path.isfile(path) and not path.endswith(_NOT_READ)]


def action_for(kind: Kind) -> list[str]:
    """The `-cc1` arguments that write what the link of such a build takes."""
    return ["-emit-llvm-bc", f"-flto={kind}", "-flto-unit"] if kind.has_lto else ["-emit-obj"]


def optimization_level(arguments: Iterable[str]) -> str:
    """The last `-O` flag of a command line, which is the one that counts."""
    levels = [
        option.flag
        for option in options(arguments)
        if option.flag.startswith("-O") and not option.flag.startswith("-Obj")
    ]
    return levels[-1] if levels else "-O0"
