"""Keeping a compiler cache from serving an object that another policy made.

The channel's path differs on every compile and says nothing of the policy. So a cache has to see
the command before the launcher does, and has to hash the policy's file.
"""

import os
import sys
from collections.abc import Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.invocation import real_name

_EXTRA_FILES = "CCACHE_EXTRAFILES"
OTHER_FILES = "\"$(ccache --get-config extra_files_to_hash 2>/dev/null | sed 's/.$/&:/')\""
"""For a shell: those that ccache is told to hash already, to be followed by one more."""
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


def compiler_behind(argv: Sequence[str], path: str | None) -> list[str] | None:
    """The command that ccache runs on a miss, be it a prefix or a link with a compiler's name."""
    name, *rest = os.path.basename(argv[0]), *argv[1:]
    if name == "ccache" and rest:
        name, *rest = rest
    places = [""] if os.sep in name else (path.split(os.pathsep) if path else os.get_exec_path())
    found = (os.path.join(place, name) for place in places)
    real = (each for each in found if real_name(each) not in ("", "ccache"))
    return next(([each, *rest] for each in real), None)


def stamp_for(key: str) -> str:
    """A file with that content, at a path that is the same from one build to the next."""
    from mlcompopt.base.folders import stored_by_content, working_cache

    return f"{stored_by_content(working_cache('policies'), {'key': key.encode()})}/key"
