"""What the launcher adds to one command for a policy, and when the policy steps aside."""

import json
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlcompopt.deploy import scanning
from mlcompopt.deploy.command_line import for_compiler, for_linker
from mlcompopt.toolchains.invocation import Request
from mlcompopt.toolchains.llvm import costs, traits
from mlcompopt.toolchains.llvm.versions import adapted
from mlcompopt.toolchains.policy_file import StoredNetwork
from mlcompopt.toolchains.tuning import Kind, Tuning

WITHHELD_LOG = "MLCOMPOPT_WITHHELD_LOG"
"""The variable by which a replay asks for the options that the launcher withholds."""

Wrap = Callable[[Sequence[str], list[str]], list[str]]
_TYPE_TESTS = (b"llvm.type.test", b"llvm.public.type.test", b"llvm.type.checked.load")


class Applied(NamedTuple):
    flags: list[str]
    wrap: Wrap | None = None
    """If an advisor is to decide, how to spell the channels' flags."""
    has_costs: bool = False
    inlines: bool = False
    """Whether the network is among those."""


def apply(
    network: StoredNetwork,
    tuning: Tuning,
    argv: Sequence[str],
    request: Request,
    say: Callable[[str], None],
) -> Applied:
    kind = request.build or (tuning.build if tuning.has_lto and tuning.build else Kind.FULL)
    if tuning.build is None:
        if kind.has_lto and not request.is_back_end:
            say(
                "warning: This policy of format 1 wasn't made for LTO, and may make the program "
                "larger. Make one for this build with `mlcompopt shrink`."
            )
    elif tuning.build != kind:
        say(
            f"The policy is for a build with {tuning.build.label}, and this command has "
            f"{kind.label}, so it steps aside."
        )
        return Applied([])
    tuning, warning = adapted(tuning, network.compiler, clang_of(argv))
    if warning:
        say(f"warning: {warning}")

    applied = Applied([])
    if request.sources:
        # With several sources there is one set of flags, that for a file of no special name.
        source = "" if request.sources[1:] else os.path.realpath(request.sources[0])
        if request.is_back_end:
            flags, decides = tuning.back_end_flags(), True
        else:
            flags = tuning.compile_flags(kind, source)
            decides = tuning.decides_in_compile(kind, source)
        inlines = decides and bool(network.layers) and not (network.skips_c and request.is_all_c())
        applied = _for_step(argv, flags, inlines, network, for_compiler, scanning.of_compile)
        if decides and tuning.allocates:
            applied = applied._replace(wrap=for_compiler)
    if request.links and tuning.has_lto:
        if tuning.pipeline and (
            request.needs_own_passes or any(map(_tests_types, request.objects))
        ):
            say("CFI and whole-program vtables need lld's own passes, so the policy steps aside.")
        elif scanning.links_with_lld(argv):
            flags = tuning.link_flags(kind, decides := bool(network.layers))
            link = _for_step(argv, flags, decides, network, for_linker, scanning.of_link)
            wrap = for_linker if tuning.allocates else link.wrap
            applied = link._replace(flags=applied.flags + link.flags, wrap=wrap)
        else:
            say("The policy decides in lld, so it steps aside in this link. Add -fuse-ld=lld.")
    return applied


def _for_step(
    argv: Sequence[str],
    flags: list[str],
    advised: bool,
    network: StoredNetwork,
    wrap: Wrap,
    scan: Callable[[Sequence[str]], traits.Traits],
) -> Applied:
    if advised or traits.matter_to(flags):
        limits = traits.stack_limits(in_link=wrap is for_linker) if network.cautious else []
        found = scan(argv)
        if path := os.environ.get(WITHHELD_LOG):
            with open(path, "a") as log:
                print(json.dumps(traits.overriding(flags, found)), file=log)
        flags, advised = traits.restricted(flags, found, advised, limits)
    flags, table = costs.separated(flags)
    if table:
        flags += costs.reading(in_memory(table), table)
    return Applied(wrap(argv, flags), wrap if advised else None, bool(table), advised)


def in_memory(content: bytes) -> str:
    """The path of a file that the compiler can read, and that needs no cleaning up."""
    descriptor = os.memfd_create("mlcompopt", 0)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/self/fd/{descriptor}"


def clang_of(argv: Sequence[str]) -> Sequence[str]:
    """The words that start the compiler: the wheel's takes two."""
    return argv[: 2 if argv[1:2] == ["clang"] else 1]


def _tests_types(name: str) -> bool:
    """Whether an object or a library was compiled for CFI or whole-program vtables."""
    import mmap

    try:
        with open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as f:
            content = mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # The link will say what is wrong with it, if anything is.
        return False
    with content:
        has_bitcode = content[:4] in (b"BC\xc0\xde", b"!<ar")
        return has_bitcode and any(content.find(call) >= 0 for call in _TYPE_TESTS)
