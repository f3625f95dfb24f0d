"""All of a policy but its network: its choices, and the build that they were verified on.

The launcher reads this on every compile, so it imports next to nothing.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from mlcompopt.toolchains.extra_flags import ExtraFlags

ANY_FUNCTION = ANY_SOURCE = ""
PROMOTED = ".llvm."
"""ThinLTO adds this and a hash of the module to a local name. The next build has another hash."""


class Kind(enum.StrEnum):
    """Where a build makes its machine code. The values are those of the stored formats."""

    NO_LTO = "plain"
    THIN = "thin"
    FULL = "full"

    __repr__ = str.__repr__  # Stored digests hold it.

    @property
    def has_lto(self) -> bool:
        return self is not Kind.NO_LTO

    @property
    def label(self) -> str:
        return {Kind.NO_LTO: "no LTO", Kind.THIN: "ThinLTO", Kind.FULL: "full LTO"}[self]

    @property
    def network_pipeline(self) -> str:
        """The passes under which a network gets to decide. A full-LTO link's own ask no advisor."""
        return "default<Oz>" if self is Kind.FULL else ""


_FOR_OWN_PASSES = ("-fwhole-program-vtables", "-fvirtual-function-elimination", "-fthinlto-index")
_BY_SYMBOL = ("answers", "levels", "function_options", "eviction", "priority")
# GCC has no limit for a single callee. So a source that is to inline one gets limits that any
# passes, and its other callees are marked `noinline`. All of GCC's refusals stay in force.
_LIFTED_LIMITS = tuple(
    f"--param={name}=100000"
    for name in (
        *("max-inline-insns-size", "large-stack-frame", "large-stack-frame-growth"),
        *("large-function-insns", "large-unit-insns"),
    )
)
RUNTIME_ROUTINE = re.compile(
    r"mem(set|cpy|move|cmp|chr|pcpy)|b(cmp|zero)|strlen|wcslen|__aeabi_\w+|__mem(set|cpy|move)"
    r"|__(u?(div|mod|divmod|mul|cmp)|ash[lr]|lshr|clz|ctz|popcount|bswap|add|sub|neg)[sdt][if]\d"
    r"|__(fix|float|extend|trunc)\w+[sdthx][if]2?"
)
"""The routines that a compiler calls where the source has no call."""


class ForGcc(NamedTuple):
    """What a policy has in addition if it is for GCC, whose options it then holds."""

    target: str
    """As `gcc -dumpmachine` says it, or empty for any. A build's other compilers are left alone."""

    @property
    def label(self) -> str:
        return f"GCC for {self.target}" if self.target else "GCC"

    def is_for(self, target: str) -> bool:
        return self.target in ("", target)


class Unit(NamedTuple):
    """One compile of a source. It goes by the source's name, or as `a.c~2` if that has another."""

    object: str = ""
    """The end of its output's path, by which it is told from other compiles of that source."""
    digest: str = ""
    """Of its flags and its preprocessed text. Empty if those weren't recorded."""
    is_quiet: bool = False
    """Whether the compiler had nothing to say of it."""
    functions: tuple[str, ...] = ()
    """Those for which a choice has to be given to this compile."""
    calls: tuple[str, ...] = ()
    """With GCC, the functions that stay calls when the limits on inlining are lifted."""


class VerifiedProgram(NamedTuple):
    """A program that passed the guards and the check under the policy."""

    links: tuple[str, ...]
    """The ends of the paths that its links write. The last is the program's own."""
    digest: str = ""
    """Of the bytes that the last link's output loads."""
    default_size: int = 0
    size: int = 0


class Verification(NamedTuple):
    """What a policy was fitted to. A policy that names programs reaches nothing else."""

    programs: Mapping[str, VerifiedProgram] = {}
    """By their paths below the build's folder."""
    build_command: str = ""
    exempt_functions: tuple[str, ...] = ()
    max_stack_growth: int | None = None


class Outlining(NamedTuple):
    """What the outliner is to do to GCC's assembly. Its `Settings` say what these mean."""

    passes: tuple[str, ...] = ()
    knobs: tuple[tuple[str, int], ...] = ()
    """The settings that are numbers, by name."""
    kept: tuple[str, ...] = ()
    kept_starts: tuple[tuple[str, int], ...] = ()
    hot: tuple[str, ...] = ()
    discarded: tuple[str, ...] = ()
    shared: tuple[tuple[str, ...], ...] = ()
    reserved: tuple[str, ...] = ()

    def settings(self) -> dict[str, object]:
        """The arguments of the outliner's `Settings`."""
        lists = {name: each for name, each in self._asdict().items() if name != "knobs"}
        return lists | dict(self.knobs)


