"""The policies that ship with the package, one for each kind of build. docs/builtin.md has more.

The launcher reads this on every compile, so it imports next to nothing.
"""

import os

from mlcompopt.errors import UserError
from mlcompopt.tuning import KINDS, Kind

__all__: list[str] = []

NAME = "builtin"


def file_of(kind: Kind) -> str:
    return os.path.join(os.path.dirname(__file__), f"{kind}.json")


def named(path: str | os.PathLike[str], kind: Kind) -> str | None:
    """The file that `builtin` stands for in this kind of build, or `builtin:KIND` in any.

    None for another path, and for a policy of the user's own that has such a name.
    """
    name, colon, wanted = os.fspath(path).partition(":")
    if name != NAME or os.path.isfile(os.path.join(path, "policy.json")):
        return None
    for each in KINDS:
        if each == (wanted if colon else kind):
            return file_of(each)
    choices = ", ".join(f"{NAME}:{each}" for each in KINDS)
    raise UserError(f"There is no policy {os.fspath(path)}. Choose {NAME}, or one of {choices}.")
