"""Which LLVM a clang is, and which of a policy's options it knows."""

import os
import re
from collections.abc import Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Configuration

OLDEST = 19
"""The oldest clang that policies are tested with."""
_WITHOUT_SIZE_PIPELINES = 23


def majors_in(version: str) -> range:
    """Those that a text such as `Debian clang version 22.1.8` or `clang version 19 to 22` names."""
    found = re.search(r"clang version (\d+)(?: to (\d\d?)\b)?", version)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


def major_in(version: str) -> int | None:
    return min(majors_in(version), default=None)


def require_size_pipelines(version: str) -> None:
    """A network decides in a link with full LTO only under the passes `default<Oz>`."""
    if (major := major_in(version) or 0) >= _WITHOUT_SIZE_PIPELINES:
        raise UserError(
            f"LLVM {major} lacks the passes default<Oz>, which a network needs with full LTO. "
            "Train with ThinLTO or without LTO, or with clang 22."
        )


def major_of(clang: Sequence[str]) -> int | None:
    """Of the clang that a command starts with. Its path usually tells, which spares a run."""
    import shutil

    path = os.path.realpath(shutil.which(clang[0]) or clang[0])
    if found := re.search(r"/(?:llvm-(\d+)/bin/[^/]+|clang-(\d+))$", path):
        return int(found[1] or found[2])
    return major_in(output_of([*clang, "--version"]))


def adapted(
    config: Configuration, made_with: str, clang: Sequence[str]
) -> tuple[Configuration, str]:
    """The configuration less the options that `clang` lacks, and a warning if it is of another
    LLVM.
    """
    if config == Configuration(config.build, pipeline=config.pipeline):
        return config, ""
    wanted, major = majors_in(made_with), major_of(clang)
    if not wanted or major is None or major in wanted:
        return config, ""
    listing = output_of([*clang, "-mllvm", "-help-list-hidden", "-c", "-xc", os.devnull])
    known = set(re.findall(r"(?m)^ +--?([\w-]+)", listing))

    def kept(options: Sequence[str]) -> tuple[str, ...]:
        return tuple(each for each in options if each.lstrip("-").partition("=")[0] in known)

    warning = (
        f"The policy was made with clang {wanted[-1]}, and this is clang {major}. Options that it "
        "lacks are left out, and the rest may gain less. Run `mlcompopt shrink` again with it."
    )
    return config._replace(
        options=kept(config.options),
        prelink_options=kept(config.prelink_options),
        file_options={file: kept(options) for file, options in config.file_options.items()},
    ), warning


def output_of(argv: Sequence[str]) -> str:
    import subprocess  # Here, since the launcher seldom needs it.

    try:
        return os.fsdecode(
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).stdout
        )
    except OSError:
        return ""
