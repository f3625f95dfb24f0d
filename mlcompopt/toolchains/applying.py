"""The one place where a policy changes a command. Trials, `run` and the launcher all call `apply`.

The launcher imports this on every compile, so each compiler's part is loaded only when it is due.
"""

import os
from collections.abc import Collection, Sequence

from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.configuration import ANY_SOURCE, Configuration
from mlcompopt.toolchains.invocation import Request, Tool
from mlcompopt.toolchains.scripts import Applied, NetworkUse, Store


def units_in(config: Configuration, request: Request, directory: str) -> list[str]:
    """What the policy calls each source of a command."""
    output = os.path.realpath(os.path.join(directory, request.output or "a.out"))
    paths = (os.path.realpath(os.path.join(directory, name)) for name in request.sources)
    return [config.name_of(path, output) for path in paths]


def apply(
    config: Configuration,
    network: NetworkUse | None,
    argv: Sequence[str],
    tool: Tool | None,
    directory: str,
    store: Store,
    trusted: Collection[str] | None = None,
) -> Applied:
    """A command of `tool` under a policy that suits that tool and this kind of build.

    Only the units that are `trusted` keep their own choices. None stands for all, and whoever
    passes that has to verify the program. GCC's script finds out by itself which are unchanged.
    """
    request = invocation.read(argv, directory)
    names = units_in(config, request, directory)
    output = os.path.realpath(os.path.join(directory, request.output or "a.out"))
    compiles = bool(names) and (all(names) or not config.is_fitted)
    links = request.links and config.reaches_link(output)
    if not (compiles or links):
        return Applied(list(argv))
    if "-cc1" not in argv[1:3]:
        argv = config.extra.added_to(argv, request.sources, links, tool is Tool.LINKER)
    if not links and not request.is_back_end:
        config = config.narrower()(names)._replace(extra=config.extra.for_compiles)
    if config.gcc:
        from mlcompopt.toolchains.gcc import applying as gcc

        is_due = tool is Tool.GCC and (compiles or config.has_lto or bool(config.extra.library))
        return gcc.apply(config, argv, store, trusted is None) if is_due else Applied(list(argv))
    from mlcompopt.toolchains.llvm import applying as llvm

    if config.extra:
        request = invocation.read(argv, directory)
    is_of_its_kind = config.build in (None, request.build) and "-" not in request.sources
    is_reached = compiles and config.reaches(names) and is_of_its_kind
    of_compile = config.for_units(names, names if trusted is None else trusted)
    of_link = config.for_link([ANY_SOURCE] if trusted is None else trusted)
    request = request._replace(sources=request.sources if is_reached else (), links=links)
    return llvm.apply(of_compile, of_link, network, argv, request, store, directory)