class Configuration(NamedTuple):
    """Files go by the end of their path. Options are GCC's, or LLVM's as they follow `-mllvm`."""

    build: Kind | None = None
    """None in a policy of format 1, which acts on every compile and on no link."""
    options: tuple[str, ...] = ()
    """For the step that makes machine code: the compile, or with LTO the link."""
    answers: Mapping[str, bool] = {}
    """Whether to inline all calls of a symbol, or none, in that same step."""
    levels: Mapping[str, str] = {}
    """`Os` or `Oz`, for the functions that are to have another level than the build's."""
    pipeline: str = ""
    """The passes of an LTO link, in place of lld's own."""
    prelink_options: tuple[str, ...] = ()
    """For the compiles of an LTO build."""
    file_options: Mapping[str, tuple[str, ...]] = {}
    """With GCC or without LTO, the options that some files get in place of `options`."""
    exempt_files: tuple[str, ...] = ()
    """These are compiled as if there were no policy."""
    gcc: ForGcc | None = None
    function_options: Mapping[str, tuple[str, ...]] = {}
    """For single symbols: attributes with clang, and with GCC the passes to leave out."""
    eviction: Mapping[str, tuple[float, ...]] = {}
    priority: Mapping[str, tuple[float, ...]] = {}
    """The weights of the register allocator's advisors, for symbols and for `ANY_FUNCTION`."""
    extra: ExtraFlags = ExtraFlags()
    """These come first. `build` is the kind that the build has with them."""
    units: Mapping[str, Unit] = {}
    verification: Verification = Verification()
    outlining: Outlining | None = None
    is_guarded: bool = False
    """Whether the guards see all that it does to the code at hand. It is not stored."""

    @property
    def allocates(self) -> bool:
        """Whether it advises the register allocator."""
        return bool(self.eviction or self.priority)

    @property
    def has_lto(self) -> bool:
        """Whether it decides in a link."""
        return self.build not in (None, Kind.NO_LTO)

    def fits(self, kind: Kind) -> bool:
        """Whether it is for a build that has this kind by its own flags."""
        return self.build in (None, self.kind_in(kind))

    def kind_in(self, own: Kind) -> Kind:
        """What its extra flags make of a build's own kind."""
        return kind_of(self.extra.compile, own)

    @property
    def symbols(self) -> set[str]:
        """The functions that have a choice of their own."""
        return {symbol for name in _BY_SYMBOL for symbol in getattr(self, name)} - {ANY_FUNCTION}

    def count_entries(self) -> int:
        """How many choices it spells out."""
        lists = (self.options, self.prelink_options, *self.function_options.values())
        own = ({*each} ^ {*self.options} for each in self.file_options.values())
        tables = (self.answers, self.levels, self.eviction, self.priority)
        passes = [*filter(None, self.pipeline.split(","))]
        return sum(map(len, (*lists, *own, *tables, passes))) + bool(self.outlining)

    def for_symbols(self, kept: Container[str]) -> "Configuration":
        """Less its choices for all other functions."""
        tables = {
            name: {s: each for s, each in getattr(self, name).items() if not s or s in kept}
            for name in _BY_SYMBOL
        }
        for name in ("eviction", "priority"):  # An advisor that is on stays so.
            tables[name] = tables[name] or dict([*getattr(self, name).items()][:1])
        return self._replace(**tables)  # type: ignore[arg-type]

    @property
    def is_fitted(self) -> bool:
        """Whether it is for certain programs, and not for any source."""
        return bool(self.verification.programs)

    def without_choices(self) -> "Configuration":
        """What is left for code that must be compiled as the build's owner would compile it."""
        return Configuration(self.build, gcc=self.gcc, extra=self.extra)

    def surveying(self) -> "Configuration":
        """Makes no choice, and has GCC's script note a source's fingerprint and its functions."""
        return self.without_choices()._replace(units={ANY_SOURCE: Unit(digest="survey")})

    def name_of(self, source: str, output: str) -> str:
        """What it calls the compile of this real path into that one. Empty if it names none."""
        units = [
            (len(source_of(name)), len(unit.object), name)
            for name, unit in self.units.items()
            if ends_in(source, source_of(name)) and ends_in(output, unit.object)
        ]
        if self.is_fitted:
            return max(units)[2] if units else ""
        others = [*self.file_options, *self.exempt_files, *(name for *_, name in units)]
        return named(source, others)

    def is_verified(self, name: str, digest: str) -> bool:
        return bool(digest) and name in self.units and self.units[name].digest == digest

    def reaches(self, names: Iterable[str]) -> bool:
        """Whether a command that compiles these, as `name_of` calls them, gets any choice."""
        return not any(name in self.exempt_files or (self.is_fitted and not name) for name in names)

    def reaches_link(self, output: str) -> bool:
        programs = self.verification.programs.values()
        return not programs or any(ends_in(output, end) for each in programs for end in each.links)

    def narrower(self) -> Callable[[Sequence[str]], "Configuration"]:
        """Gives a quick function from some units' names to a policy that does just the same to
        them.

        It lacks the other units, so that it changes only if their own choices do.
        """
        symbols: defaultdict[str, list[str]] = defaultdict(list)
        for symbol in self.symbols:
            for name in {symbol, stem(symbol)}:
                symbols[name].append(symbol)
        # With LTO, a callee that is to be inlined may be called from any unit.
        inlined = [name for name, inline in self.answers.items() if inline and self.has_lto]
        exempt, general = set(self.exempt_files), self.for_symbols(())

        def narrowed(names: Sequence[str]) -> Configuration:
            units = {name: self.units[name] for name in names if name in self.units}
            functions = {f for unit in units.values() for f in unit.functions if f in symbols}
            own = sorted({*(s for f in functions for s in symbols[f]), *inlined[:1]})
            tables = {
                name: getattr(general, name) | {s: table[s] for s in own if s in table}
                for name in _BY_SYMBOL
                if (table := getattr(self, name))
            }
            return self._replace(
                **tables,
                units=units or {ANY_SOURCE: Unit()},
                file_options={n: self.file_options[n] for n in names if n in self.file_options},
                exempt_files=tuple(filter(exempt.__contains__, names)),
            )

        return narrowed if self.units else lambda _: self

    def for_units(self, names: Sequence[str], trusted: Collection[str]) -> "Configuration":
        """What reaches one command that compiles these. Only those `trusted` get their own choices.

        The result names no file, and so holds for whatever source it is applied to.
        """
        if not self.reaches(names):
            return self.without_choices()
        units = [self.units[name] for name in names if name in trusted and name in self.units]
        functions = {function for unit in units for function in unit.functions}
        options = self.options
        if len(names) == 1 and (names[0] in trusted or not self.is_fitted):
            options = self.file_options.get(names[0], options)
        is_whole = bool(trusted) and not self.units  # It doesn't say which source has what.
        own = (self if is_whole else self._for_functions(functions))._replace(options=options)
        if self.gcc:
            answers = {name: False for name, inline in own.answers.items() if not inline}
            if units and any((self if self.has_lto else own).answers.values()):
                calls = [name for unit in units for name in unit.calls if name not in own.answers]
                answers |= dict.fromkeys(calls, False)
                own = own._replace(options=(*options, *_LIFTED_LIMITS))
            own = own._replace(answers=answers)
        if self.has_lto and self.gcc:
            own = own._replace(function_options={}, outlining=None)
        elif self.has_lto:
            own = self.without_choices()._replace(prelink_options=self.prelink_options)
        return own._for_any_source(self.is_fitted and len(units) == len(names))

    def for_link(self, trusted: Collection[str]) -> "Configuration":
        """What reaches an LTO link. Only the units that are `trusted` keep their own choices.

        `ANY_SOURCE` among those stands for all.
        """
        units = (self.units[name] for name in trusted if name in self.units)
        functions = {function for unit in units for function in unit.functions}
        own = self if ANY_SOURCE in trusted else self._for_functions(functions)
        own = own._replace(answers={} if self.gcc else own.answers)
        return own._for_any_source(self.is_fitted and ANY_SOURCE in trusted)

    def _for_functions(self, functions: Collection[str]) -> "Configuration":
        kept = {s for s in self.symbols if s in functions or stem(s) in functions}
        return self.for_symbols(kept)

    def _for_any_source(self, is_guarded: bool) -> "Configuration":
        return self._replace(
            file_options={},
            exempt_files=(),
            units={ANY_SOURCE: Unit(functions=tuple(sorted(self.symbols)))},
            verification=Verification(),
            is_guarded=self.is_guarded or is_guarded,
        )


