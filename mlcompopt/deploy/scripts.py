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
from mlcompopt.toolchains.gcc import applying as gcc
from mlcompopt.toolchains.invocation import TAKES_VALUE
from mlcompopt.toolchains.llvm import applying as llvm
from mlcompopt.toolchains.llvm import costs
from mlcompopt.toolchains.llvm.command_line import for_compiler
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import FILE_NAME
from mlcompopt.toolchains.tuning import Kind, Tuning, Unit
from mlcompopt.tracing.routes import APPLYING_SCRIPT

OUTLINER = "outlining"
_TABLE = "/dev/fd/9"


def needs_launcher(policy: Policy) -> bool:
    """For an advisor, or for flags that a command must lose or that go by its language."""
    return policy.is_hosted or bool(policy.tuning.extra.without or policy.tuning.extra.cxx)


def files_for(policy: Policy) -> dict[str, bytes]:
    """The script, the policy, and all else that the script reads from its folder."""
    tuning, extra = policy.tuning, policy.tuning.extra
    is_general_gcc = bool(tuning.gcc) and not tuning.is_fitted
    adds_lto = tuning.kind_in(Kind.NO_LTO).has_lto
    general = tuning.for_units([], [])
    script = scripts.script(
        "apply.sh",
        IS_GCC=scripts.flag(tuning.gcc),
        IS_FITTED=scripts.flag(tuning.is_fitted),
        KIND="''" if is_general_gcc or tuning.build is None else tuning.build.value,
        EXTRA_KIND=tuning.kind_in(Kind.NO_LTO).value if adds_lto else "''",
        LABEL=(tuning.build or Kind.NO_LTO).label,
        NEEDS_LAUNCHER=scripts.flag(needs_launcher(policy)),
        FINGERPRINT=os.fsdecode(scripts.script("clang_fingerprint.sh")),
        GENERAL=shlex.quote(_compile_flags(general)[0]),
        UNITS="".join(_unit_cases(tuning)),
        LINKS="".join(scripts.link_cases(tuning)),
        LINKED_UNITS="".join(_linked_cases(tuning)),
        TAKES_VALUE=" | ".join(sorted(TAKES_VALUE - {"-o"})),
        FOR_LLD=shlex.join(extra.for_lld),
        COMPILE=shlex.join(extra.compile),
        LINK=shlex.join(extra.link),
        GCC_SCRIPT=gcc.SCRIPT,
        LINK_FLAGS=shlex.quote("" if tuning.gcc else _lines(llvm.link_flags(tuning.for_link(())))),
        LINK_READING=shlex.quote(_lines(costs.reading(_TABLE, policy.to_bytes()))),
    )
    files = {APPLYING_SCRIPT: script, FILE_NAME: policy.to_bytes()}
    if tuning.gcc:
        files |= gcc.files_for(tuning, False, f'python3 -I -S "$here/{OUTLINER}"')
    if tuning.outlining:
        sources = sorted(Path(gcc.OUTLINER).rglob("*.py"))
        files |= {f"{OUTLINER}/{p.relative_to(gcc.OUTLINER)}": p.read_bytes() for p in sources}
    return files


def digest_of(files: dict[str, bytes]) -> str:
    return hashlib.sha256(b"\0".join(files.values())).hexdigest()[:16]


def _unit_cases(tuning: Tuning) -> Iterator[str]:
    narrowed = tuning.narrower()
    for name, pattern in scripts.units_by_precedence(tuning):
        unit, own = tuning.units.get(name, Unit()), narrowed([name])
        values = {"name": name}
        if not tuning.gcc:
            flags, table = _compile_flags(own.for_units([name], [name] if unit.digest else []))
            general = _compile_flags(own.for_units([name], []))[0]
            values |= {"digest": unit.digest, "flags": flags, "general": general, "table": table}
        settings = " ".join(f"{key}={shlex.quote(value)}" for key, value in values.items())
        yield f"        {pattern}) {settings} ;;\n"
    if tuning.is_fitted:
        yield "        *) false ;;\n"


def _linked_cases(tuning: Tuning) -> Iterator[str]:
    if tuning.gcc or not tuning.has_lto:
        return
    narrowed, general = tuning.narrower(), llvm.link_flags(tuning.for_link(()))
    for name, unit in tuning.units.items():
        flags, table = costs.separated(llvm.link_flags(narrowed([name]).for_link([name])))
        if unit.digest and (flags[len(general) :] or table):
            own = f"flags=$flags{shlex.quote(chr(10) + _lines(flags[len(general) :]))}"
            rows = f"table=$table{shlex.quote(os.fsdecode(table))}"
            yield f"        {shlex.quote(scripts.MARK + unit.digest)}) {own} {rows} ;;\n"


def _compile_flags(part: Tuning) -> tuple[str, str]:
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
