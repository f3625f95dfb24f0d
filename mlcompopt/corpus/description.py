"""`corpus_description.json`, which lists modules of bitcode in the format of LLVM's mlgo-utils."""

import difflib
import os
import posixpath
import reprlib
import sys
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json
from mlcompopt.base.words import MAX_COMMAND_BYTES

DESCRIPTION = "corpus_description.json"
MAX_MODULES = 2_000_000
MAX_NAME_LENGTH = 4096


class Description(NamedTuple):
    names: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """The listed names that are repeats or ThinLTO indexes."""
    has_thinlto: bool = False
    override: tuple[str, ...] | None = None


def read_description(source: Path) -> Description:
    description = read_json(source)
    listed = description.get("modules") if isinstance(description, dict) else None
    if not isinstance(listed, list) or not listed:
        raise UserError(f'{source} lists no modules. It needs "modules": a list of their names.')
    if len(listed) > MAX_MODULES:
        raise UserError(
            f"{source} lists {len(listed):,} modules, past the limit of {MAX_MODULES:,}. "
            "Make several corpora of it."
        )
    _refuse_misspelt_keys(description, source)
    has_thinlto = description.get("has_thinlto", False)
    if has_thinlto not in (True, False):
        raise UserError(
            f'{source}: "has_thinlto" is {reprlib.repr(has_thinlto)}. Write true or false.'
        )
    listed = [_inside_name(name, source) for name in listed]
    known, names, ignored = set(listed), dict[str, None](), []
    for name in listed:
        if name in names or (name.endswith(".thinlto") and name[: -len(".thinlto")] in known):
            ignored.append(name)
        else:
            names[name] = None
    return Description((*names,), (*ignored,), bool(has_thinlto), _override(description, source))


def _refuse_misspelt_keys(description: dict[str, object], source: Path) -> None:
    """Other tools may add keys, but a near miss of an optional one would change every compile."""
    absent = [key for key in ("has_thinlto", "global_command_override") if key not in description]
    for key in description:
        if near := difflib.get_close_matches(key[:80].lower(), absent, 1, cutoff=0.85):
            raise UserError(f'{source} has the unknown key "{key[:80]}". Did you mean "{near[0]}"?')


def _override(description: dict[str, object], source: Path) -> tuple[str, ...] | None:
    override = description.get("global_command_override")
    if override is None:
        return None
    if not isinstance(override, list) or not all(map(is_argument, override)):
        fault = "is not a list of strings"
    elif "<UNSPECIFIED>" in override:
        fault = "is still a placeholder"
    elif sum(map(len, override)) > MAX_COMMAND_BYTES:
        fault = f"is past the limit of {MAX_COMMAND_BYTES:,} bytes"
    elif override and not override[0].startswith(("-", "@", "{")):
        fault = f"starts with {reprlib.repr(override[0])}, which is no flag"
    else:
        return tuple(override)
    raise UserError(
        f'{source}: "global_command_override" {fault}. '
        'Set it to the flags that compile these modules, such as ["-Oz", "-fPIC"].'
    )


def is_argument(value: object) -> bool:
    """Whether the operating system can take `value` as an argument or a file name."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        if sys.getfilesystemencoding() == "utf-8":
            return False
        raise UserError(
            f"{reprlib.repr(value)} can't be written in this locale's encoding. Set PYTHONUTF8=1."
        ) from None


def _inside_name(name: object, source: Path) -> str:
    """The plain relative form of a listed name."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not is_argument(name):
        raise UserError(
            f"{source} lists {reprlib.repr(name)}, which is no module name. "
            f"A name is a relative path, and the system allows under {MAX_NAME_LENGTH:,} bytes."
        )
    plain = posixpath.normpath(name)
    if plain.startswith("/"):
        plain = plain.removeprefix(f"{source.parent}/")
    if plain.startswith(("/", "../")) or plain in (".", ".."):
        raise UserError(
            f"{source} lists {name!r}, which leads outside the corpus. "
            "Move the module's files inside, and list it by its relative path."
        )
    return plain
