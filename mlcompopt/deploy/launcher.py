"""Usage: MLCOMPOPT_POLICY=DIR mlcompopt-cc [ccache] COMPILER ARGUMENTS...

Runs a compile or a link under the policy in DIR. Other commands run unchanged.

  DIR       the best_policy folder of a run, `builtin` for the policy that came with mlcompopt,
            or `none` for no policy
  COMPILER  GCC, or clang 19 or later;
            `wheel` and `wheel++` are the clang that came with mlcompopt
"""

import gc
import os
import signal
import sys
from collections.abc import Mapping

from mlcompopt.base.errors import UserError
from mlcompopt.deploy.choosing import BuildCommand, Chooser, Chosen
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.applying import units_in
from mlcompopt.toolchains.configuration import ANY_SOURCE
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.llvm.wheel import with_wheel

__all__ = ["main"]

_QUIET_SECONDS = 60

# A build starts this program for every file, so each path imports only what it uses.


def main(is_verified: bool = False) -> int:
    """The `mlcompopt-cc` program. With `is_verified`, its caller verifies the program."""
    gc.disable()  # Imports set it off again and again, and nothing here makes cycles.
    argv = sys.argv[1:]
    if not argv or argv[0].startswith("-"):
        asked = argv in (["-h"], ["--help"])
        print(__doc__, end="", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return _launch(with_wheel(argv), is_verified)
    except UserError as error:
        message, status = str(error), 1
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename == argv[0]:
            message, status = f"There is no program {argv[0]!r}. Check its name and PATH.", 127
        else:
            message = f"{error.filename or argv[0]}: {error.strerror}. Check the path."
            status = 126 if error.filename == argv[0] else 1
    _say(message)
    return status


def _launch(argv: list[str], is_verified: bool) -> int:
    setting = os.environ.get("MLCOMPOPT_POLICY", "")
    if setting == "none":
        return _become(argv)
    if os.path.basename(argv[0]) in ("rustc", "clippy-driver"):
        raise UserError("rustc isn't supported: a policy needs clang. Unset RUSTC_WRAPPER.")
    command, chooser = BuildCommand.of(argv, "."), Chooser(setting, _say)
    request, program = command.request, invocation.real_name(argv[0])
    if not (request.sources or (setting and request.links)):
        return _become(argv)
    from mlcompopt.deploy import caches

    is_prefix = os.path.basename(argv[0]) == "ccache"
    file = chooser.file_for(BuildCommand.of(with_wheel(argv[1:]), ".") if is_prefix else command)
    caches.refuse_unsafe(program, file)
    if program == "ccache":
        caches.put_ccache_first(argv[0], file)
        return _become([argv[0], *with_wheel(argv[1:])])
    if chosen := chooser.choose(command, file):
        return _run(command, chosen, is_verified)
    from mlcompopt.deploy.choosing import read

    if request.sources and bool(gcc := read(file)[1].gcc) != (command.tool is Tool.GCC):
        if not gcc:
            raise UserError(
                f"{argv[0]} is GCC, and this policy needs clang. Make one for this build with "
                "`mlcompopt shrink --build_command`, or configure the build with clang 19 or later."
            )
        _say(f"The policy is for {gcc.label}, so it steps aside with {argv[0]}.")
    return _become(argv)


def _run(command: BuildCommand, chosen: Chosen, is_verified: bool) -> int:
    config, request = chosen.config, command.request
    trusted = None if is_verified else _unchanged(command, chosen)
    applied = chosen.apply(command, _in_cache, trusted)
    is_marked = bool(trusted and config.has_lto and request.sources and not request.links)
    if config.gcc or (applied.argv == [*command.argv] and not (applied.is_hosted or is_marked)):
        return _become(applied.argv)
    from mlcompopt.deploy import hosting

    plain = config.extra.added_to(
        command.argv, request.sources, request.links, command.tool is Tool.LINKER
    )
    status, has_failed = hosting.run_under(applied, plain, chosen.network, _say)
    if is_marked and trusted and not (status or has_failed) and request.output:
        from mlcompopt.toolchains.llvm.fingerprint import add_mark

        add_mark(request.output, config.units[trusted[0]].digest)
    return hosting.leave(status)


def _unchanged(command: BuildCommand, chosen: Chosen) -> list[str]:
    """The units that are as they were when the policy was verified.

    GCC's script tells by itself.
    """
    config, request = chosen.config, command.request
    if config.symbols and not any(unit.digest for unit in config.units.values()):
        _say_once(
            "The policy doesn't say what it was verified on, so its choices for single functions "
            "are left out. `mlcompopt run` applies them, and `shrink` makes a policy that says."
        )
    if config.gcc or not config.is_fitted:
        return []
    from mlcompopt.toolchains.llvm.fingerprint import fingerprint, marks_in

    found = []
    for name, source in zip(units_in(config, request, "."), request.sources, strict=True):
        if name and config.units[name].digest:
            if config.is_verified(name, fingerprint(command.argv, source, ".")):
                found.append(name)
            else:
                _say(
                    f"{name} has changed since the policy was verified, so it goes without its "
                    "own choices."
                )
    if request.links and config.has_lto:
        from mlcompopt.toolchains.llvm.scanning import Scanner

        marks = marks_in(Scanner(command.argv).link_inputs())
        found += (name for name, unit in config.units.items() if unit.digest in marks)
        found += [ANY_SOURCE] if config.units.keys() <= {*found} else []
    return found


def _in_cache(files: Mapping[str, bytes]) -> str:
    """A `Store` in the user's cache, in which each content has one folder."""
    from mlcompopt.base.folders import stored_by_content, working_cache

    return stored_by_content(working_cache("policies"), files)


def _say_once(message: str) -> None:
    """A build starts the launcher for each file, and needs to hear this only once."""
    import time

    from mlcompopt.base.folders import working_cache

    note = working_cache("policies") / "said"
    is_recent = note.exists() and time.time() - note.stat().st_mtime < _QUIET_SECONDS
    key = f"{os.getcwd()} {os.environ.get('MLCOMPOPT_POLICY')}".encode(errors="replace")
    if not (is_recent and note.read_bytes() == key):
        _say(message)
    note.write_bytes(key)


def _say(message: str) -> None:
    print(f"mlcompopt-cc: {message}", file=sys.stderr, flush=True)


def _become(argv: list[str]) -> int:
    # Python ignores these two, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise OSError(error.errno, error.strerror, argv[0]) from error
