"""Flags that a policy adds to the build's own, as its owner might. They come from the ladder."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MEMBER_PREFIX = "mlcompopt-newlib-"
_FOR_EXECUTABLES = ("-fno-pie", "-no-pie")
_FOR_LIBRARIES = frozenset({"-fPIC", "-fpic", "-shared"})
_FOR_BITCODE = ("-ffunction-sections", "-fdata-sections")
_HARMLESS = ("-Wl,-O2", "-Wl,--icf=safe")
_FOR_THE_KIND = ("-flto", "-fno-lto", "-fuse-ld=lld")


class RebuiltMember(NamedTuple):
    """A member of the C library, which a link compiles from this text and takes in its place."""

    name: str
    flags: tuple[str, ...]
    state: str
    """One of its symbols, if a program must not come to have two copies of it."""
    packed: bytes
    """Its preprocessed source, compressed."""

    @classmethod
    def of(cls, name: str, flags: tuple[str, ...], state: str, text: bytes) -> "RebuiltMember":
        return cls(name, flags, state, zlib.compress(text, 9))

    @property
    def file(self) -> str:
        return f"{MEMBER_PREFIX}{self.name}.i"

    def text(self) -> bytes:
        return zlib.decompress(self.packed)


class ExtraFlags(NamedTuple):
    """All are spelt for the compiler's driver."""

    compile: tuple[str, ...] = ()
    """For compiles, and for links too, since with LTO those make the code."""
    cxx: tuple[str, ...] = ()
    """For compiles of C++ alone."""
    link: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """The build's own flags that are left out. One of two words is written with a space."""
    library: tuple[RebuiltMember, ...] = ()

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        added = [*self.compile, *self.cxx, *self.link]
        added += (f"(without {flag})" for flag in self.without)
        if self.library:
            added.append(f"({len(self.library)} members of the C library, rebuilt)")
        return " ".join(added)

    def plus(self, more: "ExtraFlags") -> "ExtraFlags":
        kept = [[flag for flag in part if flag not in more.without] for part in self[:-1]]
        both = ((*dict.fromkeys([*a, *b]),) for a, b in zip(kept, more[:-1], strict=True))
        compile_, cxx, link, without = both
        return ExtraFlags(compile_, cxx, link, without, more.library or self.library)

    @property
    def chosen(self) -> "ExtraFlags":
        """Less those that give up nothing. They are taken unasked, so the guards judge them too."""
        return self._replace(link=tuple(flag for flag in self.link if flag not in _HARMLESS))

    @property
    def for_compiles(self) -> "ExtraFlags":
        return self._replace(link=(), library=())

    @property
    def for_lld(self) -> tuple[str, ...]:
        return tuple(linker_words([flag for flag in self.link if flag.startswith("-Wl,")]))

    @property
    def for_bitcode(self) -> tuple[str, ...]:
        """Those for a `-cc1` compile of a module, but for the kind of build."""
        return tuple(flag for flag in self.compile if flag in _FOR_BITCODE)

    @property
    def needs_sources(self) -> bool:
        """Whether any acts in the front end or the driver, which a corpus of bitcode is past."""
        others = {*self.compile, *self.link} - {*_FOR_BITCODE, *_FOR_THE_KIND}
        return bool(self.cxx or self.without) or any(not f.startswith("-Wl,") for f in others)

    @property
    def is_for_front_end(self) -> bool:
        """Whether a compile with these has to start at its source, if the corpus has that."""
        return bool(self.cxx or self.without or {*self.compile} - {*_FOR_BITCODE})

    def added_to(
        self, argv: Sequence[str], sources: Sequence[str], links: bool, is_linker: bool
    ) -> list[str]:
        """The command, which compiles these sources, or links, or both."""
        is_member = bool(sources) and sources[0].startswith(MEMBER_PREFIX)  # It has all its flags.
        if not self or is_member or not (sources or links):
            return list(argv)
        if is_linker:
            return [*argv, *self.for_lld]
        is_c = "++" not in os.path.basename(argv[0]) and all(s.endswith(".c") for s in sources)
        added = [*self.compile, *(self.cxx if sources and not is_c else ()), *self.link * links]
        if not _FOR_LIBRARIES.isdisjoint(argv):  # The build makes a shared library as well.
            added = [flag for flag in added if flag not in _FOR_EXECUTABLES]
        kept: list[str] = []
        for word in argv:
            if kept and f"{kept[-1]} {word}" in self.without:
                kept.pop()
            elif word not in self.without:
                kept.append(word)
        end = kept.index("--") if "--" in kept else len(kept)  # What follows it is all inputs.
        return [*kept[:end], *added, *kept[end:]]


def linker_words(argv: Sequence[str]) -> Iterator[str]:
    """A link's words, with those for the linker unwrapped."""
    for word in argv:
        if word != "-Xlinker":
            yield from word.split(",")[1:] if word.startswith("-Wl,") else [word]
