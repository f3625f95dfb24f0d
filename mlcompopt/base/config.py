"""Gin settings: the defaults that ship with the package, and a user's changes to them.

Only settings whose classes are imported get their defaults, so import those first.
"""

import difflib
import os
import tokenize
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import gin

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_text

T = TypeVar("T")

_MAX_GIN_BYTES = 1 << 20
# The defaults are inside an installed package, and beside the package in a checkout.
_INSIDE, _BESIDE = (folder / "gin_configs" for folder in Path(__file__).parents[1:3])
_DEFAULTS = (_INSIDE if _INSIDE.is_dir() else _BESIDE) / "defaults.gin"


def load(files: Sequence[str | os.PathLike[str]] = (), bindings: Sequence[str] = ()) -> None:
    """Reads the defaults, then `files`, then `bindings` such as `Collection.rounds = 3`."""
    gin.parse_config(read_text(_DEFAULTS), skip_unknown=True)
    known = [line.partition(" =")[0] for line in gin.config_str().splitlines() if " =" in line]
    sources = [(str(file), read_text(Path(file), _MAX_GIN_BYTES)) for file in files]
    sources += [(f"--gin_bindings={binding!r}", binding.strip()) for binding in bindings]
    for origin, text in sources:
        try:
            gin.parse_config(text)
        except (
            ValueError,
            SyntaxError,
            TypeError,
            ImportError,
            OSError,
            RecursionError,
            tokenize.TokenError,
        ) as error:
            raise UserError(
                f"{origin} is not valid gin: {_first_line(error)}. {_advice(text, known)} "
                f"{_DEFAULTS} lists every setting."
            ) from error


def check() -> None:
    """Checks the settings as a whole."""
    try:
        with gin.unlock_config():  # Finalizing locks them, which this undoes.
            gin.finalize()
    except ValueError as error:
        raise UserError(f"The gin settings are incomplete: {_first_line(error)}.") from error


def configured(settings: Callable[..., T]) -> T:
    """Makes a gin configurable, having given its default to each setting that isn't bound yet."""
    with gin.unlock_config():
        for line in read_text(_DEFAULTS).splitlines():
            if line and not line.startswith("#"):
                try:
                    gin.query_parameter(line.partition(" =")[0])
                except ValueError:
                    gin.parse_config(line, skip_unknown=True)
    return settings()


def _first_line(error: Exception) -> str:
    return str(getattr(error, "msg", error)).partition("\n")[0][:200].rstrip(". ")


def _advice(text: str, known: list[str]) -> str:
    for name in (line.partition("=")[0].strip() for line in text.splitlines()):
        if name not in known and (near := difflib.get_close_matches(name[:100], known, 1, 0.75)):
            return f"Did you mean {near[0]}?"
    return "Write Name.setting = value, with strings in quotes."
