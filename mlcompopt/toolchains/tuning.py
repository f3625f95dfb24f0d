"""All of a policy but its network: the kind of build that it is for, and what it tells LLVM.

Workers, the launcher and the exports all take their flags from here. The launcher reads this on
every compile, so it imports next to nothing.
"""

import enum
import re
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.llvm import costs

ANY_FUNCTION = ""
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
_LEVELS = {"Oz": "-force-attribute", "Os": "-force-remove-attribute"}
# The first two can turn a few stores into a call of `memset` or `memcpy`, even within those
# routines. With the last, the outliner can lose a return address in Thumb code.
_UNSAFE = re.compile(r"--?(max-store-mem|force-remove-attribute=minsize$|machine-outliner-reruns)")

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
    sources: Mapping[str, tuple[str, ...]] = {}
    """The functions of each source that an answer, or without LTO an option, is to reach."""

    @property
    def label(self) -> str:
        return f"GCC for {self.target}" if self.target else "GCC"

    def is_for(self, target: str) -> bool:
        return self.target in ("", target)


class Tuning(NamedTuple):
    """Files go by the end of their path, and options are LLVM's, as they follow `-mllvm`.

    Its flags take effect in full only after `costs.separated`.
    """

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

    def for_symbols(self, kept: Container[str]) -> "Tuning":
        """Less its choices for all other functions."""
        tables = {
            name: {s: each for s, each in getattr(self, name).items() if not s or s in kept}
            for name in _BY_SYMBOL
        }
        for name in ("eviction", "priority"):  # An advisor that is on stays so.
            tables[name] = tables[name] or dict([*getattr(self, name).items()][:1])
        return self._replace(**tables)  # type: ignore[arg-type]

    @property
    def named_files(self) -> set[str]:
        return {*self.file_options, *self.exempt_files, *(self.gcc.sources if self.gcc else ())}

    def for_source(self, source: str) -> tuple[tuple[str, ...], dict[str, bool]]:
        """A source's options, and with GCC the answers that go with it."""
        name = named(source, self.named_files)
        if name in self.exempt_files:
            return (), {}
        symbols = self.gcc.sources.get(name, ()) if self.gcc else ()
        answers = {symbol: self.answers[symbol] for symbol in symbols if symbol in self.answers}
        disabled = self.disabled_passes({*symbols}) if symbols and not self.has_lto else ()
        return (*self.file_options.get(name, self.options), *disabled), answers

    def disabled_passes(self, functions: Container[str] | None = None) -> list[str]:
        """GCC's flags for the options of these functions and their clones, or of all."""
        symbols: dict[str, list[str]] = {}
        for symbol, passes in sorted(self.function_options.items()):
            for name in passes if functions is None or symbol.split(".")[0] in functions else ():
                symbols.setdefault(name, []).append(symbol)
        return [f"-fdisable-{name}={','.join(own)}" for name, own in symbols.items()]

    def decides_in_compile(self, kind: Kind, source: str = "") -> bool:
        """Whether its advisors, if it has any, are asked in a compile of this kind."""
        return self.build is None or (
            self.build == kind == Kind.NO_LTO and not self.exempts(source)
        )

    def compile_flags(self, kind: Kind, source: str = "") -> list[str]:
        """For the driver or `-cc1`."""
        if self.gcc or self.build != kind or self.exempts(source):
            return []
        if kind != Kind.NO_LTO:
            return _for_llvm(self.prelink_options)
        options = self.file_options.get(named(source, self.file_options), self.options)
        return _for_llvm([*options, *self._forced()])

    def back_end_flags(self) -> list[str]:
        """For a distributed ThinLTO back end, which takes no pipeline and so no answers."""
        return _for_llvm(self.options) if self.build == Kind.THIN else []

    def link_flags(self, kind: Kind, advised: bool = False) -> list[str]:
        """For lld. `advised` says that the inliner is on the channel, which takes one at a time."""
        if self.gcc or self.build != kind or kind == Kind.NO_LTO:
            return []
        flags = [f"--lto-newpm-passes={self.pipeline}"] if self.pipeline else []
        flags += ["--thinlto-jobs=1"] * ((advised or self.allocates) and kind == Kind.THIN)
        flags += ["--lto-partitions=1"] * (self.allocates and kind == Kind.FULL)
        return flags + _for_llvm([*self.options, *self._forced()])

    def exempts(self, source: str) -> bool:
        return bool(named(source, self.exempt_files))

    def _forced(self) -> list[str]:
        """LLVM takes the first colon of these options for the end of the symbol."""
        options = []
        for symbol, inline in sorted(self.answers.items()):
            # `noinline` needs no file, but a link rejects it on an `always_inline` function.
            if costs.can_name(symbol) and (inline or self.has_lto or ":" in symbol):
                options.append(costs.option(symbol, inline))
            elif not inline and ":" not in symbol:
                options.append(f"-force-attribute={symbol}:noinline")
        for symbol, level in sorted(self.levels.items()):
            if ":" not in symbol and not RUNTIME_ROUTINE.fullmatch(symbol):
                options.append(f"{_LEVELS[level]}={symbol}:minsize")
        for symbol, attributes in sorted(self.function_options.items()):
            if costs.can_name(symbol) and not RUNTIME_ROUTINE.fullmatch(symbol):
                options += (costs.attribute(symbol, each) for each in attributes)
        return options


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


def _for_llvm(options: Iterable[str]) -> list[str]:
    return costs.for_llvm(option for option in options if not _UNSAFE.match(option))


def named(source: str, files: Iterable[str]) -> str:
    """The longest of `files` that the path `source` ends in, or the empty string."""
    return max((file for file in files if f"/{source}".endswith(f"/{file}")), key=len, default="")
