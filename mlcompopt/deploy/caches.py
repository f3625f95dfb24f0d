"""Keeping a compiler cache from serving an object that another policy made.

The channel's path differs on every compile and says nothing of the policy. So a cache has to see
the command before the launcher does, and has to hash the policy's file.
"""

import os
import sys

from mlcompopt.base.errors import UserError

_EXTRA_FILES = "CCACHE_EXTRAFILES"
ELSEWHERE = frozenset({"sccache", "distcc", "icecc", "buildcache"})


def put_ccache_first(ccache: str, policy: str) -> None:
    """Sets the environment in which ccache hashes `policy`, and calls the launcher on a miss."""
    import subprocess

    ask = ["ccache", "--get-config", "extra_files_to_hash"]
    # The first word stays `ccache`: under a compiler's name, it would act as that compiler.
    configured = subprocess.run(ask, executable=ccache, capture_output=True).stdout.strip()
    os.environ[_EXTRA_FILES] = os.pathsep.join(filter(None, [os.fsdecode(configured), policy]))
    os.environ["MLCOMPOPT_POLICY"] = policy
    launcher = os.path.abspath(sys.argv[0])
    if len(launcher.split()) > 1:  # Ccache splits its prefix at spaces.
        folder, launcher = os.path.split(launcher)
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    os.environ["CCACHE_PREFIX"] = launcher


def refuse_unsafe(program: str, policy: str) -> None:
    """Raises if the launcher is combined with a tool in a way that would lose the policy."""
    if program in ELSEWHERE:
        raise UserError(
            f"{program} may compile where the launcher can't answer, and doesn't know the policy. "
            "Use ccache, or a plugin from `mlcompopt export --format=plugin`."
        )
    hashed = os.environ.get(_EXTRA_FILES, "").split(os.pathsep)
    if _parent_name() == "ccache" and os.path.realpath(policy) not in map(os.path.realpath, hashed):
        raise UserError(
            "ccache runs the launcher without hashing the policy, so it would serve stale objects. "
            "Put the launcher first: mlcompopt-cc ccache clang ..."
        )


def _parent_name() -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe"))
    except OSError:
        return ""
