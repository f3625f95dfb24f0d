"""A policy as files that a build reads by itself: response files, or one for CMake to include."""

import hashlib
import os
import posixpath
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import response_file_bytes
from mlcompopt.deploy import gcc
from mlcompopt.deploy.command_line import for_compiler, for_linker
from mlcompopt.toolchains.llvm import costs
from mlcompopt.toolchains.llvm.versions import majors_in
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Kind, Tuning

CMAKE_FILE = "mlcompopt.cmake"
FILE_FLAGS = "files"
ANSWERS, COSTS, CXX = "answers.flags", "answers.csv", "cxx.flags"
_DRIVER = ("clang",)
_PIECE = 8000


def has_flags(tuning: Tuning) -> bool:
    return tuning._replace(eviction={}, priority={}) != Tuning(tuning.build)


def write_flags(policy: Policy, folder: Path, home: Path, also: Sequence[str] = ()) -> None:
    """Writes `compile.flags`, `link.flags`, and under `files/` those of sources with their own.

    The files name each other by `home`, where they will be. `also` is for the deciding step.
    """
    tuning, extra = policy.tuning, policy.tuning.extra
    if tuning.gcc:
        gcc.write_flags(tuning, folder, home)
    else:
        _write_for_clang(tuning, folder, home, also)
    for path in folder.rglob("*.flags") if extra else ():
        added = [*extra.compile, *(extra.link if path == folder / "link.flags" else ())]
        if path != folder / ANSWERS:
            path.write_bytes(response_file_bytes(added) + path.read_bytes())
    if extra.cxx:
        (folder / CXX).write_bytes(response_file_bytes(extra.cxx))


def _write_for_clang(tuning: Tuning, folder: Path, home: Path, also: Sequence[str]) -> None:
    answers, table = _answers(tuning)
    answers += [*costs.reading(str(home / COSTS), table), *also]
    if table:
        (folder / COSTS).write_bytes(table)
    link = _link_options(tuning) + (answers if tuning.has_lto else [])
    (folder / "link.flags").write_bytes(_text(for_linker(_DRIVER, link)))
    shared = b"" if tuning.has_lto else _text(for_compiler(_DRIVER, answers))
    (folder / "compile.flags").write_bytes(_text(_compile_options(tuning, "")) + shared)
    if shared and tuning.file_options:
        (folder / ANSWERS).write_bytes(shared)
        shared = response_file_bytes([f"@{home / ANSWERS}"])
    for source in _special(tuning):
        if posixpath.normpath(source).startswith(("/", "../")):
            raise UserError(f"The policy names the file {source!r}. Make that a relative path.")
        path = folder / FILE_FLAGS / f"{source}.flags"
        path.parent.mkdir(parents=True, exist_ok=True)
        own = _text(_compile_options(tuning, source))
        path.write_bytes(b"" if tuning.exempts(source) else own + shared)


def write_cmake(policy: Policy, folder: Path) -> None:
    """Only a build's own commands show what CMake made of its settings, so a launcher applies it.

    That is `mlcompopt-cc` for an advisor, or for flags that a command must lose or that go by
    its language. Otherwise it is a shell script that the file holds.
    """
    tuning = policy.tuning
    kind = tuning.build or Kind.NO_LTO
    files = {"policy.json": policy.to_bytes()}
    needs_launcher = policy.is_hosted or bool(tuning.extra.without or tuning.extra.cxx)
    if tuning.gcc and not needs_launcher:
        files = gcc.cmake_files(tuning)
    elif not needs_launcher:
        answers, table = _answers(tuning)
        link = _link_options(tuning)
        script = _render(
            "apply.sh.jinja",
            words=shlex.join,
            kind=kind,
            extra=tuning.extra,
            common=_compile_options(tuning, ""),
            files=[
                (source, tuning.exempts(source), _compile_options(tuning, source))
                for source in reversed(_special(tuning))
            ],
            pipeline=link[: bool(tuning.pipeline)],
            link=link[bool(tuning.pipeline) :],
            costs=costs.reading(COSTS, table)[2:],
            noise=costs.NOISE.decode(),
        )
        answers = answers if kind.has_lto else for_compiler(_DRIVER, answers)
        files = {"mlcompopt-apply": os.fsencode(script), ANSWERS: _text(answers), COSTS: table}
    text = _render(
        f"{CMAKE_FILE}.jinja",
        literal=_literal,
        kind=kind,
        majors=majors_in(policy.compiler),
        gcc=tuning.gcc and {"target": tuning.gcc.target, "version": policy.compiler},
        needs_launcher=needs_launcher,
        adds_lto=tuning.kind_in(Kind.NO_LTO).has_lto,
        digest=hashlib.sha256(b"\0".join(files.values())).hexdigest()[:16],
        files={name: _pieces(os.fsdecode(content)) for name, content in files.items()},
    )
    (folder / CMAKE_FILE).write_bytes(os.fsencode(text))


