"""What the shell scripts that apply a policy share: their templates, and a source's fingerprint."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from mlcompopt.toolchains.configuration import Configuration, source_of

MARK = "mlcompopt-verified:"
"""An object for LTO carries this and its fingerprint, which tells the link that it is unchanged."""
NOTES = "MLCOMPOPT_NOTES"
"""The variable by which a trial names a folder for what the compile tells of itself."""

Store = Callable[[Mapping[str, bytes]], str]
"""Puts these files in a folder that lasts as long as the command, and returns its path."""


class NetworkUse(NamedTuple):
    """Says that a network is to decide, wherever the inliner works in a command."""

    is_cautious: bool = False
    vocabulary: str = ""
    """That of IR2Vec, if the network reads embeddings."""
    is_restrained: bool = False


class Applied(NamedTuple):
    """A command under a policy."""

    argv: list[str]
    inlines: bool = False
    """Whether the policy's network is to answer the inliner."""
    allocator: Configuration | None = None
    """Has the weights that are to answer the register allocator."""
    decides_in_link: bool = False

    @property
    def is_hosted(self) -> bool:
        return self.inlines or self.allocator is not None


def script(name: str, **parts: str) -> bytes:
    """The template of that name, with these parts in place of each `@@NAME@@`."""
    pieces = _template(name).split("@@")
    parts |= {"SHARED": _template("shared.sh"), "MARK": MARK}
    pieces[1::2] = (parts[piece] for piece in pieces[1::2])
    return os.fsencode("".join(pieces))


def units_by_precedence(config: Configuration) -> list[tuple[str, str]]:
    """Each name that `Configuration.name_of` can give, with its pattern for `SOURCE|OBJECT` in a
    shell.
    """

    def ending_in(end: str) -> str:
        return f"*{shlex.quote(f'/{end}')}" if end else "*"

    names = {*config.units, *config.file_options, *config.exempt_files}
    objects = {name: config.units[name].object if name in config.units else "" for name in names}
    ranked = sorted(names, key=lambda n: (len(source_of(n)), len(objects[n]), n), reverse=True)
    return [(n, f"{ending_in(source_of(n))}\\|{ending_in(objects[n])}") for n in ranked]


def link_cases(config: Configuration) -> Iterator[str]:
    """The lines of a shell's `case` that fails for a link's output if the policy doesn't reach
    it.
    """
    for program in config.verification.programs.values():
        yield from (f"        *{shlex.quote(f'/{end}')}) ;;\n" for end in program.links)
    if config.is_fitted:
        yield "        *) false ;;\n"


def flag(value: object) -> str:
    """A truth value for a shell's `[ "$name" ]`."""
    return "yes" if value else "''"


def _template(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), "templates", name)) as file:
        return file.read()
