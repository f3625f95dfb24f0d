"""A policy for GCC in a build: through the launcher, or as files."""

import hashlib
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import response_file_bytes
from mlcompopt.deploy.applying import in_memory
from mlcompopt.deploy.quiet import hide_noise
from mlcompopt.toolchains.gcc import driver, flags
from mlcompopt.toolchains.invocation import Request
from mlcompopt.toolchains.tuning import Tuning

SCRIPTS = "sources-*.sh"


def command_under(
    made_with: str, tuning: Tuning, argv: list[str], request: Request, say: Callable[[str], None]
) -> list[str]:
    """What the launcher runs, if the policy or the command is GCC's."""
    if not tuning.gcc:
        if not request.sources:
            return argv
        raise UserError(
            f"{argv[0]} is GCC, and this policy needs clang. Make one for this build with "
            "`mlcompopt shrink --build_command`, or configure the build with clang 19 or later."
        )
    if not driver.is_meant(tuning.gcc, argv):
        say(f"The policy is for {tuning.gcc.label}, so it steps aside with {argv[0]}.")
        return argv
    tuning, warning = driver.adapted(tuning, made_with, argv[0])
    if warning:
        say(f"warning: {warning}")
    sources = [*map(os.path.realpath, request.sources)]
    argv = tuning.extra.added_to(argv, sources, request.links, is_linker=False)
    argv = flags.applied(tuning, argv, sources, lambda text: in_memory(os.fsencode(text)))
    return hide_noise(argv, flags.NOISE) if tuning.function_options else argv


def write_flags(tuning: Tuning, folder: Path, home: Path) -> None:
    """One `compile.flags` serves all sources. It names a script by `home`, where that will be."""
    script = os.fsencode(flags.wrapper_script(tuning))
    name = SCRIPTS.replace("*", hashlib.sha256(script).hexdigest()[:16])  # For compiler caches.
    if script and "," in str(home):
        raise UserError(f"GCC would split the path {home} at its comma. Give another --output_dir.")
    if script:
        (folder / name).write_bytes(script)
    own = flags.compile_flags(tuning, str(home / name) if script else "")
    (folder / "compile.flags").write_bytes(response_file_bytes(own))
    (folder / "link.flags").write_bytes(response_file_bytes(flags.link_flags(tuning)))


def cmake_files(tuning: Tuning) -> dict[str, bytes]:
    """The launcher that the CMake file puts in front of compiles and links, and its script."""
    script = flags.wrapper_script(tuning)
    compiles = shlex.join(flags.compile_flags(tuning))
    compiles += ' -wrapper "/bin/sh,${0%/*}/sources.sh"' * bool(script)
    links = [*flags.link_flags(tuning), *tuning.extra.link]
    launcher = (
        f'#!/bin/sh\nset -- "$@" {shlex.join(tuning.extra.compile)}\nis_link=yes\n'
        'for word; do [ "$word" = -c ] && is_link=; done\n'
        f'if [ "$is_link" ]; then set -- "$@" {shlex.join(links)}\n'
        f'else set -- "$@" {compiles}; fi\n'
        + (f"{flags.QUIETLY}\n" if tuning.function_options else 'exec "$@"\n')
    )
    return {"mlcompopt-apply": os.fsencode(launcher), "sources.sh": os.fsencode(script)}
