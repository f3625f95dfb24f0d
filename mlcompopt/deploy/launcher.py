"""Usage: MLCOMPOPT_POLICY=DIR mlcompopt-cc [ccache] COMPILER ARGUMENTS...

Runs a compile or a link under the policy in DIR. Other commands run unchanged.

  DIR       the best_policy folder of a run, `builtin` for the policy that came with mlcompopt,
            or `none` for no policy
  COMPILER  GCC, or clang 19 or later;
            `wheel` and `wheel++` are the clang that came with mlcompopt
"""

import functools
import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

from mlcompopt.base.errors import UserError
from mlcompopt.deploy import command_line
from mlcompopt.toolchains import builtin, invocation
from mlcompopt.toolchains.llvm.wheel import with_wheel
from mlcompopt.toolchains.tuning import Kind, Tuning

if TYPE_CHECKING:
    from mlcompopt.toolchains.policy_file import StoredNetwork

__all__ = ["main"]

# A build starts this program for every file, so each path imports only what it uses.


def main() -> int:
    """The `mlcompopt-cc` program."""
    gc.disable()  # Imports set it off again and again, and nothing here makes cycles.
    argv = sys.argv[1:]
    if not argv or argv[0].startswith("-"):
        asked = argv in (["-h"], ["--help"])
        print(__doc__, end="", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return _launch(with_wheel(argv))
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


def _launch(argv: list[str]) -> int:
    setting = os.environ.get("MLCOMPOPT_POLICY", "")
    if setting == "none":
        return _become(argv)
    if os.path.basename(argv[0]) in ("rustc", "clippy-driver"):
        raise UserError("rustc isn't supported: a policy needs clang. Unset RUSTC_WRAPPER.")
    request = invocation.read(argv)
    tool = invocation.tool_of(argv)
    is_gcc = tool is invocation.Tool.GCC
    if tool and not is_gcc and (request.sources or request.links) and setting:
        argv, request = _with_extra_flags(setting, argv, request, tool is invocation.Tool.LINKER)
    if not (request.sources or (setting and (request.links if is_gcc else _is_lto_link(request)))):
        return _become(argv)
    if request.links and not request.sources and not is_gcc:
        from mlcompopt.deploy.scanning import kind_of_objects

        request = request._replace(kind=kind_of_objects(request.objects, request.kind))
    program = invocation.real_name(argv[0])
    file = _builtin(setting, argv, request) if builtin.is_named(setting) else find_policy(setting)

    from mlcompopt.deploy import caches

    caches.refuse_unsafe(program, file)
    if program == "ccache":
        caches.put_ccache_first(argv[0], file)
        return _become([argv[0], *with_wheel(argv[1:])])
    from mlcompopt.base.words import response_file_bytes
    from mlcompopt.deploy.applying import apply, clang_of, in_memory

    network, tuning = _read(file)
    if tuning.gcc or is_gcc:
        from mlcompopt.deploy.gcc import command_under

        return _become(command_under(network.compiler, tuning, argv, request, _say))
    flags, wrap, has_costs, inlines = apply(network, tuning, argv, request, _say)
    if flags:  # Answers can be too many for a command line.
        argv = command_line.with_flags(argv, [f"@{in_memory(response_file_bytes(flags))}"])
    if has_costs:
        from mlcompopt.deploy.quiet import hide_noise
        from mlcompopt.toolchains.llvm.costs import NOISE

        argv = hide_noise(argv, NOISE)
    if wrap is None:
        return _become(argv)

    from mlcompopt.deploy.hosting import run_advised
    from mlcompopt.toolchains.llvm.allocator import allocators

    advisors = allocators(tuning)
    if inlines:
        from mlcompopt.deploy.inference import bind
        from mlcompopt.toolchains.llvm.inliner import Inliner, greedy

        advisors.insert(0, Inliner(greedy(lambda offsets: bind(network, offsets))))
    status = run_advised(argv, advisors, wrap)
    if status > 0:
        from mlcompopt.toolchains.llvm.versions import OLDEST, major_of

        if (major := major_of(clang_of(argv)) or OLDEST) < OLDEST:
            _say(f"{argv[0]} is clang {major}, and a policy needs clang {OLDEST} or later.")
    if status < 0:  # Build tools and shells tell a signal from a failure, so end as clang did.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status
    os._exit(status)  # Nothing is buffered, and tearing the interpreter down takes milliseconds.


def _builtin(name: str, argv: list[str], request: invocation.Request) -> str:
    compiler = with_wheel(argv[1:]) if os.path.basename(argv[0]) == "ccache" else argv
    if invocation.tool_of(compiler) is invocation.Tool.GCC:
        return builtin.file_of(*builtin.chosen(name, request.kind, builtin.GCC))
    from mlcompopt.deploy.targets import triple_of

    return builtin.file_of(*builtin.chosen(name, request.build or Kind.FULL, triple_of(compiler)))


@functools.cache
def _read(file: str) -> "tuple[StoredNetwork, Tuning]":
    from pathlib import Path

    from mlcompopt.toolchains.policy_file import read_policy

    return read_policy(Path(file))


def _with_extra_flags(
    setting: str, argv: list[str], request: invocation.Request, is_linker: bool
) -> tuple[list[str], invocation.Request]:
    """A command of clang or lld, as it is once its owner has climbed the policy's rungs."""
    if builtin.is_named(setting) or "-cc1" in argv[1:3]:
        return argv, request
    tuning = _read(find_policy(setting))[1]
    if tuning.gcc or not tuning.extra or (request.build and not tuning.fits(request.build)):
        return argv, request
    argv = tuning.extra.added_to(argv, request.sources, request.links, is_linker)
    return argv, invocation.read(argv)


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


def _is_lto_link(request: invocation.Request) -> bool:
    """Lld also does LTO on bitcode that it is given with no -flto."""
    if not request.links or request.kind.has_lto:
        return request.links
    from pathlib import Path

    from mlcompopt.toolchains.llvm.bitcode import is_bitcode

    return any(os.path.isfile(name) and is_bitcode(Path(name)) for name in request.objects)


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