def cmake_lines(folder: Path) -> str:
    path = str(folder / CMAKE_FILE)
    argument = path if shlex.quote(path) == path else _literal(path)
    return f"  include({argument})\n  mlcompopt_apply(TARGET)"


def flag_lines(tuning: Tuning, folder: Path) -> str:
    compiles, links = (shlex.quote(f"@{folder / name}.flags") for name in ("compile", "link"))
    lines = [f"  CFLAGS += {compiles}", f"  CXXFLAGS += {compiles}", f"  LDFLAGS += {links}"]
    if tuning.extra.cxx:
        lines[1] += f" {shlex.quote(f'@{folder / CXX}')}"
    if not tuning.gcc and (special := _special(tuning)):
        own = f"@{folder / FILE_FLAGS}/SOURCE.flags"
        lines.append(f"  # {len(special)} of the sources take {own} in place of compile.flags.")
    if (folder / COSTS).exists() or (folder / ANSWERS).exists() or any(folder.glob(gcc.SCRIPTS)):
        lines.append("  # The files name their folder, so export them again if it moves.")
    return "\n".join(lines)


def _special(tuning: Tuning) -> list[str]:
    """Shorter names first."""
    return sorted({*tuning.file_options, *tuning.exempt_files}, key=lambda name: (len(name), name))


def _answers(tuning: Tuning) -> tuple[list[str], bytes]:
    """The flags for single functions, and the table that goes with them."""
    kind = tuning.build or Kind.NO_LTO
    alone = Tuning(tuning.build, answers=tuning.answers, levels=tuning.levels)
    alone = alone._replace(function_options=tuning.function_options)
    return costs.separated(alone.link_flags(kind) + alone.compile_flags(kind))


def _compile_options(tuning: Tuning, source: str) -> list[str]:
    rest = tuning.for_symbols(())
    return for_compiler(_DRIVER, rest.compile_flags(tuning.build or Kind.NO_LTO, source))


def _link_options(tuning: Tuning) -> list[str]:
    return tuning.for_symbols(()).link_flags(tuning.build or Kind.NO_LTO)


def _text(words: list[str]) -> bytes:
    """A response file with each option on a line, together with the words that pass it on."""
    passing = ("-Xclang", "-Xlinker", "-mllvm")
    return b"".join(
        f"{word} ".encode() if word in passing else response_file_bytes([word]) for word in words
    )


def _render(name: str, **values: object) -> str:
    import jinja2

    engine = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",
    )
    template = resources.files("mlcompopt.deploy") / "templates" / name
    return engine.from_string(template.read_text()).render(**values)


def _pieces(text: str) -> list[str]:
    """CMake's time for an argument grows with the square of its length."""
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def _literal(text: str) -> str:
    """A bracket argument of CMake, in which nothing is special."""
    marks = "="
    while f"]{marks}" in text:
        marks += marks
    return f"[{marks}[" + "\n" * ("\n" in text) + f"{text}]{marks}]"
