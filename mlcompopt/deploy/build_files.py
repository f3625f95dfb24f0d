"""A policy as files that a build reads by itself: response files, or one to include.

None holds an absolute path, so they can be committed.
"""

import hashlib
import os
import posixpath
import shlex
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from mlcompopt.base.words import response_file_bytes
from mlcompopt.deploy import scripts
from mlcompopt.toolchains.configuration import Configuration, Kind, Verification, source_of
from mlcompopt.toolchains.gcc.applying import SCRIPT
from mlcompopt.toolchains.llvm import applying as llvm
from mlcompopt.toolchains.llvm.command_line import for_compiler, for_linker
from mlcompopt.toolchains.llvm.versions import majors_in
from mlcompopt.toolchains.policy import Policy
from mlcompopt.tracing.routes import APPLYING_SCRIPT

CMAKE_FILE, MAKE_FILE = "mlcompopt.cmake", "mlcompopt.mk"
FILE_FLAGS, CXX, STAMP = "files", "cxx.flags", "stamp"
_DRIVER = ("clang",)
_PIECE = 8000
# GCC splits this at commas, so it has none. The driver's own command says where the flag file is,
# unless a cache has read that for it.
_FIND_SCRIPT = (
    r"""for here in "$(tr '\0' '\n' </proc/$PPID/cmdline | """
    r"""sed -nE 's/^@(.*)(compile|link)\.flags$/\1./p' | tail -n 1)" """
    "{name} ../{name} ../../{name} ../../../{name} ../../../../{name}; do "
    'read -r stamp 2>/dev/null <"$here/{stamp_file}" && [ "$stamp" = {stamp} ] && '
    'exec /bin/sh "$here/{script}" "$@"; done; '
    'echo "mlcompopt: The folder of the policy is not found from here. It steps aside." >&2; '
    'exec "$@"'
)


def write_flags(policy: Policy, folder: Path, name: str, also: Sequence[str] = ()) -> None:
    """Writes `compile.flags` and `link.flags`, and the script that can take their place.

    `name` is what the folder will be called. `also` is for clang's deciding step.
    """
    config, extra, files = policy.config, policy.config.extra, scripts.files_for(policy)
    stamp = f"-UMLCOMPOPT_POLICY_{scripts.digest_of(files)}"
    files[STAMP] = f"{stamp}\n".encode()
    if config.gcc:
        near = shlex.quote(name) if "," not in name else "."
        find = _FIND_SCRIPT.format(name=near, stamp=stamp, stamp_file=STAMP, script=SCRIPT)
        wrapper = response_file_bytes(["-wrapper", f"/bin/sh,-c,{find},sh"])
        acts_in_link = config.has_lto or extra.library
        flags = {"compile.flags": wrapper, "link.flags": wrapper if acts_in_link else b""}
    else:
        flags = dict(_clangs_flags(config, also))
    for path, content in flags.items():
        added = [*extra.compile, *(extra.link if path == "link.flags" else ())]
        files[path] = response_file_bytes(added) + content
    if extra.cxx:
        files[CXX] = response_file_bytes(extra.cxx)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    (folder / APPLYING_SCRIPT).chmod(0o755)


def write_cmake(policy: Policy, folder: Path) -> None:
    """Only a build's own commands show what CMake made of its settings, so a script applies it."""
    config, files = policy.config, scripts.files_for(policy)
    text = _render(
        f"{CMAKE_FILE}.jinja",
        literal=_literal,
        kind=config.build or Kind.NO_LTO,
        majors=majors_in(policy.compiler),
        gcc=config.gcc and {"target": config.gcc.target, "version": policy.compiler},
        needs_launcher=scripts.needs_launcher(policy),
        digest=scripts.digest_of(files),
        files={name: _pieces(os.fsdecode(content)) for name, content in files.items()},
    )
    (folder / CMAKE_FILE).write_bytes(os.fsencode(text))


