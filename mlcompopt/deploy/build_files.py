"""A policy as files that a build reads by itself: response files, or one for CMake to include."""

import posixpath
import shlex
from importlib import resources
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import response_file_bytes
from mlcompopt.deploy.command_line import for_compiler, for_linker
from mlcompopt.toolchains.llvm.versions import majors_in
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Kind, Tuning

CMAKE_FILE = "mlcompopt.cmake"
FILE_FLAGS = "files"
_DRIVER = ("clang",)


def has_flags(tuning: Tuning) -> bool:
    return tuning != Tuning(tuning.build)


def write_flags(policy: Policy, folder: Path) -> None:
    """Writes `compile.flags`, `link.flags`, and under `files/` those of sources with their own."""
    tuning = policy.tuning
    (folder / "link.flags").write_text(_link_text(tuning))
    (folder / "compile.flags").write_text(_compile_text(tuning, ""))
    for source in _special(tuning):
        if posixpath.normpath(source).startswith(("/", "../")):
            raise UserError(f"The policy names the file {source!r}. Make that a relative path.")
        path = folder / FILE_FLAGS / f"{source}.flags"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_compile_text(tuning, source))


def write_cmake(policy: Policy, folder: Path) -> None:
    import jinja2

    tuning = policy.tuning
    engine = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    engine.filters.update(literal=_literal)
    template = resources.files("mlcompopt.deploy") / "templates" / f"{CMAKE_FILE}.jinja"
    text = engine.from_string(template.read_text()).render(
        kind=(tuning.build or Kind.NO_LTO).label,
        lto=tuning.has_lto,
        build=tuning.build or Kind.NO_LTO,
        majors=majors_in(policy.compiler),
        stored=policy.to_bytes().decode() if policy.layers else "",
        link=_link_text(tuning),
        compile=_compile_text(tuning, ""),
        files=[(source, _compile_text(tuning, source)) for source in _special(tuning)],
    )
    (folder / CMAKE_FILE).write_text(text, errors="surrogateescape")


def cmake_lines(folder: Path) -> str:
    path = str(folder / CMAKE_FILE)
    argument = path if shlex.quote(path) == path else _literal(path)
    return f"  include({argument})\n  mlcompopt_apply(TARGET)"


def flag_lines(tuning: Tuning, folder: Path) -> str:
    compiles, links = (shlex.quote(f"@{folder / name}.flags") for name in ("compile", "link"))
    lines = [f"  CFLAGS += {compiles}", f"  CXXFLAGS += {compiles}", f"  LDFLAGS += {links}"]
    if special := _special(tuning):
        own = f"@{folder / FILE_FLAGS}/SOURCE.flags"
        lines.append(f"  # {len(special)} of the sources take {own} in place of compile.flags.")
    return "\n".join(lines)


def _special(tuning: Tuning) -> list[str]:
    """Shorter names first, so that a longer one that also matches has the last word."""
    return sorted({*tuning.file_options, *tuning.exempt_files}, key=lambda name: (len(name), name))


def _compile_text(tuning: Tuning, source: str) -> str:
    return _text(for_compiler(_DRIVER, tuning.compile_flags(tuning.build or Kind.NO_LTO, source)))


def _link_text(tuning: Tuning) -> str:
    return _text(for_linker(_DRIVER, tuning.link_flags(tuning.build or Kind.NO_LTO)))


def _text(words: list[str]) -> str:
    """A response file with each option on a line, together with the words that pass it on."""
    text = response_file_bytes(words).decode(errors="surrogateescape")
    for word in ("-Xclang", "-Xlinker", "-mllvm"):
        text = text.replace(f'"{word}"\n', f"{word} ")
    return text


def _literal(text: str) -> str:
    """A bracket argument of CMake, in which nothing is special."""
    marks = "="
    while f"]{marks}" in text:
        marks += "="
    return f"[{marks}[" + "\n" * ("\n" in text) + f"{text}]{marks}]"