def stem(symbol: str) -> str:
    """A function's name without the suffix of a clone, a part or a renamed static."""
    return symbol[0:1] + symbol[1:].partition(".")[0]


def source_of(unit: str) -> str:
    return re.sub(r"~\d+$", "", unit)


def ends_in(path: str, end: str) -> bool:
    """Any path ends in the empty one."""
    return not end or f"/{path}".endswith(f"/{end}")


def kind_of(flags: Iterable[str], kind: Kind = Kind.NO_LTO) -> Kind:
    """The kind of build that a compiler's flags ask for, after others that ask for `kind`."""
    for flag in flags:
        if flag == "-fno-lto":
            kind = Kind.NO_LTO
        elif flag.partition("=")[0] == "-flto":
            kind = Kind.THIN if flag == "-flto=thin" else Kind.FULL
    return kind


def needing_own_passes(flags: Iterable[str]) -> str | None:
    """The first of a compiler's flags that needs passes which a policy's link doesn't run."""
    for flag in flags:
        name, _, values = flag.partition("=")
        if name in _FOR_OWN_PASSES or (name == "-fsanitize" and ",cfi" in f",{values}"):
            return flag
    return None


def named(source: str, files: Iterable[str]) -> str:
    """The longest of `files` that the path `source` ends in, or the empty string."""
    return max((file for file in files if ends_in(source, file)), key=len, default="")
