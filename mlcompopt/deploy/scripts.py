"""A policy as a script, `mlcompopt-apply`, that goes in front of a compiler and needs only a shell.

It gives a source its own choices only if that is as it was when the policy was verified.
"""

import hashlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlcompopt.base.words import response_file_bytes
from mlcompopt.toolchains import scripts
from mlcompopt.toolchains.configuration import Configuration, Kind, Unit
from mlcompopt.toolchains.gcc import applying as gcc
from mlcompopt.toolchains.invocation import TAKES_VALUE
from mlcompopt.toolchains.llvm import applying as llvm
from mlcompopt.toolchains.llvm import costs
from mlcompopt.toolchains.llvm.command_line import for_compiler
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import FILE_NAME
from mlcompopt.tracing.routes import APPLYING_SCRIPT

OUTLINER = "outlining"
_TABLE = "/dev/fd/9"


def needs_launcher(policy: Policy) -> bool:
    """For an advisor, or for flags that a command must lose or that go by its language."""
    return policy.is_hosted or bool(policy.config.extra.without or policy.config.extra.cxx)


def files_for(policy: Policy) -> dict[str, bytes]:
    """The script, the policy, and all else that the script reads from its folder."""
    config, extra = policy.config, policy.config.extra
    adds_lto = config.kind_in(Kind.NO_LTO).has_lto
    general = config.for_units([], [])
    script = scripts.script(
        "apply.sh",
        IS_GCC=scripts.flag(config.gcc),
        IS_FITTED=scripts.flag(config.is_fitted),
        KIND="''" if config.gcc or config.build is None else config.build.value,
        EXTRA_KIND=config.kind_in(Kind.NO_LTO).value if adds_lto else "''",
        LABEL=(config.build or Kind.NO_LTO).label,
        NEEDS_LAUNCHER=scripts.flag(needs_launcher(policy)),
        FINGERPRINT=os.fsdecode(scripts.script("clang_fingerprint.sh")),
        GENERAL=shlex.quote(_compile_flags(general)[0]),
        UNITS="".join(_unit_cases(config)),
        LINKS="".join(scripts.link_cases(config)),
        LINKED_UNITS="".join(_linked_cases(config)),
        TAKES_VALUE=" | ".join(sorted(TAKES_VALUE - {"-o"})),
        FOR_LLD=shlex.join(extra.for_lld),
        COMPILE=shlex.join(extra.compile),
        LINK=shlex.join(extra.link),
        GCC_SCRIPT=gcc.SCRIPT,
        LINK_FLAGS=shlex.quote("" if config.gcc else _lines(llvm.link_flags(config.for_link(())))),
        LINK_READING=shlex.quote(_lines(costs.reading(_TABLE, policy.to_bytes()))),
    )
    files = {APPLYING_SCRIPT: script, FILE_NAME: policy.to_bytes()}
    if config.gcc:
        files |= gcc.files_for(config, False, f'python3 -I -S "$here/{OUTLINER}"')
    if config.outlining:
        sources = sorted(Path(gcc.OUTLINER).rglob("*.py"))
        files |= {f"{OUTLINER}/{p.relative_to(gcc.OUTLINER)}": p.read_bytes() for p in sources}
    return files


def digest_of(files: dict[str, bytes]) -> str:
    return hashlib.sha256(b"\0".join(files.values())).hexdigest()[:16]


def _unit_cases(config: Configuration) -> Iterator[str]:
    narrowed = config.narrower()
    for name, pattern in scripts.units_by_precedence(config):
        unit, own = config.units.get(name, Unit()), narrowed([name])
        values = {"name": name}
        if not config.gcc:
            flags, table = _compile_flags(own.for_units([name], [name] if unit.digest else []))
            general = _compile_flags(own.for_units([name], []))[0]
            values |= {"digest": unit.digest, "flags": flags, "general": general, "table": table}
        settings = " ".join(f"{key}={shlex.quote(value)}" for key, value in values.items())
        yield f"        {pattern}) {settings} ;;\n"
    if config.is_fitted:
        yield "        *) false ;;\n"


def _linked_cases(config: Configuration) -> Iterator[str]:
    if config.gcc or not config.has_lto:
        return
    narrowed, general = config.narrower(), llvm.link_flags(config.for_link(()))
    for name, unit in config.units.items():
        flags, table = costs.separated(llvm.link_flags(narrowed([name]).for_link([name])))
        if unit.digest and (flags[len(general) :] or table):
            own = f"flags=$flags{shlex.quote(chr(10) + _lines(flags[len(general) :]))}"
            rows = f"table=$table{shlex.quote(os.fsdecode(table))}"
            yield f"        {shlex.quote(scripts.MARK + unit.digest)}) {own} {rows} ;;\n"


def _compile_flags(part: Configuration) -> tuple[str, str]:
    """The lines of a response file, and the table that they name."""
    if part.gcc:
        return "", ""
    flags, table = costs.separated(llvm.compile_flags(part))
    words = for_compiler(["clang"], flags + costs.reading(_TABLE, table))
    return os.fsdecode(option_lines(words)).strip(), os.fsdecode(table)


def _lines(words: Sequence[str]) -> str:
    return os.fsdecode(b"".join(response_file_bytes([word]) for word in words)).strip()


def option_lines(words: Sequence[str]) -> bytes:
    """A response file with each option on a line, together with the words that pass it on."""
    passing = ("-Xclang", "-Xlinker", "-mllvm")
    return b"".join(
        f"{word} ".encode() if word in passing else response_file_bytes([word]) for word in words
    )