def write_make(policy: Policy, folder: Path) -> None:
    files = scripts.files_for(policy) | {"keys": os.fsencode("".join(_keys(policy)))}
    unpacking = _render(
        "unpack.sh.jinja",
        digest=scripts.digest_of(files),
        folders=sorted({posixpath.dirname(name) for name in files}),
        files={name: os.fsdecode(content).removesuffix("\n") for name, content in files.items()},
    )
    text = _render(
        f"{MAKE_FILE}.jinja",
        kind=policy.config.build or Kind.NO_LTO,
        needs_launcher=scripts.needs_launcher(policy),
        outlines=bool(policy.config.outlining),
        unpacking=unpacking.rstrip("\n").split("\n"),
    )
    (folder / MAKE_FILE).write_bytes(os.fsencode(text))


def cmake_lines(folder: Path) -> str:
    path = str(folder / CMAKE_FILE)
    argument = path if shlex.quote(path) == path else _literal(path)
    return f"  include({argument})\n  mlcompopt_apply(TARGET)"


def make_line(folder: Path) -> str:
    path = str(folder / MAKE_FILE).replace("$", "$$").replace("#", "\\#").replace(" ", "\\ ")
    return f"  include {path}"


def flag_lines(config: Configuration, folder: Path) -> str:
    """For a makefile."""

    def word(name: str) -> str:
        return shlex.quote(f"@{folder / name}").replace("$", "$$").replace("#", "\\#")

    lines = [f"  CFLAGS += {word('compile.flags')}", f"  CXXFLAGS += {word('compile.flags')}"]
    if config.extra.cxx:
        lines[1] += f" {word(CXX)}"
    lines.append(f"  LDFLAGS += {word('link.flags')}")
    if not config.gcc and (special := _special(config)):
        own = f"{FILE_FLAGS}/SOURCE.flags"
        lines.append(f"  # {len(special)} of the sources take {own} in place of compile.flags.")
    return "\n".join(lines)


def _clangs_flags(config: Configuration, also: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """A flag file can't tell whether a source has changed, so it has options alone."""
    general = config.for_symbols(())._replace(units={}, verification=Verification())
    link = [*llvm.link_flags(general), *(also if config.has_lto else ())]
    yield "link.flags", scripts.option_lines(for_linker(_DRIVER, link))
    for name in ["", *_special(config)]:
        own = llvm.compile_flags(general.for_units([name], []))
        own += also if general.reaches([name]) and not config.has_lto else ()
        path = (
            f"{FILE_FLAGS}/{posixpath.normpath(f'/{name}')[1:]}.flags" if name else "compile.flags"
        )
        yield path, scripts.option_lines(for_compiler(_DRIVER, own))


def _special(config: Configuration) -> list[str]:
    return sorted({*config.file_options, *config.exempt_files})


def _keys(policy: Policy) -> Iterator[str]:
    """For the ends of the paths that the policy changes, a digest of what it does to each."""
    config, narrowed = policy.config, policy.config.narrower()
    parts: dict[str, object] = {} if config.is_fitted else {".o": policy.to_bytes()}
    whole = policy.to_bytes() if policy.layers else ""
    for name, unit in config.units.items() if config.is_fitted else ():
        end = unit.object or f"{Path(source_of(name)).stem}.o"
        parts[f"/{end}"] = unit.digest, narrowed([name]).for_units([name], [name]), whole
    for program in config.verification.programs.values():
        parts |= dict.fromkeys((f"/{end}" for end in program.links), policy.to_bytes())
    for end, part in parts.items():
        yield f"{hashlib.sha256(ascii(part).encode()).hexdigest()[:16]} {end}\n"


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
    """A bracket argument of CMake, in which nothing is special. CMake skips a first newline."""
    marks = "="
    while f"]{marks}" in text:
        marks += marks
    start = "\n" if "\n" in text else ""
    return f"[{marks}[{start}{text}]{marks}]"
