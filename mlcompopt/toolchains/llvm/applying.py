"""How a policy changes the commands of clang and lld. Every route takes its flags from here."""

import os
import re
from collections.abc import Iterable, Sequence

from mlcompopt.base.words import response_file_bytes
from mlcompopt.toolchains.configuration import RUNTIME_ROUTINE, Configuration, Kind
from mlcompopt.toolchains.invocation import Request
from mlcompopt.toolchains.llvm import costs, embeddings, traits
from mlcompopt.toolchains.llvm.command_line import for_compiler, for_linker, with_flags
from mlcompopt.toolchains.llvm.scanning import Scanner, tests_types
from mlcompopt.toolchains.scripts import Applied, NetworkUse, Store

COSTS, FLAGS = "answers.csv", "flags"
_LEVELS = {"Oz": "-force-attribute", "Os": "-force-remove-attribute"}
# The first two can turn a few stores into a call of `memset` or `memcpy`, even within those
# routines. With the last, the outliner can lose a return address in Thumb code.
_UNSAFE = re.compile(r"--?(max-store-mem|force-remove-attribute=minsize$|machine-outliner-reruns)")


def apply(
    of_compile: Configuration,
    of_link: Configuration,
    network: NetworkUse | None,
    argv: Sequence[str],
    request: Request,
    store: Store,
    directory: str,
) -> Applied:
    """The two parts come from `for_units` and `for_link`."""
    words, table, decides_in_link = list[str](), b"", request.links and of_link.has_lto
    is_restrained = bool(network and network.is_restrained and not of_compile.has_lto)
    advised, scanner = False, Scanner(argv, directory, finds_public=is_restrained)
    decides_in_link = decides_in_link and not link_obstacle(of_link, request, scanner, directory)
    if request.sources:
        decides = request.is_back_end or not of_compile.has_lto
        flags = back_end_flags(of_link) if request.is_back_end else compile_flags(of_compile)
        flags, advised = _restricted(flags, of_compile, network if decides else None, scanner)
        flags, table = costs.separated(flags)
        flags += _embedding(network, store) if advised else []
        words += for_compiler(argv, flags + _reading(table, store))
    if decides_in_link:
        flags = link_flags(of_link, bool(network))
        flags, advised = _restricted(flags, of_link, network, scanner, is_link=True)
        flags, table = costs.separated(flags)
        flags += _embedding(network, store) if advised else []
        words += for_linker(argv, flags + _reading(table, store))
    if words:  # Answers can be too many for a command line.
        words = [f"@{store({FLAGS: response_file_bytes(words)})}/{FLAGS}"]
    deciding = of_link if decides_in_link or request.is_back_end else of_compile
    allocates = deciding.allocates and (decides_in_link or bool(request.sources))
    return Applied(
        with_flags(argv, words), advised, deciding if allocates else None, decides_in_link
    )


def link_obstacle(
    config: Configuration, request: Request, scanner: Scanner, directory: str
) -> str | None:
    """Why a policy for LTO steps aside in this link, if it does."""
    objects = (os.path.join(directory, name) for name in request.objects)
    if config.pipeline and (request.needs_own_passes or any(map(tests_types, objects))):
        return "CFI and whole-program vtables need lld's own passes, so the policy steps aside."
    if not scanner.links_with_lld():
        return "The policy decides in lld, so it steps aside in this link. Add -fuse-ld=lld."
    return None


def compile_flags(config: Configuration) -> list[str]:
    """For the driver or `-cc1`. They take effect in full only after `costs.separated`."""
    if config.has_lto:
        return _for_llvm(config.prelink_options)
    return _for_llvm([*config.options, *_forced(config)])


def back_end_flags(config: Configuration) -> list[str]:
    """For a distributed ThinLTO back end, which takes no pipeline and so no answers."""
    return _for_llvm(config.options) if config.build == Kind.THIN else []


def link_flags(config: Configuration, advised: bool = False) -> list[str]:
    """For lld. `advised` says that the inliner is on the channel, which takes one at a time."""
    if not config.has_lto:
        return []
    flags = [f"--lto-newpm-passes={config.pipeline}"] if config.pipeline else []
    if (advised or config.allocates) and config.build == Kind.THIN:
        flags.append("--thinlto-jobs=1")
    if config.allocates and config.build == Kind.FULL:
        flags.append("--lto-partitions=1")
    return flags + _for_llvm([*config.options, *_forced(config)])


def _restricted(
    flags: list[str],
    part: Configuration,
    network: NetworkUse | None,
    scanner: Scanner,
    is_link: bool = False,
) -> tuple[list[str], bool]:
    if not network and (part.is_guarded or not traits.matter_to(flags)):
        return flags, False
    found = scanner.of_link() if is_link else scanner.of_compile()
    return traits.restricted(flags, found, network, is_link)


def _reading(table: bytes, store: Store) -> list[str]:
    return costs.reading(f"{store({COSTS: table})}/{COSTS}", table) if table else []


def _embedding(network: NetworkUse | None, store: Store) -> list[str]:
    if not (network and network.vocabulary):
        return []
    folder = store({embeddings.FILE_NAME: network.vocabulary.encode()})
    return embeddings.flags_for(f"{folder}/{embeddings.FILE_NAME}")


def _forced(config: Configuration) -> list[str]:
    """LLVM takes the first colon of these options for the end of the symbol."""
    options = []
    for symbol, inline in sorted(config.answers.items()):
        # `noinline` needs no file, but a link rejects it on an `always_inline` function.
        if costs.can_name(symbol) and (inline or config.has_lto or ":" in symbol):
            options.append(costs.option(symbol, inline))
        elif not inline and ":" not in symbol:
            options.append(f"-force-attribute={symbol}:noinline")
    for symbol, level in sorted(config.levels.items()):
        if ":" not in symbol and not RUNTIME_ROUTINE.fullmatch(symbol):
            options.append(f"{_LEVELS[level]}={symbol}:minsize")
    for symbol, attributes in sorted(config.function_options.items()):
        if costs.can_name(symbol) and not RUNTIME_ROUTINE.fullmatch(symbol):
            options += (costs.attribute(symbol, each) for each in attributes)
    return options


def _for_llvm(options: Iterable[str]) -> list[str]:
    return costs.for_llvm(option for option in options if not _UNSAFE.match(option))
