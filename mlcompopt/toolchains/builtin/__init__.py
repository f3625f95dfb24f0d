"""The policies that ship, one for each kind of build and sort of target. docs/builtin.md has more.

The launcher reads this on every compile, so it imports next to nothing.
"""

import os
import re
from typing import Literal

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind

__all__: list[str] = []

NAME = "builtin"
KIND_NAMES = tuple(kind.name.lower() for kind in Kind)
_SYSTEMS = re.compile(
    "linux|android|ohos|bsd|dragonfly|darwin|macos|ios|tvos|watchos|windows|win32|mingw|cygwin"
    "|solaris|aix|zos|fuchsia|haiku|hurd|serenity|managarm|nto|qnx|wasi|emscripten|ps[45]"
)
"""Systems with processes. A vendor's name or a real-time kernel's still means bare metal."""

Target = Literal["x86-64", "bare-metal", "other", "gcc"]
TARGETS: tuple[Target, ...] = ("x86-64", "bare-metal", "other")
"""Clang's sorts of target. What pays differs between them, and no feature shows which it is."""
HOSTED: tuple[Target, ...] = ("other", "x86-64")
"""Those for which networks ship."""
GCC: Target = "gcc"
"""Stands for all of GCC's targets, also in place of a triple."""


def has_system(triple: str) -> bool:
    """Whether the target has an operating system. So it is taken to be if it isn't known."""
    return not triple or bool(_SYSTEMS.search(triple.partition("-")[2]))


def target_of(triple: str) -> Target:
    if triple == GCC:
        return GCC
    architecture, *rest = triple.split("-")
    if rest and not any(map(_SYSTEMS.search, rest)):
        return "bare-metal"
    return "x86-64" if architecture == "x86_64" else "other"


def file_of(kind: Kind, target: Target | Literal["network"]) -> str:
    """`network` is for an LTO link. It is no part of a target's policy, where it wouldn't pay."""
    return os.path.join(os.path.dirname(__file__), f"{Kind(kind).name.lower()}.{target}.json")


def is_named(path: str | os.PathLike[str]) -> bool:
    """A policy of the user's own that has such a name comes first."""
    own = os.path.join(path, "policy.json")
    return os.fspath(path).partition(":")[0] == NAME and not os.path.isfile(own)


def chosen(name: str | os.PathLike[str], kind: Kind, triple: str) -> tuple[Kind, Target]:
    """What `builtin` stands for, by kind and triple. `builtin:KIND:TARGET` overrules them."""
    words = set(os.fspath(name).split(":")[1:])
    kinds = [kind for kind in Kind if not words.isdisjoint((kind, kind.name.lower()))]
    targets = [target for target in (*TARGETS, GCC) if target in words]
    if len(words) != bool(kinds) + bool(targets):
        raise UserError(
            f"There is no policy {os.fspath(name)}. After `{NAME}:` may come a kind of build "
            f"({', '.join(KIND_NAMES)}), a target ({', '.join(TARGETS)}, {GCC}), or both, as in "
            f"{NAME}:full:bare-metal."
        )
    kind, target = kinds[0] if kinds else kind, targets[0] if targets else target_of(triple)
    if (kind, target) == (Kind.THIN, GCC):
        raise UserError(f"GCC has no ThinLTO. Build with -flto, and give {NAME}:full:{GCC}.")
    return kind, target
