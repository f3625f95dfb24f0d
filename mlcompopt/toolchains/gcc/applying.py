"""How a policy changes GCC's commands. Trials, `run`, the launcher and the exports all come here.

A command gains one flag, `-wrapper`, which puts `templates/gcc.sh` in front of the compiler proper.
The script holds all of the policy, so the same flag serves every compile and the link.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence

from mlcompopt.toolchains import scripts
from mlcompopt.toolchains.configuration import ANY_SOURCE, Configuration, Unit, stem
from mlcompopt.toolchains.scripts import Applied, Store

SCRIPT = "mlcompopt-gcc.sh"
OUTLINER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "outlining")


def apply(config: Configuration, argv: Sequence[str], store: Store, trusts: bool) -> Applied:
    """With `trusts`, a source keeps its own choices if it has changed, and must then be
    verified.
    """
    outliner = shlex.join([sys.executable, "-I", "-S", OUTLINER])
    folder = store(files_for(config, trusts, outliner))
    return Applied([*argv, "-wrapper", f"/bin/sh,{folder}/{SCRIPT}"])


def files_for(config: Configuration, trusts: bool, outliner: str) -> dict[str, bytes]:
    """The script, and what it reads from its folder. `outliner` is a command, for a shell."""
    target, library = config.gcc.target if config.gcc else "", config.extra.library
    general = config.for_link(()).options if config.has_lto else ()
    quoted = ("'" + option.replace("'", "'\\''") + "' " for option in general)
    script = scripts.script(
        "gcc.sh",
        TRUSTS=scripts.flag(trusts),
        HAS_LTO=scripts.flag(config.has_lto),
        OUTLINES=scripts.flag(config.outlining),
        OPTIONS=_words(config.options),
        UNITS="".join(_unit_cases(config, trusts)),
        LINKED_UNITS="".join(_linked_cases(config, trusts)),
        LINKS="".join(scripts.link_cases(config)),
        LINK_OPTIONS=shlex.quote("".join(quoted)),
        MEMBERS=shlex.quote(" ".join(member.file for member in library)),
        MEMBER_FLAGS="".join(
            f"        {m.file}) set -- {shlex.join(m.flags)} ;;\n" for m in library
        ),
        STATES=shlex.quote(" ".join(member.state for member in library if member.state)),
        OUTLINER=outliner,
        TARGET=f"*/{shlex.quote(target)}/*" if target else "*",
    )
    files = {SCRIPT: script} | {member.file: member.text() for member in library}
    if config.outlining:
        files["outlining.json"] = json.dumps(config.outlining.settings(), indent=1).encode()
    return files


def _unit_cases(config: Configuration, trusts: bool) -> Iterator[str]:
    narrowed = config.narrower()
    for name, pattern in scripts.units_by_precedence(config):
        unit = config.units.get(name, Unit())
        own = narrowed([name]).for_units([name], [name] if trusts or unit.digest else [])
        values = {
            "name": shlex.quote(name),
            "digest": shlex.quote(unit.digest),
            "is_quiet": scripts.flag(unit.is_quiet),
            "options": _words(own.options),
            "calls": shlex.quote(" ".join(filter(str.isidentifier, sorted(own.answers)))),
            "passes": shlex.quote(" ".join(_disabled_passes(own))),
        }
        settings = " ".join(f"{key}={value}" for key, value in values.items() if value != "''")
        settings += "" if own.options else " options="
        yield f"        {pattern}) {settings if config.reaches([name]) else 'false'} ;;\n"
    if config.is_fitted:
        yield "        *) false ;;\n"


def _linked_cases(config: Configuration, trusts: bool) -> Iterator[str]:
    groups = {scripts.MARK + u.digest: [name] for name, u in config.units.items() if u.digest}
    for mark, names in ({"all": [ANY_SOURCE]} if trusts else groups).items():
        if config.has_lto and (flags := _disabled_passes(config.for_link(names))):
            words = shlex.quote(" ".join(flags))
            yield f"            {shlex.quote(mark)}) printf '%s\\n' {words} ;;\n"


def _disabled_passes(config: Configuration) -> list[str]:
    """GCC has no way to quote a symbol here, and none of its own needs that."""
    return [
        f"-fdisable-{name}={symbol}"
        for symbol, passes in sorted(config.function_options.items())
        for name in passes
        if stem(symbol).replace("$", "_").isidentifier()
    ]


def _words(options: Sequence[str]) -> str:
    """One word of a shell, which `eval` makes these options of."""
    return shlex.quote(shlex.join(options))
