"""Usage: MLCOMPOPT_POLICY=DIR mlcompopt-cc [ccache] COMPILER ARGUMENTS...

Runs a compile with the policy in DIR as clang's inliner. Links and preprocessing run unchanged.

  DIR       the best_policy folder of a training run, or `none` for clang's own inliner
  COMPILER  clang 19 or later; `wheel` and `wheel++` are the clang that came with mlcompopt
"""

import gc
import os
import signal
import sys

from mlcompopt.deploy import command_line
from mlcompopt.errors import UserError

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
        return _launch(command_line.with_wheel(argv))
    except UserError as error:
        message, status = str(error), 1
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename == argv[0]:
            message, status = f"There is no program {argv[0]!r}. Check its name and PATH.", 127
        else:
            message = f"{error.filename or argv[0]}: {error.strerror}. Check the path."
            status = 126 if error.filename == argv[0] else 1
    print(f"mlcompopt-cc: {message}", file=sys.stderr)
    return status


def _launch(argv: list[str]) -> int:
    setting = os.environ.get("MLCOMPOPT_POLICY", "")
    if setting == "none" or not (sources := command_line.sources(argv[1:])):
        return _become(argv)
    policy = _find_policy(setting)
    program = command_line.real_name(argv[0])

    from mlcompopt.deploy import caches

    if program == "ccache":
        caches.put_ccache_first(argv[0], policy)
        return _become(argv)
    caches.refuse_unsafe(program, policy)
    if command_line.is_gcc(program):
        raise UserError(
            f"{argv[0]} is GCC, and a policy needs clang. Configure the build with clang 19 or "
            "later, or with CC='mlcompopt-cc wheel' CXX='mlcompopt-cc wheel++'."
        )
    if _is_skipped(sources, policy):
        return _become(argv)

    from mlcompopt.deploy.hosting import compile_with

    status = compile_with(argv, policy)
    if status < 0:  # Build tools and shells tell a signal from a failure, so end as clang did.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status
    os._exit(status)  # Nothing is buffered, and tearing the interpreter down takes milliseconds.


def _find_policy(setting: str) -> str:
    if not setting:
        raise UserError(
            "MLCOMPOPT_POLICY is not set. Set it to the best_policy folder of a training run, "
            "or to `none` to compile without a policy."
        )
    path = os.path.abspath(os.path.expanduser(setting))
    file = os.path.join(path, "policy.json") if os.path.isdir(path) else path
    if not os.path.exists(file):
        raise UserError(
            f"There is no policy at {path}. Set MLCOMPOPT_POLICY to the best_policy folder of a "
            "training run, as an absolute path: builds change directory."
        )
    return file


def _is_skipped(sources: list[str], policy: str) -> bool:
    from pathlib import Path

    from mlcompopt.deploy.answers import skips_c
    from mlcompopt.llvm.bitcode import C_SUFFIXES, is_c

    only_c = all(name.endswith(C_SUFFIXES) or is_c(Path(name)) for name in sources)
    return only_c and skips_c(Path(policy))


def _become(argv: list[str]) -> int:
    # Python ignores these two, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise OSError(error.errno, error.strerror, argv[0]) from error
