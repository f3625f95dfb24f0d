"""What a step's code says of itself that LLVM's inliner ignores, and the flags that keep to it.

LLVM will inline a function out of its section, and one that a program may interpose. A network
and general options are meant for any source, so they go through `restricted`. Choices for single
functions needn't, since they apply only where the guards have seen their result.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlcompopt.toolchains.llvm import bitcode, costs
from mlcompopt.toolchains.scripts import NetworkUse

_STACK_BYTES, _STACK_BYTES_IN_LINK = 64, 256

HINTS = re.compile(rb"section(?<![a-z]section)(__)?\s*\(|clang\s+section|code_seg|object_size")
"""A preprocessed source without one of these has no placed function and no FORTIFY check.

`set_intersection(` must not match, or each user of <algorithm> would be parsed twice.
"""

# Clang itself puts code in these.
_USUAL_SECTIONS = ("", ".text", ".text.startup", ".text.exit", ".text.hot", ".text.unlikely")
_STOPS_INLINING = re.compile(r"--?inline-threshold=-\d{3,}")


class Traits(NamedTuple):
    placed: frozenset[str] = frozenset()
    """The functions that have a section of their own."""
    interposable: frozenset[str] = frozenset()
    """Those that a shared library would export, but for templates and inline functions."""
    fortified: bool = False
    """Whether it has FORTIFY checks whose limits depend on what is yet to be inlined."""
    has_unwind_tables: bool = True
    """False only for a compile whose flags say so. Without them, far less inlining pays."""
    public: frozenset[str] = frozenset()
    """The functions that are neither static nor templates nor inline."""

    @property
    def depends_on_inlining(self) -> bool:
        return bool(self.placed or self.interposable or self.fortified)


def traits_of(modules: Iterable[bytes], is_shared: bool) -> Traits:
    """Of bitcode files. Other contents are passed over."""
    symbols = [symbol for module in modules for symbol in bitcode.symbols(module)]
    functions = [each for each in symbols if each.is_function and each.is_defined]
    return Traits(
        frozenset(each.name for each in functions if each.section not in _USUAL_SECTIONS),
        frozenset(each.name for each in functions if is_shared and each.is_exported),
        any(each.name.startswith("llvm.objectsize.") for each in symbols),
        public=frozenset(each.name for each in functions if each.is_public),
    )


def modules_in(paths: Iterable[str | Path]) -> Iterator[bytes]:
    """The content of the bitcode files among these, and of the members of libraries."""
    from mlcompopt.toolchains.archive import is_archive, read_archive
    from mlcompopt.toolchains.process import ToolError

    for path in map(Path, filter(os.path.isfile, paths)):
        try:
            if bitcode.is_bitcode(path):
                yield path.read_bytes()
            elif is_archive(path):
                yield from (member.content for member in read_archive(path))
        except (OSError, ToolError):
            continue


def is_for_shared_library(words: Sequence[str]) -> bool:
    """Of the words of a `-cc1` command, of a driver's compile of bitcode, or of a linker."""
    if not {"-shared", "--shared", "-Bshareable"}.isdisjoint(words):
        return not any(word.lstrip("-") in ("Bsymbolic", "Bsymbolic-functions") for word in words)
    if "-cc1" in words:
        return "-pic-level" in words and "-pic-is-pie" not in words
    modes = [word.lower() for word in words if re.fullmatch(r"(?i)-f(no-)?pi[ce]", word)]
    return modes[-1:] == ["-fpic"]


def makes_unwind_tables(words: Sequence[str]) -> bool:
    """Of a `-cc1` command or a driver's. Exceptions need the tables, whatever else it says."""
    if "-cc1" in words:
        return any(word == "-fexceptions" or word.startswith("-funwind-tables") for word in words)
    return not {"-fno-exceptions", "-fno-asynchronous-unwind-tables"} <= {*words}


def matter_to(flags: Iterable[str]) -> bool:
    """Whether `restricted` may change these flags, in a step without a network."""
    return any(map(_STOPS_INLINING.fullmatch, flags))


def restricted(
    flags: Sequence[str], traits: Traits, network: NetworkUse | None, in_link: bool = False
) -> tuple[list[str], bool]:
    """The flags less what would override the source, and whether the network still decides.

    `network` is given if the policy has one for this step.
    """
    is_delicate = traits.depends_on_inlining or not traits.has_unwind_tables
    if network and network.is_cautious and is_delicate:
        own = [word for word in flags if not word.startswith("--lto-newpm-passes=")]
        return restricted(own, traits, None)
    kept = list[str]()
    for word in flags:
        # FORTIFY's limits are fixed before the link gets to inline.
        if traits.fortified and _STOPS_INLINING.fullmatch(word):
            kept.pop()  # Its `-mllvm`.
        else:
            kept.append(word)
    if network:
        placed = filter(costs.can_name, sorted(traits.placed))
        kept += costs.for_llvm(costs.option(symbol, inline=False) for symbol in placed)
        public = traits.public if network.is_restrained and not in_link else ()
        kept += costs.for_llvm(map(costs.magnified, filter(costs.can_name, sorted(public))))
        kept += costs.for_llvm(stack_limits(network, in_link))
    return kept, bool(network)


def stack_limits(network: NetworkUse, in_link: bool) -> list[str]:
    """A network can't tell a recursion, which would hold a callee's variables many times over.

    LLVM knows only a function that calls itself. In a link, so low a limit for all the others
    would also stop the inlining that LTO gains by.
    """
    limits = []
    if network.is_cautious or network.is_restrained:
        allowed = 0 if network.is_restrained else _STACK_BYTES
        limits.append(f"-recursive-inline-max-stacksize={allowed}")
    if network.is_cautious:
        limits.append(f"-inline-max-stacksize={_STACK_BYTES_IN_LINK if in_link else _STACK_BYTES}")
    return limits
