"""Which policy a command of a real build gets. The launcher and `run` both ask here.

The launcher imports this on every compile, so each path imports only what it uses.
"""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains import builtin, invocation
from mlcompopt.toolchains.applying import apply, units_in
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.invocation import Request, Tool, program_of
from mlcompopt.toolchains.scripts import Applied, Store

if TYPE_CHECKING:
    from mlcompopt.toolchains.policy_file import StoredNetwork

_CHOOSE_TARGET = (
    "--target=",
    "--config=",
    "--config-",
    "--no-default-config",
    "-m32",
    "-m64",
    "-mx32",
)


class BuildCommand(NamedTuple):
    argv: Sequence[str]
    directory: str
    tool: Tool | None
    request: Request

    @classmethod
    def of(cls, argv: Sequence[str], directory: str) -> "BuildCommand":
        return cls(argv, directory, invocation.tool_of(argv), invocation.read(argv, directory))


class Chosen(NamedTuple):
    """A policy that suits a command."""

    file: str
    network: "StoredNetwork"
    config: Configuration

    def apply(
        self, command: BuildCommand, store: Store, trusted: Sequence[str] | None = None
    ) -> Applied:
        network, request = self.network, command.request
        skips = network.skips_c and request.sources and not request.links and request.is_all_c()
        deciding = network.use() if network.layers and not skips else None
        about = command.tool, command.directory, store, trusted
        return apply(self.config, deciding, command.argv, *about)


class Chooser:
    """`setting` is a policy's path or a name of the builtin one.

    `say` hears why one steps aside.
    """

    def __init__(self, setting: str, say: Callable[[str], None]) -> None:
        self._setting, self._say = setting, say

    def file_for(self, command: BuildCommand) -> str:
        if not builtin.is_named(self._setting):
            return find_policy(self._setting)
        if command.tool is Tool.GCC:
            return builtin.file_of(
                *builtin.chosen(self._setting, command.request.kind, builtin.GCC)
            )
        kind, triple = _kind_of(command) or Kind.NO_LTO, _triple_of(command)
        return builtin.file_of(*builtin.chosen(self._setting, kind, triple))

    def choose(self, command: BuildCommand, file: str = "") -> Chosen | None:
        """`file` is a policy that takes the place of the setting's."""
        network, config = read(file := file or self.file_for(command))
        if bool(config.gcc) != (command.tool is Tool.GCC) and not (
            config.gcc and command.tool is Tool.LINKER
        ):
            return None
        request, compiler = command.request, (*program_of(command.argv),)
        names = units_in(config, request, command.directory)
        output = os.path.realpath(os.path.join(command.directory, request.output or "a.out"))
        if config.is_fitted and not (any(names) or (request.links and config.reaches_link(output))):
            return None
        if command.tool is Tool.GCC:
            from mlcompopt.toolchains.gcc.driver import is_meant

            if config.gcc and not is_meant(config.gcc, command.argv):
                self._say(
                    f"The policy is for {config.gcc.label}, so it steps aside with {compiler[0]}."
                )
                return None
        is_general = bool(config.gcc) and not config.is_fitted
        kind = request.build if config.gcc or config.extra else _kind_of(command)
        if kind and not config.gcc and not self._fits(config, kind, request):
            return None
        if command.tool is not Tool.LINKER or not config.gcc:
            config, warning = _adapted(file, compiler)
            if warning:
                self._say(f"warning: {warning}")
        if is_general and request.build:  # Such options suit either kind.
            config = config._replace(build=config.kind_in(request.build))
        if (
            request.links
            and config.has_lto
            and not config.gcc
            and not self._takes_link(config, command, kind)
        ):
            config = (
                config
                if request.sources and kind
                else config.without_choices()._replace(build=Kind.NO_LTO)
            )
        return Chosen(file, network, config)

    def _fits(self, config: Configuration, kind: Kind, request: Request) -> bool:
        if config.build is None and kind.has_lto and not request.is_back_end:
            self._say(
                "warning: This policy of format 1 wasn't made for LTO, and may make the program "
                "larger. Make one for this build with `mlcompopt shrink`."
            )
        is_mixed = config.is_fitted and kind is Kind.NO_LTO  # Some sources may go without LTO.
        if config.build and not (config.fits(kind) or is_mixed):
            self._say(
                f"The policy is for a build with {config.build.label}, and this command has "
                f"{kind.label}, so it steps aside."
            )
        return config.fits(kind)

    def _takes_link(self, config: Configuration, command: BuildCommand, kind: Kind | None) -> bool:
        from mlcompopt.toolchains.llvm.applying import link_obstacle
        from mlcompopt.toolchains.llvm.scanning import Scanner

        if not (kind or config.extra or _kind_of(command)):
            return False
        scanner = Scanner([*command.argv, *config.extra.link], command.directory)
        if reason := link_obstacle(config, command.request, scanner, command.directory):
            self._say(reason)
        return not reason


def find_policy(setting: str) -> str:
    if not setting:
        raise UserError(
            "MLCOMPOPT_POLICY is not set. Set it to the best_policy folder of a training run, "
            "to `builtin`, or to `none` to compile without a policy."
        )
    path = os.path.abspath(os.path.expanduser(setting))
    file = os.path.join(path, "policy.json") if os.path.isdir(path) else path
    if not os.path.exists(file):
        raise UserError(
            f"There is no policy at {path}. Set MLCOMPOPT_POLICY to the best_policy folder of a "
            "training run, as an absolute path: builds change directory."
        )
    return file


@functools.cache
def read(file: str) -> "tuple[StoredNetwork, Configuration]":
    from pathlib import Path

    from mlcompopt.toolchains.policy_file import read_policy

    return read_policy(Path(file))


@functools.cache
def _adapted(file: str, compiler: tuple[str, ...]) -> tuple[Configuration, str]:
    network, config = read(file)
    if config.gcc:
        from mlcompopt.toolchains.gcc import driver

        return driver.adapted(config, network.compiler, compiler[0])
    from mlcompopt.toolchains.llvm import versions

    return versions.adapted(config, network.compiler, compiler)


def _kind_of(command: BuildCommand) -> Kind | None:
    """For clang or lld. None for a link of machine code. Lld goes by the bitcode that it gets."""
    request = command.request
    if request.sources or not request.links:
        return request.build
    from pathlib import Path

    from mlcompopt.toolchains.llvm.bitcode import is_bitcode
    from mlcompopt.toolchains.llvm.scanning import kind_of_objects

    paths = [os.path.join(command.directory, name) for name in request.objects]
    has_bitcode = any(os.path.isfile(path) and is_bitcode(Path(path)) for path in paths)
    if not (has_bitcode or request.kind.has_lto):
        return None
    return kind_of_objects(paths, request.kind if request.kind.has_lto else Kind.FULL)


def _triple_of(command: BuildCommand) -> str:
    """Clang is asked, since its name, its build and its configuration files all have a say."""
    flags = []
    for before, word in itertools.pairwise(
        ["", *invocation.expanded(command.argv[1:], command.directory)]
    ):
        if before == "-triple":
            return word
        if before in ("-target", "--config"):
            flags += [before, word]
        elif word.startswith(_CHOOSE_TARGET):
            flags.append(word)
    return _ask_triple(*program_of(command.argv), *flags)


@functools.cache
def _ask_triple(*argv: str) -> str:
    """The answer is empty from another program, such as lld."""
    from mlcompopt.toolchains.llvm.versions import output_of

    return output_of([*argv, "-print-target-triple"]).strip()
