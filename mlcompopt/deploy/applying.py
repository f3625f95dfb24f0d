"""What the launcher adds to one command for a policy, and when the policy steps aside."""

import os
from collections.abc import Callable, Sequence

from mlcompopt.deploy.command_line import Request, for_compiler, for_linker
from mlcompopt.toolchains.llvm.versions import adapted
from mlcompopt.toolchains.policy_file import StoredNetwork
from mlcompopt.toolchains.tuning import Kind, Tuning

Wrap = Callable[[Sequence[str], list[str]], list[str]]
_TYPE_TESTS = (b"llvm.type.test", b"llvm.public.type.test", b"llvm.type.checked.load")


def apply(
    network: StoredNetwork,
    tuning: Tuning,
    argv: Sequence[str],
    request: Request,
    say: Callable[[str], None],
) -> tuple[list[str], Wrap | None]:
    """The flags to add, and if the network is to decide, how to spell the channel's flags."""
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
        return [], None
    tuning, warning = adapted(tuning, network.compiler, clang_of(argv))
    if warning:
        say(f"warning: {warning}")

    flags, wrap = [], None
    if request.is_back_end:
        flags, wrap = for_compiler(argv, tuning.back_end_flags()), for_compiler
    elif request.sources:
        # With several sources there is one set of flags, that for a file of no special name.
        source = "" if request.sources[1:] else os.path.realpath(request.sources[0])
        flags = for_compiler(argv, tuning.compile_flags(kind, source))
        wrap = for_compiler if tuning.decides_in_compile(kind, source) else None
    if wrap and network.skips_c and request.is_all_c():
        wrap = None
    if request.links and tuning.has_lto:
        if tuning.pipeline and (
            request.needs_own_passes or any(map(_tests_types, request.objects))
        ):
            say("CFI and whole-program vtables need lld's own passes, so the policy steps aside.")
        elif _links_with_lld(argv):
            flags += for_linker(argv, tuning.link_flags(kind, bool(network.layers)))
            wrap = for_linker
        else:
            say("The policy decides in lld, so it steps aside in this link. Add -fuse-ld=lld.")
    return flags, wrap if network.layers else None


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


def _links_with_lld(argv: Sequence[str]) -> bool:
    from mlcompopt.base.errors import UserError
    from mlcompopt.toolchains.driver import is_lld, planned_jobs

    try:
        return all(is_lld(job[0]) for job in planned_jobs(argv)[-1:])
    except UserError:
        return True  # The command fails by itself, with its own message.
