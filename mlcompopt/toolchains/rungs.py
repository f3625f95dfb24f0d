"""The ladder: the flags by which an expert makes a build smaller, and what each gives up."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.extra_flags import ExtraFlags, linker_words

LIBRARY = "library"
OTHER_LIBRARIES = ("nano", "float-printf", "picolibc")
"""The rungs that change which members of the C library a link takes."""
GIVES_UP = {
    "strings": "",
    "safe-folding": "",
    "sections": "what nothing refers to, such as a vector table without KEEP in the linker script",
    "unwind-tables": "backtraces in crash reports and profilers, and exceptions through C code",
    "lto": (
        "build time, some stack, and symbols that only assembly refers to, unless they are "
        "marked `used`"
    ),
    "save-restore": "a few cycles in each function, which calls a routine to save its registers",
    "nano": "C99 formats and floats in printf, and the C library's speed",
    "float-printf": "floats in printf and scanf",
    LIBRARY: "some of the C library's speed, and seconds in each link, which compiles it",
    "packed-relocations": "loaders before glibc 2.36 or musl 1.2.4",
    "folding": "distinct addresses for functions that have the same code",
    "visibility": "symbols for other binaries and plug-ins, unless the source marks them",
    "exceptions": "destructors that run as a library's exception passes through",
    "rtti": "typeid, dynamic_cast, and libraries that ask for the type of your objects",
    "frame-pointers": "backtraces that follow frame pointers",
    "sorted-sections": "the order of the input sections within each pattern of the linker script",
    "picolibc": "newlib, with its system calls and its start-up code",
    "no-pie": "hardening: the program's addresses are no longer randomised",
}
"""In the order that they are climbed. A rung that gives up nothing is taken unasked."""

_SECTIONS = ("-ffunction-sections", "-fdata-sections")
_FLOAT_PRINTF = re.compile(r"(-Wl,)?(-u[ ,]?|--undefined=)_(printf|scanf)_float")
_NEWLIB = re.compile(r"--?specs=(nano|nosys|rdimon)\.specs")
_SMALL_TABLE = 256
_EXECUTABLE = 2


class Rung(NamedTuple):
    name: str
    flags: ExtraFlags


@dataclass(frozen=True)
class OwnBuild:
    """What tells which rungs a build has yet to climb."""

    compiles: Sequence[Sequence[str]]
    link: Sequence[str]
    binary: bytes
    kind: Kind
    triple: str
    is_gcc: bool
    has_cxx: bool
    has_driver: bool
    """Whether the last link goes through the compiler."""


def rungs_for(build: OwnBuild) -> list[Rung]:
    """Those that the build lacks, and that can apply to it."""
    found = dict(_lacking(build))
    return [Rung(name, found[name]) for name in GIVES_UP if name in found]


def out_of_reach(build: OwnBuild) -> Iterator[tuple[str, str]]:
    """The rungs that the build lacks and that no policy can add, each with how to get it."""
    if not (build.kind.has_lto or _can_take_lto(build)):
        yield "lto", "the build calls ld itself: link with the compiler, and add -flto everywhere"


def _can_take_lto(build: OwnBuild) -> bool:
    return build.has_driver or (_is_lld(build) and not build.is_gcc)


def _is_lld(build: OwnBuild) -> bool:
    named = any(re.search(r"\blld\b", word) for word in linker_words(build.link))
    return named or b"LLD" in Elf(build.binary).content(".comment")


def _lacking(build: OwnBuild) -> Iterator[tuple[str, ExtraFlags]]:
    elf, link = Elf(build.binary), [*linker_words(build.link)]
    words = {word for argv in build.compiles for word in argv}
    is_lld = _is_lld(build)
    is_hosted, is_shared = "linux" in build.triple, "-shared" in link

    def not_everywhere(*flags: str) -> bool:
        return not all({*flags} <= {*argv} for argv in build.compiles)

    tables = len(elf.content(".eh_frame") + elf.content(".ARM.exidx"))
    if tables > _SMALL_TABLE and not_everywhere("-fno-asynchronous-unwind-tables"):
        yield "unwind-tables", ExtraFlags(("-fno-asynchronous-unwind-tables", "-fno-unwind-tables"))
    keeps_frames = not build.is_gcc and not re.match(r"x86|i\d86", build.triple)
    if "-fno-omit-frame-pointer" in words or (keeps_frames and "-fomit-frame-pointer" not in words):
        yield "frame-pointers", ExtraFlags(("-fomit-frame-pointer",))
    exports = is_shared or not {"-rdynamic", "-E", "--export-dynamic"}.isdisjoint(link)
    if exports and not_everywhere("-fvisibility=hidden"):
        yield "visibility", ExtraFlags(("-fvisibility=hidden",))
    for name in ("exceptions", "rtti") if build.has_cxx else ():
        if f"-fno-{name}" not in words:
            yield name, ExtraFlags(cxx=(f"-fno-{name}",))
    is_open = build.triple.startswith("riscv") and "-mno-save-restore" not in words
    if is_open and not_everywhere("-msave-restore"):
        yield "save-restore", ExtraFlags(("-msave-restore",))

    sections = _SECTIONS if not_everywhere(*_SECTIONS) and not build.kind.has_lto else ()
    if sections or "--gc-sections" not in link:
        yield "sections", ExtraFlags(sections, link=("-Wl,--gc-sections",))
    if not build.kind.has_lto and _can_take_lto(build):
        lld = () if build.is_gcc or is_lld else ("-fuse-ld=lld",)
        yield "lto", ExtraFlags(("-flto",), link=lld)
    if is_lld or "-fuse-ld=gold" in link:
        if not re.search(r"(-Wl,(\S+,)?|-Xlinker |^\S*ld\S* (.* )?)-O\d", " ".join(build.link)):
            yield "strings", ExtraFlags(link=("-Wl,-O2",))
        if is_lld and not build.is_gcc and not any(word.startswith("--icf") for word in link):
            yield "safe-folding", ExtraFlags(link=("-Wl,--icf=safe",))
        if "--icf=all" not in link:
            yield "folding", ExtraFlags(link=("-Wl,--icf=all",))
    if is_hosted and build.binary[16:18].strip(b"\0") != bytes([_EXECUTABLE]):
        if not elf.content(".relr.dyn"):
            yield "packed-relocations", ExtraFlags(link=("-Wl,-z,pack-relative-relocs",))
        if build.has_driver and not is_shared and words.isdisjoint({"-fPIC", "-fpic"}):
            yield "no-pie", ExtraFlags(("-fno-pie",), link=("-no-pie",))
    if not is_hosted:
        if not any(word.startswith("--sort-section") for word in link):
            yield "sorted-sections", ExtraFlags(link=("-Wl,--sort-section=alignment",))
        yield from _c_libraries(build) if build.has_driver else ()


def _c_libraries(build: OwnBuild) -> Iterator[tuple[str, ExtraFlags]]:
    link = build.link
    spellings = [*link, *map(" ".join, itertools.pairwise(link))]
    has_picolibc = any(word.endswith("picolibc.specs") for word in link)
    if floats := tuple(filter(_FLOAT_PRINTF.fullmatch, spellings)):
        yield "float-printf", ExtraFlags(without=floats)
    elif has_picolibc and not any(word.startswith("-DPICOLIBC_") for word in link):
        yield "float-printf", ExtraFlags(("-DPICOLIBC_INTEGER_PRINTF_SCANF",))
    if build.is_gcc and not has_picolibc and "-nostdlib" not in link:
        newlib = tuple(filter(_NEWLIB.fullmatch, link))
        if not any("nano" in word for word in newlib):
            yield "nano", ExtraFlags(("--specs=nano.specs",))
        gone = (*dict.fromkeys([*newlib, "--specs=nano.specs"]),)
        yield "picolibc", ExtraFlags(("--specs=picolibc.specs",), without=gone)
